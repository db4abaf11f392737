"""Finds out whether a server parses tool calls and thinking, or passes them on as text."""

import re
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

from sparkserve.core.background import start_call
from sparkserve.engines import routes
from sparkserve.runtime.probe.client import Client, split_choice

TOOL = "get_weather"
_TOKENS = 384  # a model may think before it calls
_LEAST_SECONDS, _MOST_SECONDS = 20, 180
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL_REQUEST = {
    "messages": [{"role": "user", "content": "What is the weather in Paris now? Use the tool."}],
    "tools": [
        {"type": "function", "function": {"name": TOOL, "description": "A city's weather.", "parameters": _CITY}}
    ],
}
_PLAIN_REQUEST = {"messages": [{"role": "user", "content": "What is 2 + 3? Give only the number."}]}
# The tool's name as a value, as a call with arguments, or in markup. In a sentence it is only talk of the tool.
_RAW_CALL = re.compile(
    rf"""[:=]\s*["']{TOOL}["']|{TOOL}(\(\s*city\s*=|\s*[{{<]|\[ARGS|:\d)|([=>:\]]|functions\.){TOOL}"""
)
_THINKING = re.compile(
    r"</?(\w+:)?(think|thinking|thought)>|\[/?THINK\]|◁/?think▷|<\|channel\|?>|<channel\|>|<\|(START|END)_THINKING\|>"
    r"|^analysis.*assistantfinal",
    re.DOTALL,
)

Tools = Literal["parsed", "raw", "no call", "refused", "skipped"]
Thinking = Literal["separate", "leaks", "none seen", "skipped"]


@dataclass
class Reply:
    streamed: bool
    content: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    is_whole: bool = False  # the model ended it, and not a limit
    refusal: str = ""

    @property
    def raw_call(self) -> str:
        """Return the text that holds an unparsed tool call. A reasoning parser may have swallowed all of it."""
        text = self.content if self.content.strip() or not self.is_whole else self.reasoning
        answer = _THINKING.split(text)[-1]  # thoughts that leak may well plan the call
        return answer.strip() if not self.calls and _RAW_CALL.search(answer) else ""


@dataclass(frozen=True)
class Parsing:
    """The verdicts on whether a server parses tool calls and thinking."""

    tools: Tools = "skipped"
    thinking: Thinking = "skipped"
    tool_replies: tuple[Reply, ...] = ()
    leak: str = ""  # content with thinking in it

    def as_json(self) -> dict[str, str]:
        return {"tools": self.tools, "thinking": self.thinking}


def check_parsing(client: Client, model: str, *, tools: bool, rate: float) -> Parsing:
    """Ask the server a question, and judge whether it parses tool calls and thinking.

    It is asked streamed and not, since each parser has separate code for the two. `rate` is the server's, in tok/s.
    """
    body = {"model": model, "max_tokens": _TOKENS, "temperature": 0}
    deadline = time.monotonic() + allow_seconds(rate)
    replies = _ask_both_ways(client, body | (_TOOL_REQUEST if tools else _PLAIN_REQUEST), deadline)
    verdict = _judge_tools(replies) if tools else "skipped"
    answers = _ask_both_ways(client, body | _PLAIN_REQUEST, deadline) if verdict == "refused" else replies
    leak = next((reply.content for reply in answers if _THINKING.search(reply.content)), "")
    thinking: Thinking = "leaks" if leak else "separate" if any(reply.reasoning for reply in answers) else "none seen"
    return Parsing(verdict, thinking, replies if tools else (), leak)


def allow_seconds(rate: float) -> float:
    """Return the time for the longest answer at this rate, and half as much again.

    A leak may show only where the thoughts end. A server that has written nothing gets the least.
    """
    return min(max(1.5 * _TOKENS / rate, _LEAST_SECONDS), _MOST_SECONDS) if rate else _LEAST_SECONDS


def may_think(template: str) -> bool:
    """Return True if a chat template has markup for thinking."""
    return bool(_THINKING.search(template))


def _judge_tools(replies: Sequence[Reply]) -> Tools:
    if any(reply.raw_call for reply in replies):
        return "raw"
    if any(reply.refusal for reply in replies):
        return "refused"
    return "parsed" if any(reply.calls for reply in replies) else "no call"


def _ask_both_ways(client: Client, body: dict[str, Any], deadline: float) -> tuple[Reply, ...]:
    replies = Reply(streamed=False), Reply(streamed=True)
    calls = [start_call(_fill_reply, client, body, reply, deadline) for reply in replies]
    futures.wait(calls, max(deadline - time.monotonic(), 0))
    return replies


def _fill_reply(client: Client, body: dict[str, Any], reply: Reply, deadline: float) -> None:
    try:
        for choice in _read_choices(client, body, reply.streamed, deadline):
            said = split_choice(choice)
            reply.content += said.text
            reply.reasoning += said.thinking
            reply.calls += said.calls
            reply.is_whole |= choice.get("finish_reason") == "stop"
    except httpx.HTTPStatusError as error:
        reply.refusal = f"{error.response.status_code} {error.response.text[:200]}"
    except (httpx.HTTPError, ValueError, TypeError, AttributeError, LookupError, RuntimeError):
        pass  # what arrived until then is judged; silence proves nothing


def _read_choices(client: Client, body: dict[str, Any], streamed: bool, deadline: float) -> Iterator[dict[str, Any]]:
    for piece in client.stream(routes.CHAT, body, max(deadline - time.monotonic(), 0.01), in_pieces=streamed):
        if time.monotonic() > deadline:
            return
        yield from piece["choices"][:1]
