"""Reads Mistral's params.json as the config.json that vLLM makes of it (transformers_utils/configs/mistral.py)."""

from collections.abc import Mapping
from typing import Any

from sparkserve.checkpoint.config import get_section

MODEL_TYPE = "mistral_params"  # our own name, by which rules know the format
_DEFAULT_CONTEXT = 128_000
_RENAMED = {
    "hidden_dim": "intermediate_size",
    "expert_hidden_dim": "moe_intermediate_size",
    "mtp": "mtp_config",
    "tied_embeddings": "tie_word_embeddings",
    "vision_encoder": "vision_config",
}


def convert_params(params: Mapping[str, Any]) -> dict[str, Any]:
    config = {_RENAMED.get(key, key): value for key, value in {**params, **get_section(params, "moe")}.items()}
    config.setdefault("max_position_embeddings", _DEFAULT_CONTEXT)
    windows = config.get("sliding_window")
    if isinstance(windows, list) and windows:
        config["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
        config["sliding_window"] = next(filter(None, windows), None)
    if quantization := get_section(params, "quantization"):
        config.setdefault("quantization_config", {"quant_method": "fp8"} | quantization)
    return config | {
        "model_type": MODEL_TYPE,
        "architectures": [_name_architecture(params)],
        "every_layer_slides": True,
    }


def _name_architecture(params: Mapping[str, Any]) -> str:
    media, moe = get_section(params, "multimodal"), get_section(params, "moe")
    if audio := get_section(media, "whisper_model_args"):
        is_causal = get_section(audio, "encoder_args").get("causal")
        return "VoxtralRealtimeGeneration" if is_causal else "VoxtralForConditionalGeneration"
    if params.get("vision_encoder") or media.get("vision_encoder_args"):
        return "PixtralForConditionalGeneration"
    if moe.get("num_shared_experts"):
        return "MistralLarge4ForCausalLM" if params.get("dsa") else "MistralLarge3ForCausalLM"
    return "MixtralForCausalLM" if moe else "MistralForCausalLM"
