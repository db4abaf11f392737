"""Checks the host: folders, disk, memory, leftover processes, and what a logout does."""

import contextlib
import getpass
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import psutil

from sparkserve import disk
from sparkserve.checkpoint import cache
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.plan import Memory
from sparkserve.core.units import GIB, MIB, size
from sparkserve.engines import registry
from sparkserve.runtime.launch import locate_triton_cache

_ROOM_TO_COMPILE = 5 * GIB
_LOGIND = ("usr/lib/systemd", "run/systemd", "etc/systemd")


def check_folders(env: Mapping[str, str], engines: Iterable[str], has_gpu: bool) -> Iterator[Finding]:
    """Yield a finding for each cache folder that cannot be written."""
    home = Path(env.get("HOME") or Path.home())
    caches = Path(env.get("XDG_CACHE_HOME") or home / ".cache")
    own = (each for name in engines for each in registry.find_engine(name).traits.variables.cache_folders.items())
    wanted = {variable: Path(env.get(variable) or caches / default) for variable, default in own}
    if has_gpu:
        wanted["TRITON_CACHE_DIR"] = locate_triton_cache(env)
        wanted["FLASHINFER_WORKSPACE_BASE"] = Path(env.get("FLASHINFER_WORKSPACE_BASE") or home, ".cache", "flashinfer")
    for variable, folder in (wanted | {"HF_HUB_CACHE": cache.locate_root()}).items():
        # A run with sudo or in a container often leaves only a folder inside it to root.
        parts = [nearest := _find_existing_parent(folder), *(_list_folders(folder) if nearest == folder else ())]
        if blocked := next((part for part in parts if not _is_writable(part)), None):
            fix = f"Take it back (chown -R $USER {shlex.quote(str(blocked))}), or set {variable} to a writable folder."
            reason = "" if blocked == folder else f", because of {blocked}"
            message = f"The cache {folder} cannot be written{reason}."
            yield Finding("note" if variable == "HF_HUB_CACHE" else "warning", "cache-not-writable", message, fix)


def check_disk_space() -> Iterator[Finding]:
    places = {
        (found := _find_existing_parent(path)).stat().st_dev: found
        for path in (cache.locate_root(), disk.locate_cache_folder())
    }
    for place in places.values():
        if (free := shutil.disk_usage(place).free) < _ROOM_TO_COMPILE:
            message = f"Only {size(free)} is free on the disk of {place}, where models and compiled kernels go."
            yield Finding("warning", "disk-low", message, "Free some space; `hf cache ls` lists the models.")


def check_shared_memory(gpus: int, folder: Path = Path("/dev/shm")) -> Iterator[Finding]:
    free = shutil.disk_usage(folder).free if _is_writable(folder) else 0
    if free < (GIB if gpus > 1 else 256 * MIB):
        message = f"{folder} has {size(free)} free, and the engine's processes talk through it."
        fix = f"Start a container with --ipc=host or --shm-size 8g. On a host, remove stale files from {folder}."
        yield Finding("warning", "shared-memory", message, fix)


def check_leftovers(machine: Machine) -> Iterator[Finding]:
    """Warn of each engine worker whose server has gone, so that init or another reaper has adopted it."""
    held = {process.pid: process.used_bytes for gpu in machine.gpus for process in gpu.processes}
    workers = tuple(filter(None, (traits.worker_prefix for traits in registry.list_traits())))
    parents = re.compile("|".join(["python", "ray", "pt_main", *map(re.escape, registry.load_engines())]), re.I)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if not process.name().startswith(workers) or process.status() == psutil.STATUS_ZOMBIE:
                continue
            parent = process.parent()
            if parent and parents.search(parent.name()):
                continue
            amount = size(held.get(process.pid) or process.memory_info().rss)
            message = f"{process.name()} (pid {process.pid}) has outlived its server, and holds {amount}."
            yield Finding("warning", "leftover-engine", message, f"End it: kill {process.pid}")


def check_floor(memory: Memory, floor_bytes: int) -> Iterator[Finding]:
    """Warn if the plan leaves the host less memory than the guard's floor."""
    if (left := memory.free_bytes - memory.used_bytes) < floor_bytes:
        message = f"The plan leaves the host {size(left)}, and the guard will kill the engine at {size(floor_bytes)}."
        yield Finding("warning", "below-floor", message, "Ask for less with --memory, or give a lower --min-free.")


def check_swap() -> Iterator[Finding]:
    if total := psutil.swap_memory().total:
        message = f"{size(total)} of swap is on. With unified memory, too large a load then freezes the host."
        fix = "The guard covers servers that sparkserve starts. For others, turn swap off as root: swapoff -a"
        yield Finding("note", "swap-on", message, fix)


def check_page_cache(needed: int | None = None) -> Iterator[Finding]:
    """Yield a note if the page cache holds so much that CUDA may find too little memory free."""
    memory = psutil.virtual_memory()
    cached = memory.available - memory.free
    if cached > memory.total / 4 and (needed is None or needed > memory.free):
        message = f"The page cache holds {size(cached)}, which CUDA does not count as free; the KV pool may shrink."
        fix = "If a start finds too little memory, drop it as root: sync; echo 3 > /proc/sys/vm/drop_caches"
        yield Finding("note", "page-cache", message, fix)


def check_logout(root: Path = Path("/"), uid: int | None = None) -> Iterator[Finding]:
    """Yield a finding if a logout would stop servers or delete their shared memory.

    Systemd's logind spares system users, and those who linger.
    """
    if (os.getuid() if uid is None else uid) < 1000 or not (root / "run/systemd/system").is_dir():
        return
    user = getpass.getuser()
    if (root / "var/lib/systemd/linger" / user).exists():
        return
    drop_ins = {path.name: path for folder in _LOGIND for path in (root / folder / "logind.conf.d").glob("*.conf")}
    removes = True
    for path in (root / "etc/systemd/logind.conf", *(drop_ins[name] for name in sorted(drop_ins))):
        with contextlib.suppress(OSError):
            for value in re.findall(r"(?m)^\s*RemoveIPC\s*=\s*(\w+)", path.read_text(errors="replace")):
                removes = value.lower() in ("yes", "true", "on", "1")
    fix = f"Run: loginctl enable-linger {shlex.quote(user)}"
    if removes:
        message = "Lingering is off and RemoveIPC is on: your last logout deletes a running engine's shared memory."
        yield Finding("warning", "remove-ipc", message, fix)
    else:
        yield Finding("note", "no-linger", "Lingering is off, so your systemd services stop at your last logout.", fix)


def _find_existing_parent(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.exists(each))


def _list_folders(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.is_dir()]
    except OSError:
        return []


def _is_writable(folder: Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
