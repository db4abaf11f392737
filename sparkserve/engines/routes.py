"""The engines' HTTP routes, those of them that the gateway forwards, and what their answers show."""

import re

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


ANTHROPIC = frozenset({"/v1/messages", "/v1/messages/count_tokens"})
MULTIPART = frozenset({TRANSCRIPTIONS, "/v1/audio/translations"})
# What clients may ask through the gateway. Every other route stays private.
FORWARDED = frozenset(
    {
        *ANTHROPIC,
        *MULTIPART,
        CHAT,
        COMPLETIONS,
        EMBEDDINGS,
        TOKENIZE,
        "/v1/responses",
        RERANK,
        "/v2/rerank",
        "/rerank",
        "/v1/score",
        "/v1/classify",
        CLASSIFY,
        "/detokenize",
    }
)

_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d{1,9})')
# The cache's gauge moves during a long prefill, before any token is counted.
_WORK_METRICS = re.compile(r"^\w+:(?:(?:generation|prompt)_tokens_total|kv_cache_usage_perc|token_usage)\b.*", re.M)
_TOO_LONG = re.compile(r"maximum (?:context|model|allowed) length|model's context length")
# vLLM's, SGLang's and the gateway's. SGLang repeats its totals by priority.
_LOAD_METRICS = [
    re.compile(rf'^(?:{names})(?!.*priority="[^"])(?:\{{.*\}})? (\d{{1,9}})(?:\.0)?$', re.M)
    for names in (
        "vllm:num_requests_running|sglang:num_running_reqs|sparkserve_model_in_flight",
        "vllm:num_requests_waiting|sglang:num_queue_reqs|sparkserve_model_queued",
    )
]


def read_output_tokens(tail: bytes) -> int | None:
    """Return the count of output tokens in the usage at the end of an answer, OpenAI's or Anthropic's."""
    found = _OUTPUT_TOKENS.findall(tail)
    return int(found[-1]) if found else None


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
