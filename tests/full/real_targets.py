"""Asks vLLM which layers a command would quantize. Run it with vLLM's interpreter; the answer is the last line.

It reads [argv, layer names] pairs as JSON, and gives for each the method of every layer that gets one.
"""

import json
import sys

from real_parser import vllm_parser


def list_methods(parser, words, names):
    from vllm.config.quantization import _ONLINE_SHORTHANDS, resolve_quantization_config
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    arguments = parser.parse_args(words)
    # A name that a checkpoint may have too is looked up only once the model proves to be unquantized.
    resolved = resolve_quantization_config(arguments.quantization, arguments.quantization_config)
    config = OnlineQuantizationConfig(resolved or _ONLINE_SHORTHANDS[arguments.quantization])
    config.packed_modules_mapping = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    kinds = {"experts": RoutedExperts, "lm_head": ParallelLMHead}
    found = {name: config.resolve_quant_method_cls(kinds.get(name.split(".")[-1], LinearBase), name) for name in names}
    return {name: each[-1].__name__ for name, each in found.items() if each}


if __name__ == "__main__":
    parser, _ = vllm_parser()
    print("\n" + json.dumps([list_methods(parser, *question) for question in json.load(sys.stdin)]))
