"""Emits a `docker run` line, as a script."""

from sparkserve.emit.shell import emit

__all__ = ["CONTAINER", "emit"]

CONTAINER = "docker"
