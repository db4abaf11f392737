"""Serve a large model with vLLM, SGLang or llama.cpp in one command. The public API is what `__all__` lists."""

from typing import TYPE_CHECKING, Any

from sparkserve.core.version import __version__

if TYPE_CHECKING:
    from sparkserve.api import Check, Plan, RunningServer, SparkserveError, check, plan, up

__all__ = ["Check", "Plan", "RunningServer", "SparkserveError", "__version__", "check", "plan", "up"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'sparkserve' has no attribute {name!r}")
    return getattr(__import__("sparkserve.api").api, name)  # on first use, so that the command starts quickly
