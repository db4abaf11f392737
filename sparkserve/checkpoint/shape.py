"""Works out a model's sizes, its context and what its layers keep."""

from collections.abc import Sequence

from sparkserve.checkpoint.config import MOST_LAYERS, ModelConfig, find_mtp_config, get_section
from sparkserve.checkpoint.layers import caches, kinds, loops, parts
from sparkserve.core.checkpoint import Shape, Tensors

_ASSUMED_CONTEXT = 2048  # as both engines do
_ASSUMED_VOCABULARY = 2**18  # about the largest in use
_USUAL_HEAD = 64
_USUAL_BLOCK = 8
# vLLM takes the smallest of these.
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_target_positions"),
    *("max_seq_len", "max_seq_length", "max_sequence_length", "seq_length", "seq_len"),
)
_LAYER_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "num_blocks")
_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_KEYS = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
    *("moe_k", "moe_topk", "moe_top_k"),
)
_MTP_KEYS = (
    *("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules"),
    *("num_mtp_layers", "mtp_transformer_layers"),
)


def read_shape(config: ModelConfig, tensors: Sequence[Tensors]) -> Shape:
    layers = _count_layers(config)
    hidden = config.require_count("hidden_size", "n_embd", "n_embed", "d_model", "dim", "embedding_dim")
    if caches.is_recurrent(config):
        heads = config.find_count(*_HEAD_KEYS) or max(1, hidden // _USUAL_HEAD)
    else:
        heads = config.require_count(*_HEAD_KEYS)
    experts = config.find_count(*_EXPERT_KEYS) or 0
    active = config.find_count(*_ACTIVE_KEYS) or 0
    dense_width = config.find_count("intermediate_size", "ffn_hidden_size", "n_inner", "decoder_ffn_dim") or 4 * hidden
    expert_width = (config.find_count("moe_intermediate_size") or dense_width) if experts else 0
    context = _read_context(config)
    own, longest = context or (_ASSUMED_CONTEXT, 2**31)
    no_context = f"The config gives no context length, so {_ASSUMED_CONTEXT:,} tokens is assumed."
    looped = loops.read_loops(config, layers)
    stack = caches.Stack(config, layers, hidden, heads, own, parts.read_layer_parts(tensors, layers), looped)
    kept = caches.count_caches(stack)
    head = ModelConfig(config.label, find_mtp_config(config.document), {}, config.file)
    return Shape(
        layers=layers,
        hidden=hidden,
        heads=heads,
        vocabulary=config.find_count("vocab_size", "padded_vocab_size") or _ASSUMED_VOCABULARY,
        mlp_width=active * expert_width or dense_width,
        context=own,
        longest_context=longest,
        attention=kept.attention,
        state=kept.state,
        experts=experts,
        active_experts=min(active, experts),
        expert_width=expert_width,
        mtp_layers=config.find_count(*_MTP_KEYS) or head.find_count(*_MTP_KEYS, *_LAYER_KEYS) or 0,
        mtp_context=head.find_count("max_position_embeddings") or 0,
        dspark_tokens=config.find_count("dspark_block_size") or _count_dspark_tokens(head),
        repeats=sum(looped.passes) - layers,
        is_diffusion=bool(config.document.get("canvas_length") or config.get("canvas_length")),
        vision_work=_estimate_vision_work(config),
        assumptions=tuple(filter(None, ("" if context else no_context, looped.assumption))),
        doubts=kept.doubts,
    )


def _count_layers(config: ModelConfig) -> int:
    """Return the number of layers. Of an encoder-decoder model, only the decoder's count."""
    layers = config.find_count("decoder_layers", "num_decoder_layers") or config.find_count(*_LAYER_KEYS, least=1)
    layers = layers or len(kinds.read_names(config)[1]) or config.require_count(*_LAYER_KEYS)
    layers = loops.count_cycled_layers(config, layers)
    if layers > MOST_LAYERS:
        raise config.explain_fault(f"claims {layers:,} layers")
    return layers


def _count_dspark_tokens(head: ModelConfig) -> int:
    """Return the tokens that an `mtp_config` drafts at a step, or 0 if it describes no DSpark draft."""
    if head.get("dspark"):  # Mistral's
        return head.require_count("depth")
    # The first place of Inkling's block holds the last real token.
    return (head.find_count("block_size") or _USUAL_BLOCK) - 1 if head.get("markov_head_type") else 0


def _read_context(config: ModelConfig) -> tuple[int, int] | None:
    """Return the context length that every engine release accepts, and the longest that some do."""
    lengths = [length for key in _LENGTH_KEYS if (length := config.find_count(key, least=1))]
    stated = min(lengths) if lengths else config.find_count("model_max_length")
    if not stated:
        return None
    rope = config.find_section("rope_scaling", "rope_parameters")
    rope = get_section(rope, "full_attention") or rope
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
    if kind not in ("yarn", "linear", "dynamic") or not isinstance(factor, int | float) or not 1 <= factor < 2**16:
        return stated, stated
    if kind != "yarn":
        return stated, stated if config.get("rope_scaling_is_counted") else int(stated * factor)
    original = rope.get("original_max_position_embeddings", stated)
    scaled = int(config.check_count("original_max_position_embeddings", original) * factor)
    return min(stated, scaled), max(stated, scaled)


def _estimate_vision_work(config: ModelConfig) -> int:
    """Return the vision tower's layers times its width squared, as a measure of its work, or 0 if there is none."""
    if not (document := get_section(config.document, "vision_config")):
        return 0
    tower = ModelConfig(config.label, document, {})
    return (tower.find_count("num_hidden_layers") or 24) * (tower.find_count("hidden_size") or 1024) ** 2
