"""Puts a tool call and a thought through a chat template, and keeps what it writes."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkserve import disk
from sparkserve.checkpoint import files
from sparkserve.core.chat import ANSWER, EFFORTS, KEY, NAME, THOUGHT, VALUE, ChatSamples
from sparkserve.core.checkpoint import Snapshot

_TOKENIZER = "tokenizer.json"
_TOKENIZER_START = 2**19
_QUESTION = "QUESTION"
_CALL_ID = "a1b2c3d4e"  # Mistral's templates want nine characters
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "A word."}}, "required": [KEY]}
_TOOL = {"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": _PARAMETERS}}
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
# Each variable that turns thinking on and off, with its two values.
_SWITCHES = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "thinking_mode": ("enabled", "disabled"),
    "reasoning_effort": ("high", "no_think"),
}


def sample_template(snapshot: Snapshot, template: str) -> ChatSamples:
    """Return what a chat template writes for a sample tool call and thought. The result is cached on disk."""
    conversations = _list_conversations()
    tokenizer = files.identify_file(snapshot, _TOKENIZER) if _TOKENIZER in snapshot.files else None

    def take() -> ChatSamples:
        found = _take_samples(template, conversations)
        if not tokenizer or (tokens := _list_added_tokens(snapshot)) is None:
            return found
        text = " ".join((template, found.call, found.thought, found.opening))
        return replace(found, tokens=tuple(token for token in tokens if token in text))

    return disk.cache_result("chat", (template, conversations, tokenizer), ChatSamples, take)


def _list_added_tokens(snapshot: Snapshot) -> list[str] | None:
    """List the added tokens of tokenizer.json, or return None if they do not end within its first part.

    They open a file of many megabytes, so only its start is read.
    """
    start = files.read(snapshot, _TOKENIZER, 0, min(files.measure_size(snapshot, _TOKENIZER), _TOKENIZER_START))
    listed = re.split(r'"added_tokens"\s*:\s*', start.decode(errors="ignore"), maxsplit=1)[-1]
    try:
        return [str(token["content"]) for token in json.JSONDecoder().raw_decode(listed)[0]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _list_conversations() -> dict[str, dict[str, Any]]:
    """Return the template variables of each sample conversation, by a name of ours."""

    def ask(*turns: Mapping[str, Any], **variables: Any) -> dict[str, Any]:
        messages = [{"role": "user", "content": _QUESTION}, *({"role": "assistant", **turn} for turn in turns)]
        return {"messages": messages, "add_generation_prompt": not turns, "bos_token": "", "eos_token": "", **variables}

    def call(arguments: object, content: str | None) -> dict[str, Any]:
        function = {"name": NAME, "arguments": arguments}
        return {"content": content, "tool_calls": [{"id": _CALL_ID, "type": "function", "function": function}]}

    tools: dict[str, Any] = {"tools": [_TOOL]}
    system = {"role": "system", "content": "Help.", "tools": json.dumps([_TOOL])}
    thinking = {name: on for name, (on, _) in _SWITCHES.items()}
    thought = dict.fromkeys(_THOUGHT_KEYS, THOUGHT)
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    return {
        "prompt": ask(),
        "offer": ask(**tools),
        "offer in a message": ask(**tools) | {"messages": [system, *ask()["messages"]]},
        "answer": ask({"content": ANSWER}, **tools),
        "call": ask(call({KEY: VALUE}, ""), **tools),
        "call with no content": ask(call({KEY: VALUE}, None), **tools),
        "call as text": ask(call(json.dumps({KEY: VALUE}), ""), **tools),
        "call as text with no content": ask(call(json.dumps({KEY: VALUE}), None), **tools),
        "thought": ask({"content": ANSWER, **thought}, **thinking),
        "thought before a call": ask(call({KEY: VALUE}, "") | thought, **tools, **thinking),
        "thought as a part": ask({"content": parts}, **thinking),
        **{f"{name} on": ask(**{name: on}) for name, (on, _) in _SWITCHES.items()},
        **{f"{name} off": ask(**{name: off}) for name, (_, off) in _SWITCHES.items()},
        **{f"effort {effort}": ask(reasoning_effort=effort, enable_thinking=True) for effort in EFFORTS},
    }


def _take_samples(template: str, conversations: Mapping[str, Any]) -> ChatSamples:
    """Render the conversations in the sandbox process, and return the samples or why the template failed."""
    done = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("sandbox.py")],
        input=json.dumps([template, list(conversations.values())]),
        capture_output=True,
        text=True,
    )
    if done.returncode == -signal.SIGPROF:
        return ChatSamples(fault="it ran past its time limit, so it may loop for ever")
    if done.returncode:
        return ChatSamples(fault=" ".join(done.stderr.split())[:200].rstrip(".") or "its process died")
    rendered = zip(conversations, json.loads(done.stdout), strict=True)
    return _read_samples({name: text or "" for name, text in rendered})


def _read_samples(texts: Mapping[str, str]) -> ChatSamples:
    """Pick the tool offer, the call, the thought and the thinking switch out of the rendered conversations."""

    def select(kind: str) -> list[str]:
        return [text for name, text in texts.items() if name.startswith(kind)]

    sides = {name: (texts[f"{name} on"], texts[f"{name} off"]) for name in _SWITCHES}
    switch = next((name for name, (on, off) in sides.items() if on and off and on != off), "")
    calls = [_cut_shared_start(text, texts["answer"]) for text in select("call")]
    # A template that leaves a mapping to Python's printing was written for arguments that are JSON text already.
    calls.sort(key=lambda text: repr({KEY: VALUE}) in text)
    # A template that takes no list of parts may print it whole, with the thought in quotes.
    thoughts = (_cut_question(text) for text in select("thought") if not re.search(f"{THOUGHT}['\"]", text))
    return ChatSamples(
        offer=_find_text_with(NAME, select("offer")),
        call=_find_text_with(VALUE, calls),
        thought=_find_text_with(THOUGHT, thoughts),
        opening=_cut_question(sides[switch][0] if switch else texts["prompt"]),
        opening_off=_cut_question(sides[switch][1]) if switch else "",
        switch=switch,
        efforts=tuple(effort for effort in EFFORTS if texts[f"effort {effort}"]),
    )


def _find_text_with(word: str, texts: Iterable[str]) -> str:
    return next((text for text in texts if word in text), "")


def _cut_question(text: str) -> str:
    """Return the text that follows the user's question."""
    return text.rpartition(_QUESTION)[2]


def _cut_shared_start(text: str, other: str) -> str:
    """Return `text` without the whole tags and lines that it and `other` both begin with."""
    text, other = _cut_question(text), _cut_question(other)
    shared = os.path.commonprefix([text, other])  # noqa: RUF071 (these are no paths)
    ends = [end.end() for end in re.finditer(r"[>\]\n]", shared)]
    return text[max(ends, default=0) :]
