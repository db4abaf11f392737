"""vLLM's online quantization, by release (config/quantization.py and layers/quantization/online)."""

import re
from collections import defaultdict

from sparkserve.core import conversion
from sparkserve.core.plan import Facts
from sparkserve.core.quantizing import Format, Offer, Quantizer
from sparkserve.engines.vllm import behaviours

_FP8_CHANNEL = Format("fp8-channel", "fp8_per_channel", 89)
# Left out: int8_per_channel_weight_only, which vLLM's own source calls broken, and those for other makers' chips.
_FORMATS = {
    Format("fp8", "fp8_per_tensor", 75): None,
    _FP8_CHANNEL: behaviours.FP8_BY_CHANNEL,
    Format("fp8-block", "fp8_per_block", 89, group=128): None,
    Format("mxfp8", "mxfp8", 80, group=32): None,
    Format("mxfp4", "mxfp4", 80, group=32): behaviours.ONLINE_MXFP4,
    Format("nvfp4", "nvfp4_weight_only", 80, group=16, experts=False): behaviours.ONLINE_NVFP4,
    Format("nvfp4-experts", "nvfp4_per_token", 100, 109, group=16, dense=False): behaviours.ONLINE_NVFP4_EXPERTS,
}
# vLLM renames the parents of these but not the layers themselves. Routers and small gates stay as they are.
_TARGETS = re.compile(r"([qkvo]|qkv|q_b|gate|up|down|gate_up|in|out)_proj|in_proj_(qkv|z|qkvz)|experts")
# These fuse a gate with the projections below, and vLLM refuses a target that names only part of a fused layer.
_GATED = ("AliceAI", "BailingMoeV3", "Beam", "Glm5Next", "KimiK3", "KimiLinear", "Ricursive", "Step5")
_FUSED_WITH_GATE = ("q_proj", "k_proj", "v_proj")
# In 0.35.0 these build their head without the quantization config, so a target for it would do nothing.
_FIXED_HEADS = (
    *("AliceAI", "Bloom", "DeepseekV4", "Dory", "FalconH1", "GptOss", "Inkling2", "Mamba2", "MistralLarge4", "OPT"),
    *("Qwen3Next", "Qwen3XPress", "Step3Text", "Zamba2", "Zaya"),
)


def list_formats(facts: Facts) -> list[Format]:
    return [each for each, needs in _FORMATS.items() if not needs or needs.holds(facts.release)]


def offer_settings(facts: Facts, layers: Format | None, head: bool) -> Offer:
    """Return the settings that quantize the layers, the output head or both as they load, or why vLLM cannot."""
    is_quantized = bool(facts.checkpoint.quantization.method)
    if layers and not head and not is_quantized:
        # Releases from before the longer name run the same kernels under this one, and it is the one we measured.
        is_old_name = layers.name == "fp8" and not behaviours.FP8_RENAMED.holds(facts.release)
        return Offer({"quantization": "fp8" if is_old_name else layers.method})
    if head and (obstacle := _find_head_obstacle(facts)):
        return Offer(obstacle=obstacle)
    if not behaviours.QUANTIZES_BY_NAME.holds(facts.release):
        since = behaviours.QUANTIZES_BY_NAME.since
        obstacle = f"the checkpoint is quantized already, and quantizing its other layers takes vLLM {since}"
        return Offer(obstacle=obstacle)
    targets = dict.fromkeys(_list_patterns(facts, layers), layers.method) if layers else {}
    if layers and not targets:
        return Offer(obstacle="the checkpoint has no layers of that kind left at 16 bits")
    if head:
        targets["*lm_head"] = _FP8_CHANNEL.method
    return Offer({**({} if is_quantized else {"quantization": "online"}), "quantization_options": {"targets": targets}})


def _find_head_obstacle(facts: Facts) -> str:
    """Return why the output head cannot be quantized, or an empty text if it can."""
    checkpoint = facts.checkpoint
    if not behaviours.QUANTIZES_HEAD.holds(facts.release):
        return f"quantizing the output head takes vLLM {behaviours.QUANTIZES_HEAD.since}"
    if (facts.machine.sm or 0) < _FP8_CHANNEL.lowest_sm:
        return f"quantizing the output head takes a GPU of sm_{_FP8_CHANNEL.lowest_sm} or later"
    if checkpoint.task != "generate" or not checkpoint.weights.head:
        return "the model has no output head apart from its embedding"
    if checkpoint.architecture.startswith(_FIXED_HEADS):
        return f"vLLM does not quantize the output head of {checkpoint.architecture}"
    is_wide = any(module.part == "head" for module in conversion.list_unquantized_modules(checkpoint))
    return "" if is_wide else "the checkpoint has no output head at 16 bits"


def _list_patterns(facts: Facts, layers: Format) -> list[str]:
    """List vLLM's target patterns for the 16-bit layers to quantize.

    They must name no quantized layer, which vLLM would convert a second time, and no layer twice.
    """
    checkpoint = facts.checkpoint
    skipped = _FUSED_WITH_GATE if checkpoint.architecture.startswith(_GATED) else ()
    numbers: defaultdict[str, set[int]] = defaultdict(set)
    for module in conversion.list_unquantized_modules(checkpoint):
        leaf, is_covered = module.name.rpartition(".")[2], layers.experts if module.part == "experts" else layers.dense
        if module.layer is not None and is_covered and _TARGETS.fullmatch(leaf) and leaf not in skipped:
            numbers[leaf].add(module.layer)
    leaves: defaultdict[str, list[str]] = defaultdict(list)
    mixed = _list_quantized_leaves(facts)
    for leaf, wide in sorted(numbers.items()):
        leaves[f"({'|'.join(map(str, sorted(wide)))})" if leaf in mixed else "[0-9]+"].append(leaf)
    start = f"re:(?!.*({conversion.OTHER_MODELS})).*layers[.]"
    return [f"{start}{where}[.].*[.]({'|'.join(names)})$" for where, names in leaves.items()]


def _list_quantized_leaves(facts: Facts) -> set[str]:
    """Return the last part of the name, such as `q_proj`, of each module that is quantized already."""
    names = (group.name for group in facts.checkpoint.tensors if group.dtype not in conversion.UNQUANTIZED_DTYPES)
    return {"experts" if ".experts." in name else name.rpartition(".")[0].rpartition(".")[2] for name in names}


QUANTIZER = Quantizer(list_formats, offer_settings)
