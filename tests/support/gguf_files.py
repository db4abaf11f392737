"""Writes GGUF files with the shapes of real models. Their weights are holes, so that 400 GB take no time or disk."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Tensor = tuple[str, str, tuple[int, ...]]  # its name, its type, and its dimensions with the innermost first
Model = tuple[dict[str, Any], list[Tensor]]

# The number of each type, the weights in a block, and its bytes. FORK is a type that llama.cpp does not have.
TYPES = {"F32": (0, 1, 4), "F16": (1, 1, 2), "Q8_0": (8, 32, 34), "Q4_K": (12, 256, 144), "Q6_K": (14, 256, 210)}
TYPES |= {"MXFP4": (39, 32, 17), "FORK": (139, 256, 152)}
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>"
_NUMBERS = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}
_SPLIT_NUMBERS = {"split.no": (2, "H"), "split.count": (2, "H"), "split.tensors.count": (5, "i")}


def encode_header(metadata: Mapping[str, Any], tensors: Sequence[Tensor]) -> tuple[bytes, int]:
    """Return a file's header, and the bytes of the tensors that follow it."""
    pieces, offset = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))], 0
    pieces += [_encode_text(key) + _encode_value(key, value) for key, value in metadata.items()]
    for name, dtype, dimensions in tensors:
        number, block, block_bytes = TYPES[dtype]
        layout = f"<I{len(dimensions)}QIQ"
        pieces.append(_encode_text(name) + struct.pack(layout, len(dimensions), *dimensions, number, offset))
        offset += math.prod(dimensions) // block * block_bytes
        offset += -offset % 32
    header = b"".join(pieces)
    return header + bytes(-len(header) % 32), offset


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Sequence[Tensor]) -> Path:
    header, payload = encode_header(metadata, tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + payload)
    return path


def write_model(path: Path, shape: str = "tiny", keys: Mapping[str, Any] | None = None, parts: int = 1) -> Path:
    """Write one of SHAPES with some keys changed, or removed by None, and return the path of its first part."""
    metadata, tensors = SHAPES[shape]()
    metadata = {key: value for key, value in (metadata | dict(keys or {})).items() if value is not None}
    if parts == 1:
        return write_gguf(path, metadata, tensors)
    paths = [path.with_name(f"{path.stem}-{number + 1:05}-of-{parts:05}.gguf") for number in range(parts)]
    for number, part in enumerate(paths):
        place = {"split.no": number, "split.count": parts, "split.tensors.count": len(tensors)}
        write_gguf(part, (metadata if number == 0 else {}) | place, tensors[number::parts])
    return paths[0]


def write_projector(path: Path) -> Path:
    tower = {"clip.has_vision_encoder": True, "clip.vision.block_count": 2, "clip.vision.embedding_length": 64}
    tensors = [(name, "F16", (64, 64)) for name in ("v.blk.0.attn_q.weight", "v.blk.1.attn_q.weight", "mm.0.weight")]
    return write_gguf(path, {"general.architecture": "clip", "general.type": "mmproj"} | tower, tensors)


def make_tokenizer(tokens: int, merges: int) -> dict[str, Any]:
    """Return the keys of a tokenizer whose entries are as long as real ones."""
    words = [f"Ġ{number:x}" for number in range(max(tokens, merges))]
    arrays = {"tokens": words[:tokens], "token_type": [1] * tokens, "merges": [f"{w} er" for w in words[:merges]]}
    return {f"tokenizer.ggml.{key}": value for key, value in ({"model": "gpt2"} | arrays).items()}


