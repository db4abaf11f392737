"""A server to measure: what it says about itself, and one timed completion."""

import contextlib
import http.client
import json
import socket
import ssl
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import msgspec

from sparkserve.core.checkpoint import Task
from sparkserve.core.command import HIDDEN, split_socket_url
from sparkserve.core.errors import SparkserveError
from sparkserve.engines import examples, routes
from sparkserve.engines.metrics import Metrics
from sparkserve.runtime.api_key import KEY_VARIABLE, build_headers

_SILENCE_SECONDS = 1800  # a long prompt may wait behind many others
_UNTIMED_SECONDS = 30
_FAULTS = (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError)
_FIXES = {
    **dict.fromkeys((401, 403), f"Put its API key in {KEY_VARIABLE}."),
    404: "Check the address and the model's name. Only a model that writes text can be measured.",
}


class Refused(SparkserveError):
    """The server is there, and would not take a request."""


@dataclass(frozen=True)
class Timing:
    """The times of one request, on one clock, and the server's own counts of its tokens."""

    sent: float
    first: float
    last: float
    prompt_tokens: int
    output_tokens: int
    first_tokens: int = 1  # those that came in the first chunk
    cached_tokens: int | None = None
    answer: str = ""  # its reasoning included
    history_tokens: int | None = None  # of the earlier turns, if this is a later one


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    key: str | None = field(default=None, repr=False)
    ours: bool = True  # if so, its certificate is for another name
    route: str = routes.CHAT
    extended: bool = True  # it takes the request fields that vLLM and SGLang add to OpenAI's

    def complete(self, said: Sequence[str], tokens: int, temperature: float = 0) -> Timing:
        """Stream one completion and return its timing. `said` is what the user and the model said in turn."""
        messages = [{"role": "assistant" if turn % 2 else "user", "content": text} for turn, text in enumerate(said)]
        body: dict[str, Any] = {"messages": messages} if self.route == routes.CHAT else {"prompt": "\n\n".join(said)}
        usage = {"include_usage": True} | ({"continuous_usage_stats": True} if self.extended else {})
        body |= {"max_tokens": tokens, "temperature": temperature, "stream": True, "stream_options": usage}
        body |= {"model": self.model} | ({"ignore_eos": True} if self.extended else {})
        with self._connect_for_answer() as connection:
            sent = time.perf_counter()
            return _time_stream(_read_lines(self._send(connection, self.route, body)), sent)

    def echo(self, text: str, tokens: int) -> Any:
        """Return the text, continued greedily, with the log-probability of each token and of the likeliest two."""
        body = {"model": self.model, "prompt": text, "max_tokens": tokens, "temperature": 0}
        with self._connect_for_answer() as connection:
            return json.load(self._send(connection, routes.COMPLETIONS, body | {"echo": True, "logprobs": 2}))

    def find_other_task(self) -> Task | None:
        """Return the task, such as embed, of a server that writes no text."""
        others = (examples.build_usual_example(task, self.model) for task in ("embed", "classify", "rerank"))
        return next((each.task for each in others if self._ask_untimed(each.route, each.body)), None)

    def count_tokens(self, text: str) -> int | None:
        """Return the number of tokens in a text, or None if the server will not say."""
        with contextlib.suppress(*_FAULTS):
            body = {"model": self.model, "prompt": text, "add_special_tokens": False}
            body["content"] = text  # llama.cpp's name for it
            return len(json.loads(self._ask_untimed(routes.TOKENIZE, body))["tokens"]) or None
        return None

    def fetch_context(self) -> int | None:
        with contextlib.suppress(*_FAULTS):
            cards = json.loads(self._ask_untimed(routes.MODELS))["data"]
            return next((int(card["max_model_len"]) for card in cards if card["id"] == self.model), None)
        return None

    def fetch_metrics(self) -> Metrics:
        return Metrics(self._ask_untimed(routes.METRICS))

    def _ask_untimed(self, route: str, body: dict[str, Any] | None = None) -> str:
        """Return the reply to an untimed request, or "" if it fails, as when the server lacks the route."""
        with contextlib.suppress(Refused, *_FAULTS), contextlib.closing(self._connect(_UNTIMED_SECONDS)) as connection:
            return self._send(connection, route, body).read().decode()
        return ""

    @contextlib.contextmanager
    def _connect_for_answer(self) -> Iterator[http.client.HTTPConnection]:
        try:
            with contextlib.closing(self._connect(_SILENCE_SECONDS)) as connection:
                yield connection
        except _FAULTS as error:
            fix = "Check that it is still running; sparkserve logs shows why it ended."
            raise SparkserveError(f"A request to {self.url} failed: {error!r}.", fix, code="no-answer") from None

    # Not httpx, which spends several times as long on a chunk, and would be what a fast server is measured by.
    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        url, path = split_socket_url(self.url)
        if path:
            return _SocketConnection(path, timeout)
        place = urlsplit(url)
        if place.scheme == "http":
            return http.client.HTTPConnection(place.netloc, timeout=timeout)
        context = ssl.create_default_context()
        if self.ours:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(place.netloc, timeout=timeout, context=context)

    def _send(self, connection: http.client.HTTPConnection, route: str, body: object) -> http.client.HTTPResponse:
        headers = {"Content-Type": "application/json"} | build_headers(self.key)
        data = json.dumps(body).encode() if body else None
        prefix = urlsplit(split_socket_url(self.url)[0]).path
        connection.request("POST" if body else "GET", prefix + route, data, headers)
        reply = connection.getresponse()
        if reply.status == 200:
            return reply
        text = reply.read(2000).decode(errors="replace")
        said = (text.replace(self.key, HIDDEN) if self.key else text)[:300]
        fix = _FIXES.get(reply.status, "Check the model, and that the tokens fit its context.")
        raise Refused(f"The server refused a request ({reply.status}): {said}", fix, code="no-answer")


class _SocketConnection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self._path)  # before the timeout is set, with which a full backlog would refuse it
        self.sock.settimeout(self.timeout)


def _read_lines(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    """Yield the lines of a reply. Its own iterator is slow on a chunked body, which is what engines send."""
    rest = b""
    while data := reply.read1():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines
    yield rest


def _time_stream(lines: Iterable[bytes], sent: float) -> Timing:
    """Read a streamed answer and return its timing.

    A chunk may hold several tokens or no text, so chunks give only the times, and the usage gives the counts.
    """
    first = last = 0.0
    first_tokens, usage, pieces = 1, None, []
    for line in lines:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        now, chunk = time.perf_counter(), msgspec.json.decode(line[5:])
        if "error" in chunk:
            raise ValueError(str(chunk["error"])[:300])
        usage = chunk.get("usage") or usage
        if not chunk.get("choices"):
            continue
        last, choice = now, chunk["choices"][0]
        delta = choice.get("delta") or {}
        pieces.append(
            choice.get("text") or delta.get("content") or delta.get("reasoning") or delta.get("reasoning_content")
        )
        if not first:
            counted = usage and usage.get("completion_tokens")
            written = (value for name, value in delta.items() if name != "role")
            if counted or "text" in choice or any(written) or choice.get("finish_reason"):
                first, first_tokens = now, counted or 1
    if not first or not usage:
        message = f"The server streamed no {'count of its tokens' if first else 'tokens'}."
        raise Refused(message, "Use a server that streams and honours stream_options.include_usage.", code="no-usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    counts = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    return Timing(sent, first, last, *counts, first_tokens, cached, "".join(filter(None, pieces)))
