"""Where an engine finds the middleware that checks its API key, and an emitted command its guard."""

import os
from collections.abc import Mapping
from pathlib import Path

from sparkserve import disk

NAME = "sparkserve_key.RequireKey"
PATH_VARIABLE = "PYTHONPATH"

_SOURCE = Path(__file__).with_name("sparkserve_key.py")
_FOLDER = "middleware"


def locate_folder() -> Path:
    """Return the folder of the engines' copy. It lies outside the package, so it outlasts an upgrade."""
    return disk.locate_data_folder() / _FOLDER


def install(script: Path = _SOURCE) -> Path:
    """Return the engines' copy of the middleware or of another script, and write it unless it is up to date."""
    copy, source = locate_folder() / script.name, script.read_bytes()
    if not (copy.exists() and copy.read_bytes() == source):
        disk.write(copy, source, 0o644)
    return copy


def read_files() -> dict[str, str]:
    """Return the texts of the middleware's folder by file name, for a target that carries its own copy."""
    return {_SOURCE.name: _SOURCE.read_text(encoding="utf-8")}


def is_folder(path: str) -> bool:
    """Return True if a path is the middleware's folder, for any user on any machine."""
    return path.endswith(f"/sparkserve/{_FOLDER}")


def remove_from_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without the middleware's folder, which sparkserve puts first on PYTHONPATH."""
    first, _, rest = env.get(PATH_VARIABLE, "").partition(os.pathsep)
    if not is_folder(first):
        return dict(env)
    others = {name: value for name, value in env.items() if name != PATH_VARIABLE}
    return others | {PATH_VARIABLE: rest} if rest else others
