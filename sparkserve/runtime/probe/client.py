"""Talks to a server's OpenAI-compatible API."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import httpx

from sparkserve.core.command import split_socket_url
from sparkserve.core.errors import SparkserveError
from sparkserve.engines import routes
from sparkserve.runtime.api_key import build_headers


class ChoiceParts(NamedTuple):
    thinking: str
    text: str
    calls: list[Any]


class Client:
    def __init__(self, url: str, key: str | None = None, *, ours: bool = True) -> None:
        # A proxy must not come between, and our own engine's certificate is for another name.
        url, socket = split_socket_url(url)
        no_reuse = httpx.Limits(max_keepalive_connections=0)  # llama-server hangs up after a stream, unannounced
        transport = httpx.HTTPTransport(uds=socket, trust_env=not ours, verify=not ours, limits=no_reuse)
        self._http = httpx.Client(base_url=url, headers=build_headers(key), trust_env=False, transport=transport)

    def is_healthy(self, timeout: float) -> bool:
        try:
            return self.send(routes.HEALTH, timeout).status_code == 200
        except httpx.HTTPError:
            return False

    def ask(self, route: str, body: dict[str, Any], timeout: float, audio: bytes | None = None) -> Any:
        """Post a request and return its JSON answer, or raise if it has no result.

        With `audio`, a WAV file, the request is a form.
        """
        fix = "See the log with: sparkserve logs"
        try:
            if audio:
                files = {"file": ("audio.wav", audio, "audio/wav")}
                reply = self._http.post(route, data=body, files=files, timeout=timeout)
            else:
                reply = self._http.post(route, json=body, timeout=timeout)
            answer = reply.json() if reply.is_success else None
        except (httpx.HTTPError, ValueError) as error:
            raise SparkserveError(
                f"The server gave no answer to a request: {error!r}.", fix, code="no-answer"
            ) from None
        if pick_result(answer) is None:
            message = f"The server failed a request ({reply.status_code}): {reply.text[:300]}"
            raise SparkserveError(message, fix, code="no-answer")
        return answer

    def send(self, route: str, timeout: float | None, body: dict[str, Any] | None = None) -> httpx.Response:
        """POST a body, or GET where there is none, and return the reply as it is. Raises httpx's errors."""
        return self._http.request("POST" if body else "GET", route, json=body, timeout=timeout)

    def open_reply(self, route: str, body: dict[str, Any]) -> AbstractContextManager[httpx.Response]:
        """POST a body, and give the reply once it begins. Its connection stays open for the block."""
        return self._http.stream("POST", route, json=body, timeout=None)

    def stream(
        self, route: str, body: dict[str, Any], timeout: float, *, in_pieces: bool = True
    ) -> Iterator[dict[str, Any]]:
        """Yield the pieces of a completion, or one piece if the server does not stream. Raises httpx's errors."""
        with self._http.stream("POST", route, json=body | {"stream": in_pieces}, timeout=timeout) as reply:
            if not reply.is_success or "event-stream" not in reply.headers.get("content-type", ""):
                reply.read()
                yield reply.raise_for_status().json()
                return
            for line in reply.iter_lines():
                if line.startswith("data:") and line[5:].strip() != "[DONE]":
                    yield json.loads(line[5:])

    def close(self) -> None:
        self._http.close()


def split_choice(choice: dict[str, Any]) -> ChoiceParts:
    """Return the thinking, text and tool calls of a choice: chat or plain completion, streamed or not."""
    said = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
    thinking = said.get("reasoning") or said.get("reasoning_content")
    return ChoiceParts(thinking or "", said.get("content") or "", said.get("tool_calls") or [])


def pick_result(answer: object) -> object:
    """Return the model's output from an answer, under whichever key its task uses. A transcript may be empty."""
    if not isinstance(answer, dict):
        return answer if isinstance(answer, list) and answer else None  # SGLang reranks with a bare list
    return answer.get("choices") or answer.get("data") or answer.get("results") or answer.get("text")
