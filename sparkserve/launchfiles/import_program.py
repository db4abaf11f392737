"""Converts a server that is none of our engines to an entry with `command`."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from sparkserve.core import entry_kinds, secrets
from sparkserve.core.command import LOOPBACK
from sparkserve.core.errors import InputError
from sparkserve.launchfiles.formats import llama_swap
from sparkserve.launchfiles.formats.source import Program
from sparkserve.launchfiles.shell import unknowns

_HERE = r"localhost|127\.0\.0\.1|0\.0\.0\.0|host\.(?:docker|containers)\.internal"
_LOCAL_URL = re.compile(rf"http://(?:{_HERE}):(\{{port\}}|[0-9]{{1,5}})/?")
_CONTAINER_TOOLS = ("docker", "podman")
# What may hand its arguments to a container, inside which a server must listen on every address.
_WRAPPER = re.compile(r"docker.*|podman.*|nerdctl|sudo|env|ssh|(ba|z)?sh|.*\.sh")
_API_KEY = re.compile("API_?KEY", re.IGNORECASE)


def build_values(program: Program, known_secrets: set[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the values of the program's entry, and what they lack. Raise InputError if it would not run as it did."""
    words, passed = _pass_container_variables(program.words)
    known_secrets |= set(filter(unknowns.is_known, secrets.find_in_program(words, program.env)))
    if secrets.find_in_program(words, {}) or any(secrets.holds_secret(word, known_secrets) for word in words):
        # Without its key, it might serve anyone.
        fix = "Take the secret out, keep the server on 127.0.0.1, and import again. The gateway checks keys itself."
        raise InputError("Its cmd holds a key or a token.", fix)
    command = [_carry_word(word, program.folder) for word in words]
    if not (address := _LOCAL_URL.fullmatch(_fill_port(program.url))):
        fix = "Publish its port on 127.0.0.1, or add the server by its address with: sparkserve add NAME --url URL"
        raise InputError(f"Its proxy is {program.url}, and the gateway reaches a command only at {LOOPBACK}:PORT.", fix)
    env, lost = {}, list(_list_container_losses(words))
    for name, value in program.env.items():
        if llama_swap.name_variable(value) == name:
            passed.append(name)
        elif _API_KEY.search(name):
            raise InputError(f"Its variable {name} holds a key.", f"Write {name}=${{env.{name}}}, and import again.")
        elif secrets.is_secret_variable(name) or secrets.holds_secret(value, known_secrets):
            passed.append(name)
            lost.append(f"the variable {name}, which is a secret (export it for the gateway)")
        elif unknowns.is_known(_fill_port(value)):
            env[name] = _fill_port(value)
        else:
            lost.append(f"the variable {name}, which is not known without running it")
    stop_command = [*map(_fill_port, program.stop_words)]
    if not all(unknowns.is_known(word) and not secrets.holds_secret(word, known_secrets) for word in stop_command):
        stop_command = []
        lost.append("the setting `cmdStop`")
    values = {
        "command": command if address[1].isdigit() else _keep_to_loopback(command),
        "port": int(address[1]) if address[1].isdigit() else None,
        "health": program.health,
        "stop_command": stop_command,
        "remote_name": program.served_name,
        "env": env,
        "pass_env": passed,
    }
    return values, lost


def _fill_port(text: str) -> str:
    return text.replace(llama_swap.PORT, entry_kinds.PORT)


def _carry_word(word: str, folder: str) -> str:
    """Return a word as the entry has it. A program runs in the config's folder, so a relative path is made whole."""
    if entry_kinds.PORT in word:
        raise InputError(f"Its cmd holds {entry_kinds.PORT}, which the gateway would replace.", "Move it to a script.")
    if unknown := unknowns.list_stand_ins(word := _fill_port(word)):
        raise InputError(f"It uses {unknown[0]}, which is not known here.", "Write the value out, and import again.")
    return os.path.normpath(PurePath(folder, word)) if word.startswith(("./", "../")) else word


def _keep_to_loopback(command: list[str]) -> list[str]:
    """Return the command with its port on loopback, where that can be seen to work. Only the gateway needs it."""
    program, kept = PurePath(command[0]).name, command[:1]
    for flag, word in itertools.pairwise(command):
        if program in _CONTAINER_TOOLS and flag in ("-p", "--publish") and word.startswith(f"{entry_kinds.PORT}:"):
            word = f"{LOOPBACK}:{word}"
        elif flag in ("--host", "--listen") and word == "0.0.0.0" and not _WRAPPER.fullmatch(program):
            word = LOOPBACK
        kept.append(word)
    return kept


def _pass_container_variables(words: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the words with `-e NAME` for each `-e NAME=${env.NAME}` of a container, and those names."""
    kept, passed = list(words), []
    if PurePath(words[0]).name in _CONTAINER_TOOLS:
        for index, word in enumerate(words[1:], 1):
            name, equals, value = word.partition("=")
            if words[index - 1] in ("-e", "--env") and (not equals or llama_swap.name_variable(value) == name):
                kept[index] = name
                passed += [name] if name.isidentifier() else []
    return kept, passed


def _list_container_losses(words: list[str]) -> Iterator[str]:
    if joined := re.search(r"--net(?:work)?[ =]container:(\S+)", " ".join(words)):
        yield f"a way into the network of the container {joined[1]} (publish {entry_kinds.PORT} on 127.0.0.1 instead)"
