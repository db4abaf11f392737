"""What SGLang's log says about a start."""

from sparkserve.core.traits import LogMarks

MARKS = LogMarks(
    starting=("server_args=",),
    ready=("Application startup complete", "fired up and ready to roll"),
    stopping=("SIGTERM received. ",),
    # Its fraction is of the memory that was free when the plan was made, so nothing may change from the beginning.
    profiling_phases=("starting Python", "starting the engine", "loading weights", "allocating the KV cache"),
)
PHASES = (
    (r"server_args=", "starting the engine"),
    (r"Load weight begin", "loading weights"),
    (r"Load weight end", "allocating the KV cache"),
    (r"Capture .*graph begin|Capturing batches", "capturing CUDA graphs"),
    (r"max_total_num_tokens=", "warming up"),
)


def _match_setting(name: str) -> str:
    """Return a pattern that captures a setting's value in the log: `name='x'` in older releases, a dict in newer."""
    return rf"\b{name}(?:=|': )'(?!auto')(\w+)'"


FIGURES = {
    "weights_gib": r"Load weight end.*mem usage=([\d.]+) GB",
    "kv_tokens": r"max_total_num_tokens=(\d+)",
    "cached_tokens": r"#cached-token: (\d+)",
    "draft_acceptance": r"accept len: ([\d.]+)",
    "attention_backend": r"Use (\w+) backend by default|" + _match_setting("attention_backend"),
    "gemm_backend": _match_setting("fp4_gemm_runner_backend"),
    "moe_backend": _match_setting("moe_runner_backend"),
}
