"""What refers to snapshots and engines without asking sparkserve again: processes, units and emitted files."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparkserve import disk
from sparkserve.checkpoint import cache
from sparkserve.checkpoint.links import follow_folder, follow_text
from sparkserve.library.cleanup.holder import Holder
from sparkserve.resolve import pinned_engines
from sparkserve.store import ledger, servers

_SYSTEM_UNITS = Path("/etc/systemd/system")
_CACHE_VARIABLES = {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"}


def list_running() -> Iterator[Holder]:
    processes = _read_processes()
    for server in servers.list_running():
        if server.is_gateway:  # it starts the models on its command line when they are asked for
            if process := processes.pop(server.pid or 0, None):
                yield _describe_process("the gateway", process)
            continue
        # A record of the first release has no paths.
        model = cache.locate_snapshot(server.model, server.commit) if server.commit else server.model
        paths = [each for path in server.paths or [model] if path for each in follow_folder(Path(path))]
        release = [] if server.paths else [(server.engine, pinned_engines.name_release(server.engine_version))]
        yield Holder("running", f"the running server {server.name}", None, frozenset(paths), frozenset(release))
    for pid, process in processes.items():  # such as an engine that llama-swap started
        yield _describe_process(f"the running process {pid}", process)


def list_files() -> Iterator[Holder]:
    """Yield a holder for each emitted file, and for each installed unit, whoever wrote it."""
    folders = disk.locate_config_folder().parent / "systemd" / "user", _SYSTEM_UNITS
    units = [path for top in folders for pattern in ("*.service", "*.service.d/*.conf") for path in top.glob(pattern)]
    readable = (path.resolve() for path in units if os.access(path, os.R_OK))
    emitted = ledger.list_files("emitted")
    ledger.note_files("emitted", emitted)  # what the shell redirected was written only after it was noted
    for path in dict.fromkeys([*readable, *emitted]):
        if path.is_file():
            text = ledger.read_start(path)
            bases = follow_text("\n".join(re.findall(r"(?m)^WorkingDirectory=(.+)", text)), [path.parent])
            yield Holder("file", str(path), paths=follow_text(text, [path.parent, Path.home(), *bases]), text=text)


def _read_processes() -> dict[int, dict[str, Any]]:
    """Return what can be read of each process with a command line, but this one and those that started it."""
    import psutil

    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    found = psutil.process_iter(["pid", "cmdline", "cwd", "environ"])
    return {each.pid: each.info for each in found if each.pid not in ours and each.info["cmdline"]}


def _describe_process(label: str, process: dict[str, Any]) -> Holder:
    """Return what a process names. A repo within a shell's script does not count: what that starts is a process too."""
    words = [word for word in process["cmdline"] if "\n" not in word]
    paths = follow_text("\n".join(words), [Path(process["cwd"] or "/")])
    names = [word for word in words if " " not in word or re.match(r"(--[\w-]+=)?\{", word)]
    is_ours = str(cache.locate_root()) in " ".join(words) or not _has_other_cache(process)
    return Holder("running", label, paths=paths, text=" ".join(names) if is_ours else "")


def _has_other_cache(process: dict[str, Any]) -> bool:
    """Return True if a process has been given a cache that is not this one, even as a container sees it."""
    env = process["environ"] or {}
    if _CACHE_VARIABLES.isdisjoint(env):
        return False
    with contextlib.suppress(OSError):
        theirs = Path(f"/proc/{process['pid']}/root{cache.locate_root(env)}")
        return not (theirs.exists() and theirs.samefile(cache.locate_root()))
    return False
