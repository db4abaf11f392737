"""Where profiles and templates are looked for."""

from pathlib import Path

import sparkserve
from sparkserve import disk
from sparkserve.catalog import plugins


def shipped(name: str) -> Path:
    """In a wheel the folder lies inside the package, and in a checkout beside it."""
    package = Path(sparkserve.__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def plugin_profiles() -> list[Path]:
    found = (plugins.load("profiles", name, Path) for name in plugins.names("profiles"))
    return [folder for folder in found if folder]


def user(name: str) -> Path:
    return disk.config_folder() / name
