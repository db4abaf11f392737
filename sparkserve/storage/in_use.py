"""What refers to snapshots and engines without asking sparkserve again: processes, units and emitted files."""

import os
from collections.abc import Iterator
from pathlib import Path

from sparkserve import disk
from sparkserve.checkpoint import cache
from sparkserve.resolve import pinned_engines
from sparkserve.storage.holder import Holder, follow_folder, follow_links
from sparkserve.store import ledger, servers

_SYSTEM_UNITS = Path("/etc/systemd/system")
_LONGEST_TEXT = 2**23


def list_running() -> Iterator[Holder]:
    commands = _read_commands()
    for server in servers.list_running():
        if server.is_gateway:  # it starts the models on its command line when they are asked for
            yield Holder("running", "the gateway", text=" ".join(commands.pop(server.pid or 0, ())))
            continue
        commands.pop(server.pid or 0, None)
        # A record of the first release has no paths.
        model = cache.locate_snapshot(server.model, server.commit) if server.commit else server.model
        paths = [each for path in server.paths or [model] if path for each in follow_folder(Path(path))]
        release = [] if server.paths else [(server.engine, pinned_engines.name_release(server.engine_version))]
        yield Holder("running", f"the running server {server.name}", None, frozenset(paths), frozenset(release))
    for pid, words in commands.items():  # such as an engine that llama-swap started
        named = (word.rpartition("=")[2] for word in words if "/snapshots/" in word or "/engines/" in word)
        if paths := [each for word in named if word.startswith("/") for each in follow_links(Path(word))]:
            yield Holder("running", f"the running process {pid}", paths=frozenset(paths))


def list_files() -> Iterator[Holder]:
    """Any installed unit counts, whoever wrote it."""
    folders = disk.locate_config_folder().parent / "systemd" / "user", _SYSTEM_UNITS
    units = [path for top in folders for pattern in ("*.service", "*.service.d/*.conf") for path in top.glob(pattern)]
    readable = (path.resolve() for path in units if os.access(path, os.R_OK))
    for path in dict.fromkeys([*readable, *ledger.list_files("emitted")]):
        if path.is_file():
            with path.open(errors="replace") as file:
                yield Holder("file", str(path), text=file.read(_LONGEST_TEXT))


def _read_commands() -> dict[int, list[str]]:
    """Of every process but this one and those that started it."""
    import psutil

    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    return {each.pid: each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"]) if each.pid not in ours}
