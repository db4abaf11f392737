"""Reads a LoRA adapter, as PEFT saves it."""

from collections.abc import Iterator, Mapping
from typing import Any

from sparkserve.checkpoint import cache, files, headers
from sparkserve.checkpoint.config import get_section
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Adapter, Snapshot
from sparkserve.core.errors import InputError

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_HIGHEST_RANK = 2**16


def is_adapter(listing: Mapping[str, object]) -> bool:
    return CONFIG in listing and any(name in listing for name in _WEIGHTS)


def find_cached(repo: Repo) -> Snapshot | None:
    """Return the likeliest cached snapshot of a repo that holds a whole adapter, or None."""
    cached = (cache.read_partial(repo.id, commit) for commit in cache.list_candidates(repo))
    return next((snapshot for snapshot in cached if is_adapter(snapshot.files)), None)


def read_adapter(name: str, snapshot: Snapshot) -> Adapter:
    if not is_adapter(snapshot.files):
        lacking = _WEIGHTS[0] if CONFIG in snapshot.files else CONFIG
        fix = "Give the folder that PEFT's save_pretrained wrote, or its repo."
        raise InputError(f"{snapshot.label} has no {lacking}, so it is not a LoRA adapter.", fix, code="no-adapter")
    config = files.read_json(snapshot, CONFIG)
    if str(kind := config.get("peft_type") or "LORA").upper() != "LORA":
        message = f"{snapshot.label} is an adapter of the kind {str(kind)[:40]}, and the engines serve only LoRA."
        raise InputError(message, "Merge it into its base model, and serve that.", code="no-adapter")
    ranks: list[Any] = [config.get("r"), *get_section(config, "rank_pattern").values()]
    if not all(type(rank) is int and 0 < rank < _HIGHEST_RANK for rank in ranks):
        raise files.explain_damage(snapshot, CONFIG, "gives no usable rank in r and rank_pattern")
    base = str(config.get("base_model_name_or_path") or "")
    return Adapter(name, snapshot, max(ranks), base, _measure_matrices(snapshot), tuple(_list_extras(config)))


def _measure_matrices(snapshot: Snapshot) -> dict[str, tuple[int, int]]:
    """Return the rows and columns of each base matrix that the adapter changes, by module.

    LoRA adds B times A to a matrix, so B has that matrix's rows and A its columns.
    """
    shapes = {each.name: each.shape for each in headers.read_tensors(snapshot) if len(each.shape) == 2}
    modules = (name.removesuffix(".lora_A.weight") for name in shapes if name.endswith(".lora_A.weight"))
    return {
        module.removeprefix("base_model.model."): (second[0], shapes[f"{module}.lora_A.weight"][1])
        for module in modules
        if (second := shapes.get(f"{module}.lora_B.weight"))
    }


def _list_extras(config: Mapping[str, Any]) -> Iterator[str]:
    """Yield the config keys that turn on more than plain LoRA, such as DoRA or trained biases."""
    keys = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "use_qalora")
    yield from filter(config.get, keys)
    if config.get("bias") not in (None, "none"):
        yield "bias"
    whole = config.get("modules_to_save")
    if isinstance(whole, list) and any(module not in ("classifier", "score") for module in whole):
        yield "modules_to_save"
