"""Measures how far a variant's predictions lie from its baseline's, on fixed text.

Both read the same tokens, so one difference does not lead to the next, as it would in a free answer.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from sparkserve.bench.endpoint import Endpoint, Refused
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.fidelity import Fidelity, PassageScores
from sparkserve.core.plan import Plan

# Reading a prompt may pass by the KV cache and the kernels for one token, so each passage is also continued.
_WRITTEN_TOKENS = 16
_LOSSY_SETTINGS = ("quantize", "quantization", "quantization_options", "kv_cache_dtype", "state_dtype", "dtype")


def list_lossy(changes: Mapping[str, Any]) -> list[str]:
    """List the changed settings that round the model's numbers differently on purpose."""
    return [name for name, value in changes.items() if name in _LOSSY_SETTINGS and value != "auto"]


def require_scores(name: str, plan: Plan) -> None:
    """Raise if the plan's engine cannot give what a reading needs."""
    if not plan.facts.engine.traits.abilities.scores_prompts:
        message = f"{name} runs on {plan.facts.engine.title}, which gives no log-probabilities of a prompt."
        fix = "Leave out --fidelity. To compare its answers with another build's, use --eval."
        raise InputError(message, fix, code="no-logprobs")


def list_passages() -> list[str]:
    return resources.files(__package__).joinpath("fidelity.txt").read_text("utf-8").strip().split("\n=====\n")


def read_passages(endpoint: Endpoint) -> tuple[PassageScores, ...]:
    """Return the server's log-probabilities for each fixed passage.

    They are sent one at a time, since the rounding in a batch depends on what else is in it.
    """
    try:
        return tuple(parse_reading(endpoint.echo(passage, _WRITTEN_TOKENS)) for passage in list_passages())
    except Refused as error:
        cause = error.message
    except (LookupError, TypeError, ValueError):
        cause = "Its answer has none for the prompt, or they are not numbers."
    message = f"The server gave no log-probabilities, so its fidelity is unknown. {cause}"
    raise SparkserveError(message, "Use vLLM or SGLang, and try without a draft.", code="no-logprobs")


def parse_reading(answer: Any) -> PassageScores:
    found, written = answer["choices"][0]["logprobs"], answer["usage"]["completion_tokens"]
    tokens, logprobs, tops = (found[name][1:] for name in ("tokens", "token_logprobs", "top_logprobs"))
    if not len(tokens) == len(logprobs) == len(tops) > written or not all(map(math.isfinite, logprobs)):
        raise ValueError("no log-probabilities of the prompt")
    # In 16 bits two tokens often tie, and servers list them in any order.
    return PassageScores(tuple(tokens), tuple(logprobs), tuple(max(sorted(top), key=top.get) for top in tops), written)


def compare_readings(variant: Sequence[PassageScores], baseline: Sequence[PassageScores]) -> Fidelity | None:
    """Return how far a variant's predictions lie from the baseline's, or None if they tokenize differently."""
    read: list[float] = []
    written: list[float] = []
    agreed = 0
    for ours, theirs in zip(variant, baseline, strict=True):
        fixed = len(theirs.tokens) - theirs.written
        if ours.tokens[: len(ours.tokens) - ours.written] != theirs.tokens[:fixed]:
            return None
        shared = len(list(itertools.takewhile(bool, map(str.__eq__, ours.tokens, theirs.tokens))))
        changes = [theirs.logprobs[place] - ours.logprobs[place] for place in range(shared)]
        read += changes[:fixed]
        written += changes[fixed + 1 :]  # the first new token still comes from reading the prompt
        agreed += sum(ours.top_tokens[place] == theirs.top_tokens[place] for place in range(fixed))
    return Fidelity(
        tokens=len(read),
        top_agreement=round(agreed / len(read), 4),
        logprob_change=round(statistics.fmean(map(abs, read)), 5),
        perplexity_change=round(math.expm1(min(statistics.fmean(read), 100)), 5),
        decode_logprob_change=round(statistics.fmean(map(abs, written)), 5) if written else None,
    )
