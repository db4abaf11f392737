"""A sparkserve.toml whose entries all run on one engine."""

from pathlib import Path

import tomlkit


def write_entries(engine, folder, **entries):
    models = {name: {"model": str(folder), **entry} for name, entry in entries.items()}
    Path("sparkserve.toml").write_text(tomlkit.dumps({"defaults": {"engine_path": str(engine)}, "models": models}))
