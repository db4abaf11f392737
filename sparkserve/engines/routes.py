"""The engines' HTTP routes, those of them that the gateway forwards, and what their answers show."""

import re
from collections.abc import Mapping

from sparkserve.core.checkpoint import Checkpoint, Task

HEALTH = "/health"
METRICS = "/metrics"
TOKENIZE = "/tokenize"
CLASSIFY = "/classify"
MODELS = "/v1/models"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
RESPONSES = "/v1/responses"

ANTHROPIC = ("/v1/messages", "/v1/messages/count_tokens")
WRITING = (CHAT, COMPLETIONS, RESPONSES, *ANTHROPIC)
_AUDIO = (TRANSCRIPTIONS, "/v1/audio/translations")
_RANKING = (RERANK, "/v2/rerank", "/rerank", "/v1/score")
_CLASSIFYING = (CLASSIFY, "/v1/classify")
_TOKENS = (TOKENIZE, "/detokenize")
_MEDIA = ("/v1/images/generations", "/v1/images/edits", "/v1/images/variations", "/v1/audio/speech")  # of no engine
# What clients may ask through the gateway. Every other route stays private.
FORWARDED = (*WRITING, *_AUDIO, EMBEDDINGS, *_RANKING, *_CLASSIFYING, *_TOKENS, *_MEDIA)
# Those that an engine may answer for a task.
_BY_TASK: dict[Task, tuple[str, ...]] = {
    "generate": (*WRITING, "/v1/score"),
    "embed": (EMBEDDINGS, *_RANKING),
    "rerank": (*_RANKING, *_CLASSIFYING),
    "classify": (*_CLASSIFYING, *_RANKING),
    "transcribe": _AUDIO,
}

# The cache's gauge moves during a long prefill, before any token is counted.
_WORK_METRICS = re.compile(
    r"^\w+:(?:(?:generation|prompt)_tokens_total|kv_cache_usage_perc|token_usage|n_decode_total)\b.*", re.M
)
_TOO_LONG = re.compile(r"maximum (?:context|model|allowed) length|model's context length|exceeds the available context")
# The engines' and the gateway's. SGLang repeats its totals by priority.
_LOAD_METRICS = [
    re.compile(rf'^(?:{names})(?!.*priority="[^"])(?:\{{.*\}})? (\d{{1,9}})(?:\.0)?$', re.M)
    for names in (
        "vllm:num_requests_running|sglang:num_running_reqs|llamacpp:requests_processing|sparkserve_model_in_flight",
        "vllm:num_requests_waiting|sglang:num_queue_reqs|llamacpp:requests_deferred|sparkserve_model_queued",
    )
]


def list_served(checkpoint: Checkpoint, own: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """List the forwarded routes that a model has. A chat model that takes audio both writes and transcribes.

    `own` has the engine's routes by task, where they are not the usual ones.
    """
    does_both = checkpoint.task in ("generate", "transcribe") and any("audio" in key for key in checkpoint.config)
    usual = own.get(checkpoint.task) or _BY_TASK[checkpoint.task]
    return *((*WRITING, *_AUDIO) if does_both else usual), *_TOKENS


def ends_stream(lines: bytes) -> bool:
    """Return True if these lines hold the last event of a stream, OpenAI's or Anthropic's."""
    return b"data: [DONE]\n" in lines or b'"message_stop"' in lines or b'"response.completed"' in lines


def is_too_long(refusal: str) -> bool:
    """Return True if an engine's error says that a request does not fit the context."""
    return bool(_TOO_LONG.search(refusal))


def read_load(page: str) -> tuple[int, int] | None:
    """Return the counts of running and of queued requests on a page of metrics, or None if it has none."""
    active, queued = (pattern.findall(page) for pattern in _LOAD_METRICS)
    return (sum(map(int, active)), sum(map(int, queued))) if active else None


def list_work_metrics(page: str) -> list[str]:
    """List the lines of a page of metrics that change while the engine gets work done."""
    return _WORK_METRICS.findall(page)
