"""What vLLM's log says about a start."""

from sparkserve.core.traits import LogMarks

MARKS = LogMarks(
    starting=("non-default args",),
    ready=("Application startup complete",),
    stopping=("API server: shutdown triggered",),
    profiling_phases=("starting the engine", "loading weights", "compiling and measuring memory"),
)
PHASES = (
    (r"non-default args|Resolved architecture", "reading the config"),
    (r"Initializing a V1 LLM engine", "starting the engine"),
    (r"Starting to load model|Loading model from scratch|Loading safetensors", "loading weights"),
    (r"Model loading took|Loading weights took", "compiling and measuring memory"),
    (r"KV cache size|Available KV cache memory", "allocating the KV cache"),
    (r"Capturing CUDA graphs", "capturing CUDA graphs"),
    (r"Graph capturing finished", "warming up"),
    (r"init engine .* took", "starting the API server"),
)


def _match_row(kind: str) -> str:
    """Return a pattern that captures the backend in a row of the log's table of backends, from 0.35 on.

    Rows of media encoders and plain matrices are left out.
    """
    return rf" {kind} +\| +\d+ \| (?!unquantized)(\w+)[^|]*\| (?!\S*(?:visual|vision|audio))"


FIGURES = {
    "weights_gib": r"Model loading took ([\d.]+) GiB",
    "kv_gib": r"Available KV cache memory: (-?[\d.]+) GiB|\d KV cache blocks \(([\d.]+) GiB\) fit within",
    "kv_tokens": r"KV cache size: ([\d,]+) tokens",
    "draft_acceptance": r"Mean acceptance length: ([\d.]+)",
    "attention_backend": r"Using (\w+) attention backend|Enum\.(\w+) backend\.|" + _match_row("attention"),
    "gemm_backend": r"Using (\w+) for NVFP4 GEMM|Selected (\w+) for \w*Linear|" + _match_row("linear"),
    "moe_backend": r"Using '?([\w ]+?)'? \w+ MoE backend|" + _match_row("moe"),
}
