"""Finds a command's project. Its sparkserve.toml is the one that is named, the nearest one, or the user's."""

import os
from pathlib import Path

from sparkserve import disk
from sparkserve.core.errors import InputError, warn
from sparkserve.core.finding import Finding
from sparkserve.core.machine import VISIBLE
from sparkserve.core.project import CONFIG_NAME, LOCK_NAME, Project

VARIABLE = "SPARKSERVE_CONFIG"


def find_current_project(named: str | None = None) -> Project:
    """Return the project of this process's folder and variables. Only the command line and the API call this."""
    return find_project(Path.cwd(), os.environ.get(VARIABLE) if named is None else named, os.environ.get(VISIBLE))


def find_project(folder: Path, named: str | None, visible_gpus: str | None) -> Project:
    """Return the project of a command that runs in `folder`. `named` is a config, or the folder that holds one."""
    config = _locate_named(named, folder) if named else _find_nearest(folder)
    return Project(folder, config, bool(named), visible_gpus)


def _locate_named(text: str, folder: Path) -> Path:
    path = Path(os.path.normpath(folder / os.path.expanduser(text)))
    if path.suffix in (".yaml", ".yml"):
        fix = "An engine's own --config goes after --. To turn it into an entry, run: sparkserve import FILE"
        raise InputError(f"{path} is YAML, and sparkserve's config is TOML.", fix)
    return path / CONFIG_NAME if os.path.isdir(path) else path


def _find_nearest(here: Path) -> Path:
    """Return the nearest config, else the user's, else the place for a new one.

    A lock with no config beside it marks a project too, since `pin` writes one. The user's config outranks that.
    """
    own = disk.locate_config_folder() / CONFIG_NAME
    has_own = os.path.lexists(own)
    names = (CONFIG_NAME,) if has_own else (CONFIG_NAME, LOCK_NAME)
    for folder in (here, *here.parents):
        found = next(filter(os.path.lexists, (folder / name for name in names)), None)
        if found and (folder == here or _is_trusted(found)):
            return folder / CONFIG_NAME
    return own if has_own else here / CONFIG_NAME


def _is_trusted(path: Path) -> bool:
    """Return True if the file is this user's, and warn if it is not.

    A config can name a program to run, and anyone can leave one in a folder such as /tmp.
    """
    users = {str(os.geteuid()), *([os.environ.get("SUDO_UID")] if os.geteuid() == 0 else [])}
    owners = {str(each.st_uid) for each in (path.lstat(), *([path.stat()] if path.exists() else []))}
    if not owners <= users:
        fix = f"If you trust it, name it with --config or {VARIABLE}: {path.with_name(CONFIG_NAME)}"
        finding = Finding("warning", "foreign-config", f"{path} belongs to another user, so it was passed over.", fix)
        warn(finding)
    return owners <= users