def _encode_text(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data


def _encode_value(key: str, value: Any) -> bytes:
    values = value if isinstance(value, list) else [value]
    if isinstance(values[0], str):
        kind, data = 8, b"".join(map(_encode_text, values))
    else:
        kind, code = _SPLIT_NUMBERS.get(key) or _NUMBERS[type(values[0])]
        data = struct.pack(f"<{len(values)}{code}", *values)
    return (struct.pack("<IIQ", 9, kind, len(values)) if values is value else struct.pack("<I", kind)) + data


Modules = dict[str, tuple[int, ...]]  # dimensions by name; a name without its own ending gets .weight


def build_model(
    architecture: str, sizes: tuple[int, int, int, int], keys: dict[str, Any], layer: Callable[[int], Modules]
) -> Model:
    """Return a model of these layers, hidden size, vocabulary and context, quantized much as Q4_K_M would be."""
    layers, hidden, vocabulary, context = sizes
    keys = {"block_count": layers, "embedding_length": hidden, "vocab_size": vocabulary, **keys}
    keys |= {"context_length": context, "attention.layer_norm_rms_epsilon": 1e-6}
    metadata = {"general.architecture": architecture, "general.file_type": 15}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= {"tokenizer.ggml.model": "none", "tokenizer.chat_template": TEMPLATE}
    modules: Modules = {"token_embd": (hidden, vocabulary), "output_norm": (hidden,)}
    if not architecture.startswith("gemma"):  # which ties it
        modules["output"] = (hidden, vocabulary)
    for number in range(layers):
        modules |= {f"blk.{number}.{name}": each for name, each in {"attn_norm": (hidden,), **layer(number)}.items()}
    return metadata, [*_quantize(modules)]


def _quantize(modules: Modules) -> Iterator[Tensor]:
    for name, dimensions in modules.items():
        full_name = name if name.endswith((".bias", "ssm_a", "ssm_d")) else f"{name}.weight"
        if len(dimensions) == 1 or full_name == name or any(mark in name for mark in ("gate_inp", "conv1d", "norm")):
            yield full_name, "F32", dimensions
        elif dimensions[0] % 256:
            yield full_name, "MXFP4" if name.endswith("_exps") else "Q8_0", dimensions
        else:
            yield full_name, "Q6_K" if name == "output" or "down" in name else "Q4_K", dimensions


def _attend(hidden: int, heads: int, kv_heads: int, width: int) -> Modules:
    queries, keys = heads * width, (hidden, kv_heads * width)
    return {"attn_q": (hidden, queries), "attn_k": keys, "attn_v": keys, "attn_output": (queries, hidden)}


def _describe_heads(heads: int, kv_heads: int | list[int], width: int) -> dict[str, Any]:
    keys = {"head_count": heads, "head_count_kv": kv_heads, "key_length": width, "value_length": width}
    return {f"attention.{key}": value for key, value in keys.items()}


def _feed(hidden: int, width: int, ending: str = "", *experts: int) -> Modules:
    up, down = (hidden, width, *experts), (width, hidden, *experts)
    router = {"ffn_gate_inp": (hidden, *experts)} if experts else {}
    return {f"ffn_gate{ending}": up, f"ffn_up{ending}": up, f"ffn_down{ending}": down} | router


def _describe_experts(experts: int, used: int, width: int) -> dict[str, Any]:
    return {"expert_count": experts, "expert_used_count": used, "expert_feed_forward_length": width}


def _norms(width: int, *names: str) -> Modules:
    return {f"{name}_norm": (width,) for name in names}


def _build_qwen3(layers: int, hidden: int, vocabulary: int, heads: int, kv_heads: int, width: int) -> Model:
    layer = _attend(hidden, heads, kv_heads, 128) | _norms(128, "attn_q", "attn_k")
    layer |= _norms(hidden, "ffn") | _feed(hidden, width)
    keys = _describe_heads(heads, kv_heads, 128) | {"feed_forward_length": width}
    return build_model("qwen3", (layers, hidden, vocabulary, 40960), keys, lambda _: layer)


def _build_qwen3_30b() -> Model:
    layer = _attend(2048, 32, 4, 128) | _norms(128, "attn_q", "attn_k")
    layer |= _norms(2048, "ffn") | _feed(2048, 768, "_exps", 128)
    keys = _describe_heads(32, 4, 128) | _describe_experts(128, 8, 768) | {"feed_forward_length": 6144}
    return build_model("qwen3moe", (48, 2048, 151936, 262144), keys, lambda _: layer)


def _build_gemma3_27b() -> Model:
    layer = _attend(5376, 32, 16, 128) | _norms(128, "attn_q", "attn_k")
    layer |= _norms(5376, "post_attention", "ffn", "post_ffw") | _feed(5376, 21504)
    keys = _describe_heads(32, 16, 128) | {"feed_forward_length": 21504, "attention.sliding_window": 1024}
    return build_model("gemma3", (62, 5376, 262208, 131072), keys, lambda _: layer)


def _build_gpt_oss_120b() -> Model:
    matrices = _attend(2880, 64, 8, 64) | _feed(2880, 2880, "_exps", 128)
    layer = matrices | {f"{name}.bias": each[1:] for name, each in matrices.items()}
    layer |= _norms(2880, "post_attention") | {"attn_sinks": (64,)}
    keys = _describe_heads(64, 8, 64) | _describe_experts(128, 4, 2880)
    keys |= {"feed_forward_length": 2880, "attention.sliding_window": 128}
    return build_model("gpt-oss", (36, 2880, 201088, 131072), keys, lambda _: layer)


def _build_deepseek_v3() -> Model:
    attention = {"attn_q_a": (7168, 1536), "attn_q_b": (1536, 128 * 192), "attn_kv_a_mqa": (7168, 576)}
    attention |= {"attn_k_b": (128, 512, 128), "attn_v_b": (512, 128, 128), "attn_output": (128 * 128, 7168)}
    attention |= _norms(1536, "attn_q_a") | _norms(512, "attn_kv_a") | _norms(7168, "ffn")
    experts = _feed(7168, 2048, "_exps", 256) | _feed(7168, 2048, "_shexp") | {"exp_probs_b.bias": (256,)}
    latent = {"q_lora_rank": 1536, "kv_lora_rank": 512, "value_length": 512}
    latent |= {"key_length_mla": 192, "value_length_mla": 128}
    keys = _describe_heads(128, 1, 576) | {f"attention.{key}": value for key, value in latent.items()}
    keys |= _describe_experts(256, 8, 2048) | {"expert_shared_count": 1, "expert_gating_func": 2}
    keys |= {"feed_forward_length": 18432, "leading_dense_block_count": 3, "rope.dimension_count": 64}
    sizes = (61, 7168, 129280, 163840)
    return build_model("deepseek2", sizes, keys, lambda n: attention | (experts if n >= 3 else _feed(7168, 18432)))


def _describe_state(inner: int, rank: int, groups: int) -> dict[str, Any]:
    keys = {"conv_kernel": 4, "state_size": 128, "inner_size": inner, "time_step_rank": rank, "group_count": groups}
    return {f"ssm.{key}": value for key, value in keys.items()}


def _build_qwen3_next() -> Model:
    full = _attend(2048, 16, 2, 256) | {"attn_q": (2048, 2 * 16 * 256)} | _norms(256, "attn_q", "attn_k")
    linear = {"attn_qkv": (2048, 8192), "attn_gate": (2048, 4096), "ssm_conv1d": (4, 8192), "ssm_ba": (2048, 64)}
    linear |= {"ssm_dt.bias": (32,), "ssm_a": (32,), "ssm_norm": (128,), "ssm_out": (4096, 2048)}
    rest = _feed(2048, 512, "_exps", 512) | _feed(2048, 512, "_shexp") | {"ffn_gate_inp_shexp": (2048,)}
    rest |= _norms(2048, "post_attention")
    keys = _describe_heads(16, 2, 256) | _describe_experts(512, 10, 512) | _describe_state(4096, 32, 16)
    keys |= {"feed_forward_length": 5120, "expert_shared_feed_forward_length": 512}
    keys |= {"full_attention_interval": 4, "rope.dimension_count": 64}
    return build_model("qwen3next", (48, 2048, 151936, 262144), keys, lambda n: (full if n % 4 == 3 else linear) | rest)


def _build_nemotron_nano() -> Model:
    pattern = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"
    mamba = {"ssm_in": (4480, 22656), "ssm_conv1d": (4, 12288), "ssm_conv1d.bias": (12288,), "ssm_dt.bias": (128,)}
    mamba |= {"ssm_a": (1, 128), "ssm_d": (1, 128), "ssm_norm": (1280, 8), "ssm_out": (10240, 4480)}
    layers = {"M": mamba, "*": _attend(4480, 40, 8, 128), "-": {"ffn_up": (4480, 15680), "ffn_down": (15680, 4480)}}
    keys = _describe_heads(40, [8 * (kind == "*") for kind in pattern], 128) | _describe_state(10240, 128, 8)
    keys["feed_forward_length"] = [15680 * (kind == "-") for kind in pattern]
    return build_model("nemotron_h", (len(pattern), 4480, 131072, 131072), keys, lambda n: layers[pattern[n]])


def _build_small_moe() -> Model:
    matrices = _attend(1024, 16, 8, 64) | _feed(1024, 1024, "_exps", 32)
    layer = matrices | {f"{name}.bias": each[1:] for name, each in matrices.items()}
    layer |= _norms(1024, "post_attention") | {"attn_sinks": (16,)}
    keys = _describe_heads(16, 8, 64) | _describe_experts(32, 4, 1024)
    keys |= {"feed_forward_length": 1024, "attention.sliding_window": 128}
    return build_model("gpt-oss", (24, 1024, 49152, 131072), keys, lambda _: layer)


def _predict(hidden: int) -> Modules:
    return {"nextn.eh_proj": (2 * hidden, hidden)} | dict.fromkeys(("nextn.enorm", "nextn.hnorm"), (hidden,))


def _build_glm_air() -> Model:
    attention = _attend(4096, 96, 8, 128) | _norms(4096, "post_attention")
    experts = _feed(4096, 1408, "_exps", 128) | _feed(4096, 1408, "_shexp") | {"exp_probs_b.bias": (128,)}
    copies = dict.fromkeys(("nextn.embed_tokens", "nextn.shared_head_head"), (4096, 151552))
    others = {0: _feed(4096, 10944), 46: experts | _predict(4096) | copies}
    keys = _describe_heads(96, 8, 128) | _describe_experts(128, 8, 1408) | {"expert_shared_count": 1}
    keys |= {"feed_forward_length": 10944, "leading_dense_block_count": 1, "nextn_predict_layers": 1}
    keys["rope.dimension_count"] = 64
    return build_model("glm4moe", (47, 4096, 151552, 131072), keys, lambda n: attention | others.get(n, experts))


def _build_granite_tiny() -> Model:
    mamba = {"ssm_in": (1536, 6448), "ssm_conv1d": (4, 3328), "ssm_conv1d.bias": (3328,), "ssm_dt.bias": (48,)}
    mamba |= {"ssm_a": (1, 48), "ssm_d": (1, 48), "ssm_norm": (3072, 1), "ssm_out": (3072, 1536)}
    rest = _norms(1536, "ffn") | _feed(1536, 512, "_exps", 64) | _feed(1536, 1024, "_shexp")
    kv_heads = [4 * (number % 10 == 5) for number in range(40)]
    keys = _describe_heads(12, kv_heads, 128) | _describe_experts(64, 6, 512) | _describe_state(3072, 48, 1)
    keys |= {"feed_forward_length": 512, "expert_shared_feed_forward_length": 1024}
    layers = [(_attend(1536, 12, 4, 128) if heads else mamba) | rest for heads in kv_heads]
    metadata, tensors = build_model("granitehybrid", (40, 1536, 100352, 1048576), keys, layers.__getitem__)
    return metadata, [each for each in tensors if each[0] != "output.weight"]


def _build_qwen35_27b() -> Model:
    full = _attend(5120, 24, 4, 256) | {"attn_q": (5120, 2 * 24 * 256)} | _norms(256, "attn_q", "attn_k")
    linear = {"attn_qkv": (5120, 10240), "attn_gate": (5120, 6144), "ssm_conv1d": (4, 10240), "ssm_out": (6144, 5120)}
    linear |= {
        "ssm_alpha": (5120, 48),
        "ssm_beta": (5120, 48),
        "ssm_dt.bias": (48,),
        "ssm_a": (48,),
        "ssm_norm": (128,),
    }
    rest = _feed(5120, 17408) | _norms(5120, "post_attention")
    layers = [*[linear, linear, linear, full] * 16, full | _predict(5120)]
    keys = _describe_heads(24, 4, 256) | _describe_state(6144, 48, 16) | {"feed_forward_length": 17408}
    keys |= {"full_attention_interval": 4, "nextn_predict_layers": 1}
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    return build_model("qwen35", (65, 5120, 248320, 262144), keys, lambda n: layers[n] | rest)


SHAPES: dict[str, Callable[[], Model]] = {
    "tiny": lambda: _build_qwen3(2, 256, 512, 2, 1, 256),
    "qwen3-8b": lambda: _build_qwen3(36, 4096, 151936, 32, 8, 12288),  # dense
    "qwen3-30b-a3b": _build_qwen3_30b,  # MoE
    "gemma-3-27b": _build_gemma3_27b,  # sliding window, with a tied head
    "gpt-oss-120b": _build_gpt_oss_120b,  # sliding window and MoE
    "deepseek-v3": _build_deepseek_v3,  # MLA
    "qwen3-next-80b": _build_qwen3_next,  # hybrid
    "nemotron-nano-9b": _build_nemotron_nano,  # hybrid, with a count of heads for each layer
    "small-moe": _build_small_moe,  # sliding window and MoE, small enough for a software GPU
    "glm-4.5-air": _build_glm_air,  # MoE, with an MTP layer that llama.cpp does not use
    "granite-4-h-tiny": _build_granite_tiny,  # hybrid and MoE, with a tied head
    "qwen3.5-27b": _build_qwen35_27b,  # hybrid, with an MTP layer
}
