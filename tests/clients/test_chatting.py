"""`chat`, against a real child process that streams."""

import json
import os
import select
import signal
import subprocess
import time

import pytest

from support import commands, entries, gateways
from support.engines import free_port, reports

DELTAS = [{"reasoning": "Let me "}, {"reasoning_content": "see."}, {"content": "\n\nPar"}, {"content": "is."}]


@pytest.fixture
def prepare(model, child_engine, monkeypatch, tmp_path):
    """Gives a function that lists the messages of each chat request so far."""

    def write(deltas=DELTAS, **variables):
        variables |= {"CHILD_CHAT": json.dumps(deltas), "CHILD_REQUESTS": str(tmp_path / "requests.jsonl")}
        entries.write_entries(child_engine, model(), tiny={"port": free_port(), "env": variables})
        return lambda: [
            [message["content"].strip() for message in body["messages"]]
            for body in reports(tmp_path / "requests.jsonl")
            if "stream_options" in body
        ]

    return write


def pipe(text, *words):
    process = commands.spawn("chat", "--no-verify", *words, stdin=subprocess.PIPE)
    out, err = process.communicate(text, timeout=120)
    return commands.Result(process.returncode, out, err)


class Terminal:
    def __init__(self, *words):
        self.ours, theirs = os.openpty()
        self.process = commands.spawn("chat", "--no-verify", *words, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self.read_until(">>> ")

    def read_until(self, mark):
        seen, deadline = b"", time.monotonic() + 60
        while mark.encode() not in seen:
            assert select.select([self.ours], [], [], max(deadline - time.monotonic(), 0))[0], seen
            seen += os.read(self.ours, 1)
        return seen.decode()

    def type(self, line, until=">>> "):
        os.write(self.ours, f"{line}\n".encode())
        return self.read_until(until)

    def leave(self):
        os.write(self.ours, b"/bye\n")
        code = self.process.wait(60)
        os.close(self.ours)
        return code


def test_only_the_answer_goes_to_standard_output(prepare):
    asked = prepare()
    result = pipe("\ufeffsome\r\ntext\r\n", "tiny", "Sum", "up:", "--system", "Be brief.")
    assert (result.code, result.out, asked()) == (0, "Paris.\n", [["Be brief.", "Sum up:\n\nsome\ntext"]])
    assert "Thinking...\nLet me see.\n...done thinking." in result.err
    assert "8 tokens, " in result.err and " tok/s" in result.err

    fields = pipe("", "Where is it?", "--json").json
    assert (fields["text"], fields["thinking"], fields["tokens"]) == ("\n\nParis.", "Let me see.", 8)
    assert (pipe(" \n", "--json").codes, pipe("a", "tyni", "--json").codes) == (["no-prompt"], ["no-such-model"])


def test_a_models_text_cannot_drive_the_terminal(prepare):
    prepare([{"reasoning": "\x1b]0;title\x07"}, {"content": "a\x1b"}, {"content": "[2J\x9b1m\r\x08b\ud800"}])
    terminal = Terminal()
    shown = terminal.type("Hello")
    assert "?]0;title?" in shown and "a?[2J?1m?b?" in shown
    assert terminal.leave() == 0


def test_the_history_is_sent_until_it_is_cleared_or_too_long(prepare):
    asked = prepare(CHILD_TURNS="3")
    terminal = Terminal("tiny")
    terminal.type("one")
    terminal.type('"""two', until="... ")
    terminal.type('lines"""')
    assert "forgot the first 1 exchange" in terminal.type("/etc/hosts is three")
    assert "no command /claer" in terminal.type("/claer")
    terminal.type("/clear")
    terminal.type("/system Be brief.")
    terminal.type("four")
    assert terminal.leave() == 0
    assert asked() == [
        ["one"],
        ["one", "Paris.", "two\nlines"],
        ["one", "Paris.", "two\nlines", "Paris.", "/etc/hosts is three"],
        ["two\nlines", "Paris.", "/etc/hosts is three"],
        ["Be brief.", "four"],
    ]


def test_ctrl_c_stops_an_answer_and_only_a_kill_ends_the_chat(prepare, cli):
    asked = prepare([{"content": "word "}] * 2000, CHILD_PACE="0.02")
    terminal = Terminal()
    terminal.type("one", until="word word")
    terminal.process.send_signal(signal.SIGINT)
    assert "You stopped it." in terminal.read_until(">>> ")
    terminal.type("two", until="word")
    (first, partial, second) = asked()[-1]
    assert (first, partial[:9], second) == ("one", "word word", "two")
    cli("down")
    assert "tiny broke off" in terminal.read_until(">>> ")
    terminal.process.terminate()
    assert terminal.process.wait(60) == 130
    os.close(terminal.ours)


def test_a_model_behind_the_gateway(model, tmp_path):
    gateways.write_config(gateways.make_sleepy_engine(tmp_path / "engine"), model(), a={}, b={"aliases": ["gpt-4o"]})
    gateway = gateways.Gateway.start()
    result = pipe("Hello", "gpt-4o")
    assert (result.code, bool(result.out.strip())) == (0, True), result.err
    assert gateway.read_states() == {"a": "stopped", "b": "ready"}
