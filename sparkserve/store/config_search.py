"""Which sparkserve.toml is in force: the one that is named, the nearest one, or the user's."""

import os
from pathlib import Path

from sparkserve import disk
from sparkserve.core.errors import InputError, warn
from sparkserve.core.finding import Finding

NAME = "sparkserve.toml"
LOCK_NAME = "sparkserve.lock"
VARIABLE = "SPARKSERVE_CONFIG"


def find_named() -> Path | None:
    """A folder stands for the sparkserve.toml in it."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    path = Path(os.path.abspath(os.path.expanduser(text)))  # abspath keeps links
    if path.suffix in (".yaml", ".yml"):
        fix = "An engine's own --config goes after --. To turn it into an entry, run: sparkserve import FILE"
        raise InputError(f"{path} is YAML, and sparkserve's config is TOML.", fix)
    return path / NAME if os.path.isdir(path) else path


def find_nearest() -> Path:
    """With none anywhere, the place for a new one.

    A lock with no config beside it marks a project too, since `pin` writes one. The user's config outranks that.
    """
    here, own = Path.cwd(), disk.locate_config_folder() / NAME
    has_own = os.path.lexists(own)
    names = (NAME,) if has_own else (NAME, LOCK_NAME)
    for folder in (here, *here.parents):
        found = next(filter(os.path.lexists, (folder / name for name in names)), None)
        if found and (folder == here or _is_trusted(found)):
            return folder / NAME
    return own if has_own else here / NAME


def _is_trusted(path: Path) -> bool:
    """A config can name a program to run, and anyone can leave one in a folder such as /tmp."""
    users = {str(os.geteuid()), *([os.environ.get("SUDO_UID")] if os.geteuid() == 0 else [])}
    owners = {str(each.st_uid) for each in (path.lstat(), *([path.stat()] if path.exists() else []))}
    if not owners <= users:
        fix = f"If you trust it, name it with --config or {VARIABLE}: {path.with_name(NAME)}"
        finding = Finding("warning", "foreign-config", f"{path} belongs to another user, so it was passed over.", fix)
        warn(finding)
    return owners <= users
