"""The output check: asks a server a few easy things, alone and then together, and judges what it decodes."""

import time
from collections import Counter
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Literal

import httpx

from sparkserve.core.background import start_call
from sparkserve.core.finding import Finding
from sparkserve.engines import registry, routes
from sparkserve.runtime.probe import gibberish
from sparkserve.runtime.probe.client import Client, split_choice
from sparkserve.runtime.probe.gibberish import Probe

SECONDS = 19.0
_TOKENS = 24  # at 3 tok/s, each of the two rounds takes 8 s

OutputVerdict = Literal["passed", "doubtful", "gibberish", "skipped"]


@dataclass
class Sample:
    """A server's answer to one probe."""

    probe: Probe
    batched: bool
    text: str = ""
    ran_out: bool = False
    error: str = ""
    status: int | None = None  # of a refusal
    is_chat: bool = True
    rate: float = 0  # pieces of text a second; a piece holds at least one token

    @property
    def quality(self) -> gibberish.Quality:
        return gibberish.judge_text(self.text, self.probe, ran_out=self.ran_out)


@dataclass(frozen=True)
class OutputCheck:
    verdict: OutputVerdict
    samples: tuple[Sample, ...] = ()
    findings: tuple[Finding, ...] = ()

    @property
    def rate(self) -> float:
        """Return the pieces a second of the slowest answer, or 0 if no text arrived."""
        return min((sample.rate for sample in self.samples if sample.rate), default=0)

    def as_json(self) -> dict[str, Any]:
        samples = [{"text": each.text, "batched": each.batched, "quality": each.quality} for each in self.samples]
        return {"verdict": self.verdict, "samples": samples}


def check_output(
    client: Client, model: str, chat: bool | None, seconds: float = SECONDS, eager: str = ""
) -> OutputCheck:
    """Ask the probes, one alone and then the rest together, and judge the answers.

    With `chat` unknown, a server that refuses a chat is asked for a plain completion. `eager` has the flags that turn
    CUDA graphs off, where the release is known.
    """
    started = time.monotonic()
    first, *rest = gibberish.PROBES
    for chats in (True, False) if chat is None else (chat,):
        (alone,) = _ask_round(client, model, chats, [first], started + seconds / 2)
        if not alone.status:
            break
    batch = [] if alone.status else _ask_round(client, model, chats, rest, started + seconds)
    return judge_samples([alone, *batch], eager)


def judge_samples(samples: list[Sample], eager: str = "") -> OutputCheck:
    counts = Counter(sample.quality for sample in samples)
    answered = [sample for sample in samples if sample.text or sample.ran_out]

    def result(verdict: OutputVerdict, code: str, message: str, fix: str) -> OutputCheck:
        finding = Finding("error" if verdict == "gibberish" else "warning", code, message, fix)
        return OutputCheck(verdict, tuple(samples), (finding,))

    def quote(quality: gibberish.Quality) -> str:
        sample = next(each for each in answered if each.quality == quality)
        return repr(sample.text[:160]) if sample.text.strip() else "tokens that print nothing"

    if counts["gibberish"] >= 2 or counts["gibberish"] == len(answered) == 1:
        message = f"The model answers with gibberish: {quote('gibberish')}"
        return result("gibberish", "gibberish", message, _suggest_fix(samples, eager))
    again = "Try it with a prompt of your own before you rely on it."
    if failed := next((sample for sample in samples if sample.error), None):
        return result("doubtful", "doubtful-output", f"A request of the output check failed: {failed.error}", again)
    if counts["gibberish"]:
        return result("doubtful", "doubtful-output", f"One answer looks like gibberish: {quote('gibberish')}", again)
    if counts["loop"]:
        fix = "Small and base models do so at temperature 0. In a large one, suspect FP8 KV or the chat template."
        return result("doubtful", "output-loops", f"An answer repeats itself: {quote('loop')}", fix)
    if not answered:
        return result("doubtful", "doubtful-output", "No token arrived in time, so the output was not judged.", again)
    if not counts["apt"]:
        message = f"No answer is to the point: {quote(answered[0].quality)}"
        return result("doubtful", "doubtful-output", message, again)
    return OutputCheck("passed", tuple(samples))


def _suggest_fix(samples: list[Sample], eager: str) -> str:
    """Return the likely cause of gibberish and its fix, by where the answers go wrong."""
    graphs = f"Turn off any draft, and CUDA graphs with {eager or registry.name_flag('eager')}"
    if samples[0].quality in ("apt", "fluent"):
        return f"One request alone is answered well, so a batched kernel or a CUDA graph is at fault. {graphs}."
    if sum(gibberish.begins_well(sample.text, sample.probe) for sample in samples) >= 2:
        return f"The first token is sound and the rest are not, which points to CUDA graphs or the KV cache. {graphs}."
    return (
        "It is wrong from the first token, which points to damaged weights or a kernel that does not suit this GPU. "
        "Check the files with: sparkserve verify MODEL. For FP4 weights, try the marlin backends."
    )


def _ask_round(client: Client, model: str, chat: bool, probes: list[Probe], deadline: float) -> list[Sample]:
    """Ask the probes at once, and return a sample for each.

    Answers are streamed, so that what a slow server has said by the deadline can still be judged.
    """
    samples = [Sample(probe, batched=len(probes) > 1, is_chat=chat) for probe in probes]
    calls = [start_call(_ask_probe, client, model, sample, deadline) for sample in samples]
    futures.wait(calls, max(deadline - time.monotonic(), 0))
    return samples


def _ask_probe(client: Client, model: str, sample: Sample, deadline: float) -> None:
    probe, chat = sample.probe, sample.is_chat
    prompt = {"messages": [{"role": "user", "content": probe.question}]} if chat else {"prompt": probe.opening}
    route = routes.CHAT if chat else routes.COMPLETIONS
    body = {"model": model, "max_tokens": _TOKENS, "temperature": 0, **prompt}
    started, pieces = time.monotonic(), 0
    try:
        for piece in client.stream(route, body, max(deadline - time.monotonic(), 0.01)):
            if time.monotonic() > deadline:
                return
            if "choices" not in piece:
                raise ValueError(str(piece)[:200])
            for choice in piece["choices"][:1]:
                said = split_choice(choice)
                sample.text += said.thinking + said.text
                if said.thinking or said.text:
                    pieces += 1
                    sample.rate = pieces / (time.monotonic() - started)
                sample.ran_out |= choice.get("finish_reason") == "length"
    except httpx.HTTPStatusError as error:
        sample.status = error.response.status_code
        sample.error = f"{sample.status} {error.response.text[:200]}"
    except httpx.TimeoutException:
        pass
    except (httpx.HTTPError, ValueError, TypeError, AttributeError, KeyError, RuntimeError) as error:
        sample.error = repr(error)
