"""Engine settings under names of our own, and the words that a command line is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self


@dataclass(frozen=True)
class Settings:
    """None leaves a setting to the engine."""

    context: int | None = None
    sequences: int | None = None
    batched_tokens: int | None = None
    memory_fraction: float | None = None
    kv_cache_bytes: int | None = None
    kv_cache_tokens: int | None = None
    kv_cache_dtype: str | None = None
    kv_ram_bytes: int | None = None  # of earlier requests' KV, kept in the host's shared memory
    kv_disk_bytes: int | None = None  # and on disk, behind that
    block_size: int | None = None
    state_slots: int | None = None
    state_ratio: float | None = None
    state_dtype: str | None = None
    state_strategy: str | None = None
    window_ratio: float | None = None
    graph_batch: int | None = None  # the largest batch that gets a CUDA graph
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    data_parallel: int | None = None
    nodes: int | None = None
    dtype: str | None = None
    quantization: str | None = None
    quantization_options: Mapping[str, Any] | None = None  # which layers get which method
    load_format: str | None = None
    load_strategy: str | None = None  # `eager` reads each file whole, where the engine would map it
    load_options: Mapping[str, Any] | None = None
    offload_gib: float | None = None
    offload_tables: bool | None = None  # n-gram tables stay off the GPU
    table_backend: str | None = None
    table_options: Mapping[str, Any] | None = None
    attention_backend: str | None = None
    gemm_backend: str | None = None
    moe_backend: str | None = None
    gdn_backend: str | None = None
    speculation: str | None = None
    draft_model: str | None = None
    draft_tokens: int | None = None
    draft_options: Mapping[str, Any] | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    effort_map: Mapping[str, str] | None = None  # for a requested reasoning effort, the one that the model gets
    sampling: Mapping[str, Any] | None = None
    config_overrides: Mapping[str, Any] | None = None
    text_only: bool | None = None
    eager: bool | None = None
    prefix_caching: bool | None = None
    window_cache: bool | None = None  # sliding-window layers keep only their window
    trust_remote_code: bool | None = None
    runner: str | None = None  # `pooling` for vectors and scores, or `generate`
    chat_template: str | None = None
    lora: bool | None = None
    lora_rank: int | None = None  # the largest that a slot holds
    lora_slots: int | None = None  # adapters in one batch
    adapters: Mapping[str, str] | None = None  # the folder or repo of each, by name
    value_cache_dtype: str | None = None  # where `kv_cache_dtype` is only the keys'
    shared_kv: bool | None = None  # the sequences share one pool; otherwise each has an equal part
    prompt_cache_mib: int | None = None  # of the host's RAM, for the KV of conversations that have left the pool
    checkpoints: int | None = None  # copies of each sequence's window or recurrent state, in the host's RAM
    gpu_layers: int | None = None  # counted from the last, which is the output layer; the CPU runs the rest
    cpu_expert_layers: int | None = None  # the CPU runs the experts of the first so many layers
    layer_split: str | None = None  # each GPU's part of the layers, such as 20,17
    tensor_places: str | None = None  # PATTERN=DEVICE, with commas between several
    kv_on_gpu: bool | None = None
    auto_fit: str | None = None  # `on` lets the engine choose the sizes that are not set, as it starts
    flash_attention: str | None = None
    threads: int | None = None
    projector: str | None = None  # the file of a GGUF model's vision tower
    pooling_type: str | None = None

    def chosen(self) -> dict[str, Any]:
        """Return the settings that are set, by name."""
        return {name: value for name in SETTING_NAMES if (value := getattr(self, name)) is not None}

    def over(self, **defaults: Any) -> Self:
        """Return these settings, with each unset one filled in from `defaults`."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset) if unset else self

    @property
    def tp(self) -> int:
        return self.tensor_parallel or 1

    @property
    def pp(self) -> int:
        return self.pipeline_parallel or 1

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * (self.data_parallel or 1)


SETTING_NAMES = tuple(setting.name for setting in fields(Settings))
DRAFT_SETTINGS = ("speculation", "draft_model", "draft_tokens", "draft_options")
KEPT_KV_SETTINGS = ("kv_ram_bytes", "kv_disk_bytes")  # a start spells them, since they need a keeper to clear up
PLACEMENT_SETTINGS = ("gpu_layers", "cpu_expert_layers", "layer_split")
EXACT_SETTINGS = ("kv_cache_tokens", "prompt_cache_mib", "checkpoints", *PLACEMENT_SETTINGS)  # in place of a fraction
LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")  # they guess by finding earlier text, and have no weights


@dataclass(frozen=True)
class Argument:
    """One flag of a command line with its values. A word that belongs to no flag has an empty `flag`."""

    flag: str  # its main spelling, where the release knows it
    values: tuple[str, ...] = ()
    words: tuple[str, ...] = ()  # as typed; none for an entry of the engine's own config file
    key: str = ""  # vLLM's --flag.key form

    @classmethod
    def of(cls, flag: str, *values: str) -> Self:
        """Return the Argument for a flag and its values, with the words that spell it."""
        # A value that starts with a dash would be taken for a flag.
        joined = len(values) == 1 and values[0].startswith("-")
        return cls(flag, values, (f"{flag}={values[0]}",) if joined else (flag, *values))

    @property
    def value(self) -> str:
        return self.values[0] if self.values else ""


@dataclass(frozen=True)
class Misspelt:
    """An argument that the engine's parser would reject."""

    argument: Argument
    needs: str
    instead: Argument | None = None


@dataclass(frozen=True)
class Given:
    """The flags and variables that the user typed, and the settings that they amount to."""

    arguments: tuple[Argument, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    settings: Settings = Settings()
    misspelt: tuple[Misspelt, ...] = ()

    def value(self, flag: str) -> str | None:
        """Return the value that the user last gave a flag, or None if they did not give it."""
        return next((argument.value for argument in reversed(self.arguments) if argument.flag == flag), None)
