"""Shows that the prefix cache and a look-up draft really work. Either can fail with no error and right answers."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import httpx

from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.units import ceil_div, round_up
from sparkserve.engines import footprint, routes
from sparkserve.engines.examples import Example
from sparkserve.engines.metrics import Metrics
from sparkserve.runtime.log_reader import LogReader
from sparkserve.runtime.probe.client import Client

_SECONDS = 20.0  # for one request; a server that is slower is not judged
_SETTLING_SECONDS = 1.5  # an engine counts a request a moment after it has answered
_LEAST_BLOCK = 64
_STATE_STEP = 256  # SGLang saves a recurrent state only this often
_MOST_TOKENS_ON_CPU = 1024
_COPIED_TOKENS = 48
_LEAST_ACCEPTANCE = 1.5  # tokens a step; a look-up that works gets 4 or more on a copy
_PAGE = """def count_words(path):
    totals = {}
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            for word in line.lower().split():
                totals[word] = totals.get(word, 0) + 1
    return sorted(totals.items(), key=lambda pair: -pair[1])

"""
_OPENING = _PAGE[: _PAGE.index("\n    with")]


@dataclass(frozen=True)
class PrefixHit:
    """The result of the prefix cache's check."""

    sent_tokens: int
    cached_tokens: int  # of those, when they were sent again

    def list_findings(self) -> Iterator[Finding]:
        if not self.cached_tokens:
            message = (
                f"The prefix cache is not working: a prompt of {self.sent_tokens:,} tokens was read in full twice."
            )
            fix = "Each turn of a chat or an agent will be slow to begin. Try --draft off, or a newer release."
            yield Finding("warning", "no-prefix-hit", message, fix)


@dataclass(frozen=True)
class Lookup:
    """The result of the look-up draft's check."""

    acceptance: float  # tokens a step, while the model copied

    def list_findings(self) -> Iterator[Finding]:
        if self.acceptance < _LEAST_ACCEPTANCE:
            message = f"The look-up draft is dead: even on copied text a step yields {self.acceptance:.2f} tokens."
            yield Finding("warning", "dead-draft", message, "It only slows the model down. Use --draft off.")


def check_prefix_cache(client: Client, model: str, plan: Plan, log: LogReader) -> PrefixHit | None:
    """Send a prompt twice, and return how much of it hit the prefix cache.

    Return None where no hit is to be expected, or where the engine would not tell of one.
    """
    # Each data-parallel rank has a cache of its own, and the second request may go to another.
    if not plan.effective.prefix_caching or (plan.settings.data_parallel or 1) > 1:
        return None
    metrics = _fetch_metrics(client)
    # A draft makes the engine drop the last block that matches, and only whole blocks match.
    length = _estimate_block(plan, metrics) * (3 if plan.settings.speculation else 2) + 8
    is_too_slow = not plan.facts.machine.gpus and length > _MOST_TOKENS_ON_CPU
    is_too_long = length >= (plan.effective.context or 0)
    if is_too_slow or is_too_long or (metrics.prefix_hits is None and _read_logged_hit(log) is None):
        return None
    body = {"model": model, "prompt": _make_prompt(plan, length), "max_tokens": 1, "temperature": 0}
    try:
        for _ in range(2):
            client.ask(routes.COMPLETIONS, body, _SECONDS)
    except SparkserveError:
        return None
    if (before := metrics.prefix_hits) is None:
        cached = _wait_for_count(lambda: _read_logged_hit(log))
    else:
        cached = _wait_for_count(lambda: None if (now := _fetch_metrics(client).prefix_hits) is None else now - before)
    return None if cached is None else PrefixHit(length, min(int(cached), length))


def build_copying_example(model: str) -> Example:
    """Return a request whose answer a look-up draft can guess."""
    return Example("generate", routes.COMPLETIONS, {"model": model, "prompt": _PAGE * 3 + _OPENING})


def check_lookup(client: Client, model: str) -> Lookup | None:
    """Measure the look-up draft's acceptance while the model copies a page that it has seen three times.

    Return None if the model does not copy it, or no draft is counted.
    """
    before = _fetch_metrics(client)
    if not before.counts_drafts:
        return None
    body = build_copying_example(model).body | {"max_tokens": _COPIED_TOKENS, "temperature": 0}
    try:
        text = client.ask(routes.COMPLETIONS, body, _SECONDS)["choices"][0]["text"]
    except (SparkserveError, LookupError, TypeError):
        return None
    if len(text) < _COPIED_TOKENS or not (_PAGE * 2).startswith(_OPENING + text):
        return None

    def measure_acceptance() -> float | None:
        after = _fetch_metrics(client)
        return (after.measure_acceptance(before) or 0) if after.counts_drafts else None

    acceptance = _wait_for_count(measure_acceptance)
    return None if acceptance is None else Lookup(max(acceptance, 1))


def _estimate_block(plan: Plan, metrics: Metrics) -> int:
    """Estimate the tokens in a KV block.

    A hybrid's blocks grow until one is as large as a recurrent state, which may take thousands.
    """
    settings, shape = plan.effective, plan.facts.checkpoint.shape
    block = max(settings.block_size or 0, metrics.block_tokens or 0, _LEAST_BLOCK)
    if not shape.state:
        return block
    state = shape.state.slot_bytes(settings.state_dtype or "", settings.tp, settings.draft_tokens or 0)
    token = max(kind.token_bytes(footprint.measure_kv_element(settings), settings.tp) for kind in shape.attention)
    return max(block, round_up(ceil_div(state, max(token, 1)), _STATE_STEP))


def _make_prompt(plan: Plan, length: int) -> list[int]:
    """Return exactly `length` random token ids. They avoid both ends of the vocabulary, where the special ones are."""
    vocabulary = min(plan.facts.checkpoint.shape.vocabulary, 32000)
    return random.choices(range(vocabulary // 8, vocabulary // 2 + 1), k=length)


def _fetch_metrics(client: Client) -> Metrics:
    with contextlib.suppress(httpx.HTTPError):
        return Metrics(client.send(routes.METRICS, _SETTLING_SECONDS).text)
    return Metrics()


def _read_logged_hit(log: LogReader) -> float | None:
    """Return the last prompt's cached tokens from the log, since SGLang has no metrics unless asked."""
    log.catch_up()
    return log.number("cached_tokens")


def _wait_for_count(read: Callable[[], float | None]) -> float | None:
    """Poll `read` until it gives a count above zero or the time is up, and return its last value."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while not (count := read()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return count
