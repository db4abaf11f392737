"""Keeps a process that has imported an engine, so that the next start need not.

Engines read many variables as they are imported, so a spare serves only a start with the very environment, folder and
launcher that it was made with. Any other start is a plain one.
"""

import contextlib
import json
import re
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sparkserve.core.errors import SparkserveError
from sparkserve.core.planned import PlannedModel
from sparkserve.core.preloads import SPARE_BYTES, Preloads
from sparkserve.placement import sites
from sparkserve.runtime import launch
from sparkserve.runtime.keeper import memory_guard
from sparkserve.runtime.keeper.messages import SpareJob
from sparkserve.runtime.launch import Launch

_SCRIPTS = Path(memory_guard.__file__).parent
_IMPORT_SECONDS = 120
_LONG_SHEBANG = "#!/bin/sh\n'''exec' "  # how installers name a Python whose path is long or has a space


@dataclass(frozen=True)
class _Recipe:
    """All that a spare is made from."""

    python: tuple[str, ...]
    launcher: tuple[str, ...]  # what that Python runs
    preloads: Preloads
    env: dict[str, str]
    folder: Path
    folder_inode: int


@dataclass(frozen=True)
class _Waiting:
    recipe: _Recipe
    keeper: "subprocess.Popen[bytes]"
    channel: socket.socket  # to the keeper
    importing: socket.socket  # its other end closes once the imports are over

    def let_go(self) -> None:
        self.channel.close()
        self.importing.close()


class Spare:
    """At most one waiting process. It ends with the block, or with this process. Any thread may use it."""

    def __init__(self) -> None:
        self._waiting: _Waiting | None = None
        self._is_closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the waiting process, and make no more."""
        with self._lock:
            self._is_closed = True
            self._discard()

    def make(self, model: PlannedModel) -> None:
        """Have a process import the model's engine, unless one has, or none can, or the host is short of memory."""
        with self._lock, contextlib.suppress(SparkserveError, OSError):  # the start will say what is wrong
            if self._is_closed or model.options.image or (model.options.nodes or 1) > 1:
                return
            prepared = launch.prepare_launch(model, sites.place_locally(model))
            if not (recipe := _write_recipe(prepared)) or self._suits(recipe):
                return
            self._discard()
            floor = prepared.floor_bytes or model.plan.facts.machine.host_floor_bytes
            if memory_guard.measure_memory()[0] - floor > 2 * SPARE_BYTES:
                self._waiting = _start_waiting(recipe)

    def wait_until_ready(self) -> None:
        """Wait until the process has done its imports, or has died. One that takes too long is ended."""
        with self._lock:
            if self._waiting and not select.select([self._waiting.importing], [], [], _IMPORT_SECONDS)[0]:
                self._discard()

    def take(
        self, prepared: Launch, pipe: int, log: int, leftovers: Sequence[Path]
    ) -> "subprocess.Popen[bytes] | None":
        """Give a server's pipe and log to the waiting keeper, and return it. None if the start must be a plain one."""
        with self._lock:
            with contextlib.suppress(OSError):
                if (waiting := self._waiting) and self._suits(_write_recipe(prepared)):
                    socket.send_fds(waiting.channel, [json.dumps(list(map(str, leftovers))).encode()], [pipe, log])
                    waiting.let_go()
                    self._waiting = None
                    return waiting.keeper
            self._discard()  # or it might grow while the engine measures the free memory
        return None

    def _suits(self, recipe: _Recipe | None) -> bool:
        return bool(self._waiting and self._waiting.recipe == recipe and self._waiting.keeper.poll() is None)

    def _discard(self) -> None:
        if waiting := self._waiting:
            self._waiting = None
            with waiting.keeper:
                waiting.let_go()


def _write_recipe(prepared: Launch) -> _Recipe | None:
    """Return what a spare for this launch is made from, or None if it cannot have one."""
    install, facts = prepared.install, prepared.plan.facts
    if not install or not (preloads := facts.engine.preloads(prepared.plan)):
        return None
    top = install.package.parent
    paths = {name: top.joinpath(*name.split(".")) for name in preloads.modules if name.startswith(install.package.name)}
    lacking = {name for name, path in paths.items() if not (path.is_dir() or path.with_suffix(".py").is_file())}
    if lacking == paths.keys():
        return None
    program, *words = prepared.command.argv
    if words[0] == "-m":
        python, launcher = tuple(prepared.command.argv[:1]), tuple(words[:2])
        source = top.joinpath(*words[1].split(".")).with_suffix(".py").read_text(errors="replace")
    else:
        source = Path(program).read_text(errors="replace")
        python, launcher = _find_python(source, install.python) if install.python else (), (program,)
    if not python or "__main__" not in source:  # without that test, importing the launcher would run it
        return None
    preloads = Preloads(tuple(name for name in preloads.modules if name not in lacking), preloads.forks)
    folder = facts.project.folder
    return _Recipe(python, launcher, preloads, prepared.environment, folder, folder.stat().st_ino)


def _find_python(script: str, usual: Path) -> tuple[str, ...]:
    """Return the words that run a script, or none if it is not plainly Python's."""
    if script.startswith(_LONG_SHEBANG):
        return (str(usual),)
    match = re.match(r"#!(/usr/bin/env python[\d.]*|/\S*/python[\d.]*(?: -\w+)?)\n", script)
    return tuple(match[1].split()) if match else ()


def _start_waiting(recipe: _Recipe) -> _Waiting:
    (channel, keepers), (importing, spares) = socket.socketpair(), socket.socketpair()
    with keepers, spares:
        descriptors = keepers.fileno(), spares.fileno()
        keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", _SCRIPTS / "spare_keeper.py", *map(str, descriptors)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=recipe.folder,
            pass_fds=descriptors,
            bufsize=0,
            start_new_session=True,  # out of reach of the terminal's signals
        )
    preloads = json.dumps({"modules": ["", *recipe.preloads.modules], "forks": recipe.preloads.forks})
    argv = [*recipe.python, str(_SCRIPTS / "spare_engine.py"), str(descriptors[1]), preloads, *recipe.launcher]
    assert keeper.stdin
    with open(keeper.stdin.fileno(), "w", closefd=False) as orders:
        print(json.dumps(SpareJob(argv=argv, env=recipe.env)), file=orders)
    return _Waiting(recipe, keeper, channel, importing)
