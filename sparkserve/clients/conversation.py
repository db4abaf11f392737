"""A chat's history, and each answer as it streams in."""

import contextlib
import json
import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import httpx

from sparkserve.clients.connection import Connection
from sparkserve.core.errors import SparkserveError
from sparkserve.engines import routes
from sparkserve.runtime.probe.client import Client, split_choice

_SILENT_SECONDS = 3600  # behind a gateway, a request may wait for its model to start again

Part = Literal["thinking", "text"]


@dataclass
class Answer:
    text: str = ""
    thinking: str = ""
    tokens: int = 0
    prompt_tokens: int | None = None
    first_token_seconds: float | None = None
    seconds: float = 0  # until the last token
    finish_reason: str | None = None  # the server's, or "interrupted"
    forgotten: int = 0  # the oldest exchanges that were dropped to make room

    @property
    def tokens_per_second(self) -> float | None:
        """Return the rate from the first token on, so that reading the prompt does not count."""
        span = self.seconds - (self.first_token_seconds or 0)
        return (self.tokens - 1) / span if self.tokens > 1 and span > 0 else None


class Conversation:
    def __init__(self, connection: Connection, system: str | None, max_tokens: int | None) -> None:
        self.connection = connection
        self.system = system
        self.exchanges: list[tuple[str, str]] = []  # each question with its answer, less the thinking
        self._max_tokens = max_tokens

    def ask(self, question: str, on_piece: Callable[[Part, str], None]) -> Answer:
        """Ask a question, pass each piece of the answer to `on_piece`, and return the answer.

        Ctrl-C ends the answer, and what came of it is kept. A question that fails leaves the history as it was.
        """
        answer = Answer()
        while True:
            try:
                self._stream(self._build_request(question, answer.forgotten), answer, on_piece)
            except KeyboardInterrupt:
                answer.finish_reason = "interrupted"
            except SparkserveError as error:
                if error.code != "too-long" or answer.forgotten == len(self.exchanges):
                    raise
                answer.forgotten += max((len(self.exchanges) - answer.forgotten) // 4, 1)
                continue
            if answer.text:
                self.exchanges = [*self.exchanges[answer.forgotten :], (question, answer.text)]
            return answer

    def _build_request(self, question: str, forgotten: int) -> dict[str, Any]:
        turns = [("system", self.system)] if self.system else []
        turns += [turn for said in self.exchanges[forgotten:] for turn in zip(("user", "assistant"), said, strict=True)]
        messages = [{"role": role, "content": text} for role, text in [*turns, ("user", question)]]
        request = {"model": self.connection.model, "messages": messages, "stream_options": {"include_usage": True}}
        return request | ({"max_tokens": self._max_tokens} if self._max_tokens else {})

    def _stream(self, request: dict[str, Any], answer: Answer, on_piece: Callable[[Part, str], None]) -> None:
        """Stream a request's reply into `answer`.

        The connection is closed after it, which makes the server stop writing.
        """
        began, connection = time.monotonic(), self.connection
        with contextlib.closing(Client(connection.url, connection.key, ours=not connection.is_remote)) as client:
            try:
                for event in client.stream(routes.CHAT, request, _SILENT_SECONDS):
                    if fault := event.get("error"):
                        raise self._explain_refusal(fault)
                    _take_event(event, answer, time.monotonic() - began, on_piece)
            except httpx.HTTPStatusError as error:
                raise self._explain_refusal(_read_fault(error.response)) from None
            except (httpx.HTTPError, json.JSONDecodeError) as error:
                message = f"{self.connection.name} broke off: {error!r}."
                raise SparkserveError(message, self._advise("See: sparkserve ps"), code="no-answer") from None

    def _advise(self, at_home: str) -> str:
        return "Try again, or ask the server's owner." if self.connection.is_remote else at_home

    def _explain_refusal(self, fault: object) -> SparkserveError:
        text, name = str(fault.get("message", fault) if isinstance(fault, dict) else fault)[:500], self.connection.name
        if routes.is_too_long(text):
            fix = "Send less, or serve it with a longer --context."
            return SparkserveError(f"That is too long for {name}: {text}", fix, code="too-long")
        fix = self._advise(f"See: sparkserve logs {shlex.quote(name)}")
        return SparkserveError(f"{name} refused the request: {text}", fix, code="refused")


def _take_event(
    event: Mapping[str, Any], answer: Answer, seconds: float, on_piece: Callable[[Part, str], None]
) -> None:
    """Add one streamed event to the answer."""
    for choice in event.get("choices") or ():
        thinking, text, _ = split_choice(choice)
        answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
        if thinking or text:
            answer.first_token_seconds = answer.first_token_seconds or seconds
            # A piece counts as one token until the server gives the true figure, which an interrupted answer lacks.
            answer.seconds, answer.tokens = seconds, answer.tokens + 1
            answer.thinking, answer.text = answer.thinking + thinking, answer.text + text
        if thinking:
            on_piece("thinking", thinking)
        if text:
            on_piece("text", text)
    usage = event.get("usage") or {}
    answer.tokens = usage.get("completion_tokens") or answer.tokens
    answer.prompt_tokens = usage.get("prompt_tokens") or answer.prompt_tokens


def _read_fault(reply: httpx.Response) -> object:
    with contextlib.suppress(ValueError, AttributeError):
        return reply.json().get("error") or reply.json()
    return f"{reply.status_code} {reply.text}"
