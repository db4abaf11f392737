"""Keeps a benchmark away from your own settings, caches and servers."""

import contextlib
import os
import tempfile
from pathlib import Path


@contextlib.contextmanager
def open_scratch():
    """A temporary folder, which holds sparkserve's own folders for this process and its children."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {f"XDG_{kind}_HOME": f"{folder}/{kind}" for kind in ("CONFIG", "CACHE", "STATE", "DATA")}
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every run would be timed compiling
        yield Path(folder)
