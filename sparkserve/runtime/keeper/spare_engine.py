"""A spare: it imports an engine, waits for a command line, and then runs it.

It runs as a script under the engine's own Python, with the engine's variables, and imports nothing of sparkserve. It
closes its owner's descriptor once it is ready, and reads the engine's argv as a line of JSON from its input. At any
doubt it replaces itself with the plain command.

    spare_engine.py OWNER_DESCRIPTOR PRELOADS_AS_JSON (SCRIPT | -m MODULE)
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import sys
from pathlib import Path

_INHERITED = dict(os.environ)  # imports may change them


def run_launcher(launcher: list[str], name: str) -> None:
    """Run the engine's launcher as the module `name`. Under another name than __main__, it only imports."""
    if launcher[0] == "-m":
        runpy.run_module(launcher[1], run_name=name, alter_sys=True)
    else:
        runpy.run_path(launcher[0], run_name=name)


def has_started_cuda(forks: bool) -> bool:
    """Return True if this process holds GPU memory, or if it `forks` and has so much as started the driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)):  # an error, unless the driver has been started
        return False
    for device in range(count.value):
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            return True
    return forks


def import_engine(launcher: list[str], modules: list[str], forks: bool) -> int:
    """Import each module, where "" is the launcher. Return how many came before one that failed or started CUDA."""
    for position, module in enumerate(modules):
        try:
            importlib.import_module(module) if module else run_launcher(launcher, "__spare__")
        except (Exception, SystemExit):
            return position
        if has_started_cuda(forks):
            return position
    return len(modules)


def list_packages(folders: list[str]) -> set[str]:
    """List what is installed in these folders."""
    names = (name for folder in folders if os.path.isdir(folder) for name in os.listdir(folder))
    return {name for name in names if name.endswith((".dist-info", ".egg-info", ".pth"))}


def stamp_files(paths: list[str]) -> list[object]:
    """Return a value for each file that changes when the file is edited, replaced or removed."""

    def stamp(path: str) -> object:
        with contextlib.suppress(OSError):
            return (found := Path(path).stat()).st_ino, found.st_mtime_ns
        return None

    return list(map(stamp, paths))


def list_imported_files() -> list[str]:
    # A lazy module would answer getattr with more imports.
    spaces = (
        object.__getattribute__(each, "__dict__") for each in [*sys.modules.values()] if isinstance(each, type(sys))
    )
    return [path for space in spaces if isinstance(path := space.get("__file__"), str)]


def replace_process(argv: list[str]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execvpe(argv[0], argv, _INHERITED)


def main(owner: str, preloads: str, *words: str) -> None:
    launcher, wanted = list(words), json.loads(preloads)
    sys.argv, modules = launcher[-1:], wanted["modules"]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if launcher[0] == "-m" else str(Path(launcher[0]).resolve().parent)
    folders = list(sys.path)
    packages = list_packages(folders)
    if (sound := import_engine(launcher, modules, wanted["forks"])) < len(modules):
        fewer = json.dumps(wanted | {"modules": modules[:sound]})
        replace_process([*sys.orig_argv[: -len(words) - 1], fewer, *words])  # an import cannot be undone
    files = list_imported_files()
    stamps = stamp_files(files)
    gc.collect()
    gc.freeze()  # a start collects many times, and each would walk all that has been imported
    os.close(int(owner))
    if not (line := sys.stdin.readline()):
        os._exit(0)
    argv = json.loads(line)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    if not modules or list_packages(folders) != packages or stamp_files(files) != stamps:
        replace_process(argv)
    print(f"sparkserve: a spare process has imported the engine, up to {modules[-1] or 'its launcher'}", flush=True)
    sys.argv = argv[2:] if launcher[0] == "-m" else argv
    run_launcher(launcher, "__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
