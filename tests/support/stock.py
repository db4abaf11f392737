"""Engines that pass for sparkserve's own installs, and a look at all that is in a folder."""

import os
from pathlib import Path

from sparkserve.engines.installed import find
from support import engines


def install_own(version, engine="vllm"):
    folder = engines.environment(find.locate_own_folder() / f"{engine}-{version.partition('+')[0]}", engine, version)
    with (folder / "pyvenv.cfg").open("a") as file:
        file.write("relocatable = true\n")
    return folder


def survey(*folders):
    """Each file's bytes and each link's target. Empty lock files do not count."""
    paths = (Path(parent, name) for top in folders for parent, _, names in os.walk(top) for name in names)
    return {p: p.readlink() if p.is_symlink() else p.read_bytes() for p in paths if ".locks" not in p.parts}
