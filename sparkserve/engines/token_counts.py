"""Reads an engine's own counts of tokens: from an answer of OpenAI's API or Anthropic's, and from its metrics."""

import json
import re
from collections.abc import Mapping
from typing import Any

from sparkserve.engines import routes

USAGE_BYTES = 4096  # no `usage` is longer
COUNTED_ON_REQUEST = (routes.CHAT, routes.COMPLETIONS)  # their streams have a `usage` only if it is asked for
# A quote inside a string is escaped, so no model's text can match these.
_USAGE = re.compile(rb'"usage": ?(?=\{)')
_USAGE_EVENT = re.compile(rb'^data:(?=.*"choices": ?\[\]).*"usage": ?\{.*\n(?:\r?\n)?', re.M)
_DECODER = json.JSONDecoder()
# SGLang's own `generation_tokens_total` moves only when a request ends.
_GENERATED = re.compile(
    r'^(?:vllm:generation_tokens_total\b|sglang:realtime_tokens_total(?=.*mode="decode")).* ([\d.]+(?:e\+\d+)?)$', re.M
)


def list_usages(data: bytes) -> list[dict[str, Any]]:
    """List the whole `usage` objects in a part of an answer."""
    return [usage for found in _USAGE.finditer(data) if (usage := _parse_object(data, found.end()))]


def read_counts(usage: Mapping[str, Any]) -> tuple[int | None, int | None, int | None]:
    """Return the tokens in, those of them that were cached, and the tokens out."""
    output = _pick(usage, "completion_tokens", "output_tokens")
    given = _pick(usage, "prompt_tokens", "input_tokens")
    if given is None:  # a reranker may give only its total
        return (_pick(usage, "total_tokens") if output is None else None), None, output
    if details := usage.get("prompt_tokens_details") or usage.get("input_tokens_details"):
        return given, _pick(details, "cached_tokens") if isinstance(details, dict) else None, output
    # Anthropic's `input_tokens` leaves out those that were read from the cache or written to it.
    cached = _pick(usage, "cache_read_input_tokens")
    return given + (cached or 0) + (_pick(usage, "cache_creation_input_tokens") or 0), cached, output


def drop_usage_event(lines: bytes) -> bytes:
    """Return the lines of a stream without the event that `include_usage` adds."""
    return _USAGE_EVENT.sub(b"", lines)


def has_token(lines: bytes, route: str) -> bool:
    """Return True if these lines of a stream carry output, and not only the events that open it."""
    return (b'"text"' if route == routes.COMPLETIONS else b'"delta"') in lines


def read_generated(page: str) -> float | None:
    """Return the count of tokens that an engine has written so far, or None if its metrics do not tell."""
    return sum(map(float, found)) if (found := _GENERATED.findall(page)) else None


def _parse_object(data: bytes, start: int) -> Any:
    try:
        return _DECODER.raw_decode(data[start : start + USAGE_BYTES].decode(errors="replace"))[0]
    except (ValueError, RecursionError):
        return None


def _pick(fields: Mapping[str, Any], *names: str) -> int | None:
    for name in names:
        if type(count := fields.get(name)) is int and 0 <= count < 2**40:
            return count
    return None
