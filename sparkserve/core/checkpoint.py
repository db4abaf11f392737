"""What is known about a model or a LoRA adapter from its config and its tensor headers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from sparkserve.core.chat import ChatSamples
from sparkserve.core.units import ceil_div

Task = Literal["generate", "embed", "rerank", "classify", "transcribe"]  # what a server is started for
TASKS: tuple[Task, ...] = get_args(Task)
WeightFormat = Literal["safetensors", "gguf"]  # the first stands for all of Hugging Face's layout
GGUF_FILE = re.compile(r"(?P<stem>.+?)(?:-\d{5}-of-(?P<count>\d{5}))?\.gguf", re.IGNORECASE)


def is_projector(name: str) -> bool:
    """Return True if a file's name marks it as a GGUF model's vision projector."""
    return name.lower().endswith(".gguf") and "mmproj" in name.rpartition("/")[2].lower()


def name_repo(folder_name: str) -> str:
    """Return the repo id that a folder of the Hub cache holds."""
    return folder_name.removeprefix("models--").replace("--", "/")


@dataclass(frozen=True)
class File:
    """One file of a snapshot."""

    size: int
    hash: str | None = None  # the Hub's: SHA-256 for large files, git's SHA-1 for the rest


@dataclass(frozen=True)
class Snapshot:
    """The files of one checkpoint that an engine reads, and where they are or will be."""

    folder: Path
    files: Mapping[str, File]
    repo: str | None = None
    commit: str | None = None
    quant: str | None = None  # which of a repo's GGUF builds the files are

    @property
    def name(self) -> str:
        """Return the repo id with any quant, or else the name of the GGUF file or the folder.

        A folder in the Hub cache goes by its repo too.
        """
        if self.quant:
            return self.source
        if match := GGUF_FILE.fullmatch(self.path.name) if self.gguf_parts else None:
            return match["stem"]
        cached = self.repo_folder and name_repo(self.repo_folder.name)
        return self.repo or cached or self.folder.name

    @property
    def source(self) -> str:
        """Return the MODEL argument without a revision: the repo with any quant, or the path."""
        return ":".join(filter(None, (self.repo, self.quant))) or str(self.path)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def format(self) -> WeightFormat:
        return "gguf" if self.gguf_parts else "safetensors"

    @property
    def gguf_parts(self) -> list[str]:
        """List a GGUF model's files in their order, without its vision projector."""
        return sorted(name for name in self.files if name.lower().endswith(".gguf") and not is_projector(name))

    @property
    def projector(self) -> str | None:
        """Return the file that holds a GGUF model's vision projector, if it has one."""
        return next(filter(is_projector, self.files), None)

    @property
    def path(self) -> Path:
        """Return what an engine is given: a GGUF model's first file, or else the folder."""
        return self.folder / self.gguf_parts[0] if self.gguf_parts else self.folder

    @property
    def repo_folder(self) -> Path | None:
        """Return the repo's folder in the Hub cache, or None if the snapshot lies elsewhere."""
        top = self.folder.parent.parent
        return top if self.folder.parent.name == "snapshots" and top.name.startswith("models--") else None

    @property
    def exact_name(self) -> str:
        """Return the MODEL argument that names these very files: repo[:quant]@commit, or the path."""
        return f"{self.source}@{self.commit}" if self.repo else self.source

    @property
    def label(self) -> str:
        return f"{self.source}@{self.commit[:7]}" if self.commit else self.name


@dataclass(frozen=True)
class Tensors:
    """One tensor, or the same tensor of `count` experts, whose number is then `*` in the name."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    count: int
    bytes: int

    @property
    def is_unpacked(self) -> bool:
        """Return True if each element is one weight, so that the shape is the layer's own."""
        return self.dtype in ("BF16", "F16", "F32", "F8_E4M3")


