"""Runs our own Python on another node, which needs no sparkserve: the source travels on ssh's input."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
from pathlib import Path
from typing import Any

from sparkserve.core.errors import InputError, SparkserveError

# With no terminal to ask on, an unknown host key is an error. A shared connection is used but never started, since it
# would end with the server.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=10", "ControlMaster=no", "RemoteCommand=none")
PROGRAM = ("ssh", "-T", *(f"-o{option}" for option in _OPTIONS))
_HOST = re.compile(r"(\w[\w.-]*@)?\w[\w.-]{0,99}", re.ASCII)
_FAILED = 255  # ssh's own exit code
_ANSWER_SECONDS = 180
# Unbuffered, so that it takes only its own line.
_BOOT = 'import json, os; exec(json.loads(os.fdopen(0, "rb", 0, closefd=False).readline()))'
_LOADER = """
import sys, types
if sys.version_info < (3, 11):
    sys.exit("its python3 is older than 3.11")
for name, source in {sources!r}:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
answer = getattr(module, {function!r})(*{arguments!r})
if answer is not None:
    print("\\n" + json.dumps(answer))
"""


def order_hosts(text: str) -> list[str]:
    """Parse a list of hosts such as `a,b`, and return them with this machine first."""
    hosts = [host.strip() for host in text.split(",")]
    if (odd := next((host for host in hosts if not _HOST.fullmatch(host)), None)) is not None:
        fix = "Give names or IPv4 addresses, such as spark1,me@spark2. Ports and keys go in ~/.ssh/config."
        raise InputError(f"--hosts: {odd!r} is not a host.", fix)
    if len(set(hosts)) < max(len(hosts), 2):
        raise InputError("--hosts needs two or more different machines.", "List each once, this one included.")
    if not (here := next(filter(_is_here, hosts), None)):
        fix = "Run sparkserve on the one that is to serve the API, and list that one too, by name or as localhost."
        raise InputError(f"None of {', '.join(hosts)} is this machine.", fix)
    return sorted(hosts, key=lambda host: host != here)


def build_argv(host: str) -> list[str]:
    """Return the ssh command that runs, on `host`, the Python that is sent as its first line of input."""
    return [*PROGRAM, host, shlex.join(["python3", "-I", "-S", "-c", _BOOT])]


def pack_program(modules: tuple[str, ...], function: str, *arguments: Any) -> str:
    """Return the first line of input for `build_argv`, which loads the modules and calls a function of the last."""
    package = Path(__file__).parents[2]
    sources = [("sparkserve", ""), ("sparkserve.runtime", ""), ("sparkserve.runtime.keeper", "")]
    sources += [(f"sparkserve.{name}", (package / f"{name.replace('.', '/')}.py").read_text()) for name in modules]
    return json.dumps(_LOADER.format(sources=sources, function=function, arguments=arguments)) + "\n"


def ask_node(host: str, function: str, *arguments: Any) -> Any:
    """Call a function of node_probe.py on a host, and return its result."""
    text = pack_program(("runtime.cluster.node_probe",), function, *arguments)
    try:
        done = run(build_argv(host), text, _ANSWER_SECONDS)
    except subprocess.TimeoutExpired:
        raise _explain_unreachable(host, f"no answer in {_ANSWER_SECONDS} s") from None
    if done.returncode == _FAILED:
        raise _explain_unreachable(host, quote_last_lines(done.stderr))
    with contextlib.suppress(ValueError, IndexError):
        if not done.returncode:
            return json.loads(done.stdout.splitlines()[-1])  # a login script may have printed first
    fix = f"It needs Python 3.11 or later. See what this prints: ssh {host} python3 --version"
    raise SparkserveError(f"Cannot look at the node {host}: {quote_last_lines(done.stderr)}", fix, code="node-unfit")


def run(words: list[str], text: str = "", seconds: float | None = None) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(words, input=text, capture_output=True, errors="surrogateescape", timeout=seconds)
    except FileNotFoundError:
        fix = f"Install {words[0]} on every node."
        raise SparkserveError(f"{words[0]} is not on PATH.", fix, code="no-program") from None


def quote_last_lines(text: str) -> str:
    return " ".join(" ".join(text.strip().splitlines()[-3:]).split())[-400:] or "it gave no reason"


def _explain_unreachable(host: str, why: str) -> SparkserveError:
    fix = f"Check that it is on and cabled, and that this works with no question asked: ssh {host} true"
    return SparkserveError(f"Cannot reach the node {host}: {why}", fix, code="node-unreachable")


def _is_here(host: str) -> bool:
    """Return True if the host, or what its ssh alias stands for, is this machine.

    Only a machine's own addresses can be bound.
    """
    named = re.search(r"(?m)^hostname (.+)$", run(["ssh", "-G", host]).stdout)
    with contextlib.suppress(OSError, UnicodeError), socket.socket() as trial:
        trial.bind((named[1] if named else host, 0))
        return True
    return False
