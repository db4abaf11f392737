"""Sends a server a request of its task, and judges vectors, scores and transcripts."""

import io
import math
import wave
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sparkserve.core.checkpoint import Task
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.engines import examples
from sparkserve.engines.examples import Example
from sparkserve.runtime.probe.client import Client, pick_result
from sparkserve.runtime.probe.output_check import OutputCheck

_FIRST_TOKENS = 8
_SAMPLE_RATE = 16000
_LONGEST_FOR_SILENCE = 100  # characters; Whisper hears a word or two in it


def ask_first(client: Client, plan: Plan, model: str, timeout: float) -> object:
    """Send one short request of the plan's task, and return its result.

    The result has no ids or times, so two can be compared.
    """
    example = examples.build_example(plan.facts, model)
    if example.task == "generate":
        example = replace(example, body=example.body | {"max_tokens": _FIRST_TOKENS, "temperature": 0})
    return pick_result(_send(client, example, timeout))


def check_task(client: Client, example: Example, timeout: float) -> OutputCheck:
    """Check the output of a model that does not write text. Raise if the server gives no answer of that kind."""
    if example.task == "embed":
        texts = [examples.QUESTION, examples.APT_TEXT, examples.STRAY_TEXT]
        example = replace(example, body=example.body | {"input": texts})
    answer = _send(client, example, timeout)
    try:
        finding = _JUDGES[example.task](answer)
    except (LookupError, TypeError, ValueError, AttributeError):
        message = f"The answer on {example.route} is not what a model that is to {example.task} gives: {answer!s:.200}"
        raise SparkserveError(
            message, "If the model has another task, name it with --task.", code="no-answer"
        ) from None
    if not finding:
        return OutputCheck("passed")
    return OutputCheck("gibberish" if finding.level == "error" else "doubtful", findings=(finding,))


def record_silence() -> bytes:
    """Return half a second of silence as a WAV file."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(2)
        sound.setframerate(_SAMPLE_RATE)
        sound.writeframes(bytes(_SAMPLE_RATE))
    return file.getvalue()


def _send(client: Client, example: Example, timeout: float) -> Any:
    return client.ask(example.route, example.body, timeout, record_silence() if example.uploads_audio else None)


def _judge_vectors(answer: Any) -> Finding | None:
    question, apt, stray = (entry["embedding"] for entry in answer["data"])
    if len(question) < 2:
        raise ValueError("a score, not a vector")
    if not _are_finite([question, apt, stray]) or not all(map(any, (question, apt, stray))) or apt == stray:
        return _report_nonsense("Its vectors are not numbers, are all zero, or are the same for every text.")
    if _measure_cosine(question, apt) <= _measure_cosine(question, stray):
        return _report_doubt("A question's vector is no nearer to its answer's than to an unrelated text's.")
    return None


def _judge_ranking(answer: Any) -> Finding | None:
    results = answer["results"] if isinstance(answer, dict) else answer  # SGLang gives the bare list
    scores = {entry["index"]: entry.get("relevance_score", entry.get("score")) for entry in results}
    stray, apt = scores[0], scores[1]
    if not _are_finite([stray, apt]):
        return _report_nonsense("Its scores are not numbers.")
    if apt <= stray:
        return _report_doubt(f"A question's answer scores {apt:.3g}, and an unrelated text {stray:.3g}.")
    return None


def _judge_labels(answer: Any) -> Finding | None:
    (entry,) = answer["data"]
    return None if _are_finite(entry.get("probs") or entry["data"]) else _report_nonsense("Its scores are not numbers.")


def _judge_transcript(answer: Any) -> Finding | None:
    if len(text := answer["text"].strip()) > _LONGEST_FOR_SILENCE:
        return _report_doubt(f"In half a second of silence it hears: {text[:160]!r}")
    return None


_JUDGES: dict[Task, Callable[[Any], Finding | None]] = {
    "embed": _judge_vectors,
    "rerank": _judge_ranking,
    "classify": _judge_labels,
    "transcribe": _judge_transcript,
}


def _are_finite(values: object) -> bool:
    """Return True if every nested value is a finite number. JSON has no NaN, so servers write null for it."""
    return all(isinstance(number, int | float) and math.isfinite(number) for number in _flatten(values))


def _flatten(values: object) -> Iterator[object]:
    if isinstance(values, list):
        for each in values:
            yield from _flatten(each)
    else:
        yield values


def _measure_cosine(one: list[float], other: list[float]) -> float:
    return sum(a * b for a, b in zip(one, other, strict=True)) / math.hypot(*one) / math.hypot(*other)


def _report_nonsense(fault: str) -> Finding:
    fix = (
        "Check the files with: sparkserve verify MODEL. If they are intact, try 32-bit weights, which cannot overflow."
    )
    return Finding("error", "gibberish", f"The model answers with nonsense. {fault}", fix)


def _report_doubt(fault: str) -> Finding:
    fix = "Try it with an input of your own. If the model has another task, name it with --task."
    return Finding("warning", "doubtful-output", fault, fix)
