"""Where profiles and templates are looked for."""

import functools
from pathlib import Path

from sparkserve import disk
from sparkserve.catalog import plugins


@functools.cache
def locate_shipped(name: str) -> Path:
    """Return a data folder that ships with sparkserve: inside the package in a wheel, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def list_plugin_profiles() -> list[Path]:
    found = (plugins.load("profiles", name, Path) for name in plugins.list_names("profiles"))
    return [folder for folder in found if folder]


def locate_user_folder(name: str) -> Path:
    """Return the user's own folder of profiles or templates, in the config folder."""
    return disk.locate_config_folder() / name
