"""Installs programs from conda-forge, with no conda and no root."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sparkserve import disk

ALIAS_VARIABLE = "CONDA_CHANNEL_ALIAS"  # conda's own name for the address of a mirror


class CondaBuild(NamedTuple):
    version: str
    build: str  # such as cuda130_he6c2680_0


def list_builds(name: str) -> list[CondaBuild]:
    """List conda-forge's builds of a package for this processor. Raise OSError if it cannot be asked."""
    return [CondaBuild(*each) for each in _ask_worker({"spec": name}, lambda _: None)["builds"]]


def create_environment(spec: str, cuda: str | None, folder: Path, target: Path, say: Callable[[str], None]) -> None:
    """Install a package and all that it needs in a folder that will be renamed to `target`. Raise OSError on failure.

    `cuda` is the newest that the driver runs.
    """
    downloads = folder / "downloads"  # its files are linked into place, so it takes no more room
    request = {"spec": spec, "cuda": cuda or "", "folder": folder, "target": target, "downloads": downloads}
    _ask_worker(request, say)
    shutil.rmtree(downloads)


def _ask_worker(request: dict[str, Any], say: Callable[[str], None]) -> dict[str, Any]:
    channel = f"{alias.rstrip('/')}/conda-forge" if (alias := os.environ.get(ALIAS_VARIABLE)) else "conda-forge"
    request |= {"channel": channel, "index_cache": disk.locate_cache_folder() / "conda"}
    command = [sys.executable, "-P", str(Path(__file__).with_name("conda_worker.py"))]
    last, noise, pipe = dict[str, Any](), "", subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, errors="replace") as worker:
        assert worker.stdin and worker.stdout
        try:
            with worker.stdin:  # not on its command line, since a mirror's address may hold a password
                worker.stdin.write(json.dumps(request, default=str))
            for line in worker.stdout:
                if not line.startswith("{"):
                    noise = line
                elif "step" in (last := json.loads(line)):
                    say(last["step"])
        except BaseException:
            worker.kill()
            raise
    if worker.returncode:
        said = last.get("error") or noise or f"the installer ended with code {worker.returncode}"
        raise OSError(re.sub(r"://[^/@\s]+@", "://", said).strip()[:1500])
    return last
