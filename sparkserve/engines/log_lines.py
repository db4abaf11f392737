"""What the engines' logs have in common."""

import re

# What stands before a message: the process, the rank, the level and the time.
PREFIX = re.compile(
    r"""(?: \((?P<process>[\w:-]{1,64}\ pid=\d+)[^)]{0,40}\)\ ?
          | \[(?P<rank>rank\d+)\]:\ ?
          | (?P<level>ERROR|WARNING|INFO|DEBUG|CRITICAL)(?:\ [\d-]+\ [\d:.]+\ [^\]]{0,80}\]\ ?|:\ *|\ )
          | (?:\[\ ?\d{4,5}\]\ )?\d+\.\d\d\.\d{3}\.\d{3}\ (?P<letter>[EWID])\   # ggml's, after a router's port
          | E\d{4}\ [\d:.]{8,20}\ \d+\ [^\]]{1,120}\]\ ?(?:\[[\d/_]+\]\ ?)?  # torch's own errors
          | \[(?P<date>\d{4}-\d\d-\d\d)\ [\d:.,]{1,20}(?P<worker>[^\]]{0,60})\]\ ?
        ){0,6}""",
    re.VERBOSE,
)
# The parts of a prefix that no other program would write.
ENTRY = r"\([\w:-]{1,64} pid=\d+|\[rank\d+\]:|(?:ERROR|WARNING|INFO) \d\d-\d\d \d\d:|\[\d{4}-\d\d-\d\d \d\d:"
# The level of each letter in ggml's prefix. Every line of its errors is one, where Python's may be a traceback's.
FAILURE_LEVEL = "FAILURE"
LEVELS = {"E": FAILURE_LEVEL, "W": "WARNING", "I": "INFO", "D": "DEBUG"}
# Without that prefix, ggml's entries begin with the function that logs them. Its crashes have no prefix.
GGML_ENTRY = (
    r"(?:(?:llama|llm|ggml|gguf|common|clip|mtmd|load|print|alloc|graph)_\w+|(?:srv|slot|cmn)\ +[\w()]+|main)\ ?:"
    r"|\S{1,300}:\d+:\ (?:GGML_|(?:CUDA|fatal)\ error)|\S*libggml|terminate\ called|(?:Aborted|Segmentation\ fault)\b"
)
VERSION = re.compile(r"(?:API server version |LLM engine \(v|█ +version )(\d+\.\d+\.\d+)")
# A rank logs this when another rank has died.
PEER_LOST = r"gloo/transport.{0,200}(?:reset|closed) by peer|ncclRemoteError"
# It introduces the traceback that ends one of the engine's processes, or is that traceback's first frame.
FATAL = re.compile(
    r"(?:EngineCore|WorkerProc) (?:failed|encountered a fatal)|hit an exception"
    r"|in (?:run_engine_core|worker_main|worker_busy_loop|run_scheduler_process|run_mp_engine)\b"
)
# A server that logs this is at work.
SERVING = r'HTTP/1\.1" 200|Avg generation throughput|(?:Prefill|Decode) batch'
# Kernels are being built or timed, which may take minutes.
COMPILING = re.compile(
    r"Running FlashInfer autotune|Autotuning process starts|\[AutoTuner\]|Autotuning FlashInfer"
    r"|DeepGEMM (?:warmup|JIT)|JIT kernel warmup|JIT compiling|Building JIT module"
)
# What follows it is the same for every error while CUDA graphs are captured, whatever the cause.
STOCK_ADVICE = "Possible solutions:"
# Among the choices that a message lists, those for hardware that is not NVIDIA's.
OTHER_MAKERS = re.compile(r"(?i)(?:^|_)(?:rocm|aiter|xpu|tpu|hpu|npu|amx|ascend|intel)(?:_|$)")
# An engine's word for a feature, and the setting that controls it.
FEATURES = {
    r"(?:radix|prefix)[ _-]cach": "prefix_caching",
    r"speculative decod|spec(?:ulative)? decode|\bMTP\b|\bEAGLE": "speculation",
    r"hybrid kv cache manager": "window_cache",
    r"cuda ?graph": "eager",
    r"pipeline[ _-]parallel": "pipeline_parallel",
    r"tensor[ _-]parallel|\btp[ _]size": "tensor_parallel",
    r"cache[ _-]dtype|kv[ _-]cache[ _-]quant|\bfp[48]\w* kv": "kv_cache_dtype",
    r"attention[ _]backend": "attention_backend",
    r"moe[ _](?:runner[ _])?backend": "moe_backend",
    r"\breasoning\b|think_end": "reasoning_parser",
    r"tool[ _-](?:call|parser|choice)": "tool_parser",
    r"\blora\b": "lora",
    r"load[ _]format": "load_format",
    r"(?:block|page)[ _]size": "block_size",
    r"chat[ _]template": "chat_template",
}