@dataclass(frozen=True)
class Attention:
    """The layers that keep the same kind of KV cache."""

    layers: int
    kv_heads: int
    head_width: int  # elements of K and V together
    window: int | None = None
    latent: bool = False  # MLA
    index_bytes: int = 0  # a sparse-attention indexer's keys, per token
    ratio: int = 1  # tokens for each entry of a compressed cache
    fixed_bytes: int = 0  # of an entry, where the model has a cache format of its own
    key_width: int = 0  # K's share of head_width; only a GGUF model gives it
    numbers: tuple[int, ...] = ()  # which layers these are; likewise

    def token_bytes(self, element_bytes: float, tensor_parallel: int = 1) -> int:
        """Return a token's cache bytes per layer and GPU. Heads are copied once there are more GPUs than heads."""
        entry = self.fixed_bytes or int(max(1, self.kv_heads // tensor_parallel) * self.head_width * element_bytes)
        return ceil_div(entry, self.ratio) + self.index_bytes

    @property
    def kind(self) -> str:
        if self.latent:
            return "mla"
        return "sliding-window" if self.window else "compressed-attention" if self.fixed_bytes else "full-attention"


@dataclass(frozen=True)
class State:
    """The recurrent layers of a hybrid model, which keep a fixed amount per sequence."""

    kind: Literal["linear-attention", "mamba2"]
    layers: int
    conv_channels: int
    conv_kernel: int
    ssm_elements: int
    ssm_dtype: str | None = None
    numbers: tuple[int, ...] = ()  # which layers these are; only a GGUF model gives them
    conv_element_bytes: int = 2

    def slot_bytes(self, ssm_dtype: str, tensor_parallel: int, draft_tokens: int = 0) -> int:
        """Return the bytes of one sequence's state, for one layer on one GPU."""
        conv = self.conv_channels * (self.conv_kernel - 1 + draft_tokens) * self.conv_element_bytes
        return (conv + self.ssm_elements * (4 if ssm_dtype == "float32" else 2)) // tensor_parallel


@dataclass(frozen=True)
class Shape:
    """A model's sizes, and what its layers keep."""

    layers: int
    hidden: int
    heads: int
    vocabulary: int
    mlp_width: int  # of the dense MLP, or of a token's experts together
    context: int
    longest_context: int  # with the RoPE scaling that the config declares
    attention: tuple[Attention, ...]
    state: State | None = None
    experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    mtp_layers: int = 0  # as the config promises
    mtp_context: int = 0  # where those layers have a limit of their own
    dspark_tokens: int = 0  # drafted at a step, where the MTP tensors are DSpark's
    is_diffusion: bool = False
    vision_work: int = 0  # the tower's layers times its width squared
    assumptions: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # what was not understood, so that the caches are an upper bound
    repeats: int = 0  # the further passes of looped layers, added up

    @property
    def visits(self) -> int:
        """Return how many layers a token passes through."""
        return self.layers + self.repeats


@dataclass(frozen=True)
class Weights:
    """Bytes once loaded, by part."""

    dense: int = 0
    experts: int = 0
    replicated: int = 0  # whole on every GPU
    embedding: int = 0
    head: int = 0  # none where it is tied to the embedding
    vision: int = 0
    mtp: int = 0
    tables: int = 0  # of n-grams, which an engine may keep off the GPU

    @property
    def language(self) -> int:
        """Return the bytes of the language model, without the vision tower and the MTP layers."""
        return self.dense + self.experts + self.replicated + self.embedding + self.head + self.tables


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint's weights are quantized."""

    method: str | None = None
    dense: tuple[str, ...] = ()  # schemes, the largest share first
    experts: tuple[str, ...] = ()
    kv: str | None = None
    kv_in_config: bool = False  # rather than in hf_quant_config.json alone

    @property
    def schemes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.experts + self.dense))


@dataclass(frozen=True)
class Checkpoint:
    """All that is known of a model without loading its weights."""

    snapshot: Snapshot
    architecture: str
    model_type: str
    task: Task
    shape: Shape
    weights: Weights
    quantization: Quantization
    tensors: tuple[Tensors, ...] = field(repr=False)
    config: Mapping[str, object] = field(repr=False)
    chat_template: str | None = field(repr=False)  # None with no tokenizer to ask, empty for a base model
    is_encoder: bool = False  # it caches nothing
    pooling: str | None = None  # how an embedder makes one vector: mean, cls, lasttoken
    modules: tuple[str, ...] = ()  # the classes in sentence-transformers' modules.json
    own_code: tuple[str, ...] = ()  # the Auto classes that it brings code for
    chat: ChatSamples = field(default_factory=ChatSamples, repr=False)
    text_type: str = ""  # the model_type of the language model inside a multimodal one

    @property
    def name(self) -> str:
        return self.snapshot.name

    @property
    def families(self) -> frozenset[str]:
        return frozenset({self.model_type, self.text_type} - {""})

    @property
    def draft_method(self) -> str:
        """Return the speculative method by which this checkpoint works when it is used as a draft."""
        marks = f"{self.architecture} {self.config.get('speculators_model_type')} {' '.join(self.config)}".lower()
        if "dspark" in marks:
            return "dspark"
        if "backbone_hidden_size" in self.config:  # one of Gemma's assistants
            return "mtp"
        if any(each.name.startswith("eagle_linear.") for each in self.tensors):  # Mistral's config gives no sign
            return "eagle"
        signs = {"dflash": "dflash", "glimmerassistant": "dflash", "eagle3": "eagle3", "draft_vocab_size": "eagle3"}
        signs |= {"eagle": "eagle"}
        return next((method for sign, method in signs.items() if sign in marks), "draft_model")

    @property
    def own_draft_method(self) -> str | None:
        """Return the speculative method of the model's built-in draft tensors, or None if it has none."""
        if not self.weights.mtp:
            return None
        return "dspark" if self.shape.dspark_tokens else "mtp"

    @property
    def lacks_vision(self) -> bool:
        """Return True if the engine would build a vision tower for which the files hold no weights."""
        is_promised = bool(self.shape.vision_work) and not self.architecture.endswith("CausalLM")
        return is_promised and bool(self.tensors) and not self.weights.vision

    @property
    def layer_kinds(self) -> tuple[str, ...]:
        shape = self.shape
        kinds = [each.kind for each in shape.attention]
        kinds += [shape.state.kind] if shape.state else []
        parts = {"moe": shape.experts, "vision": self.weights.vision, "mtp": self.weights.mtp}
        parts |= {"tables": self.weights.tables, "diffusion": shape.is_diffusion}
        return tuple(dict.fromkeys(kinds + [name for name, present in parts.items() if present]))


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter."""

    name: str  # what requests call it
    snapshot: Snapshot
    rank: int  # the largest of any layer
    base: str  # the model that it says it was trained on; may be empty
    matrices: Mapping[str, tuple[int, int]] = field(repr=False)  # rows and columns of each matrix that it changes
    extras: tuple[str, ...] = ()  # keys of its config that make it more than plain LoRA
