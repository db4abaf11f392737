"""Where profiles and templates are looked for."""

from pathlib import Path

from sparkserve import disk
from sparkserve.catalog import plugins


def locate_shipped(name: str) -> Path:
    """In a wheel the folder lies inside the package, and in a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def list_plugin_profiles() -> list[Path]:
    found = (plugins.load("profiles", name, Path) for name in plugins.list_names("profiles"))
    return [folder for folder in found if folder]


def locate_users(name: str) -> Path:
    return disk.locate_config_folder() / name
