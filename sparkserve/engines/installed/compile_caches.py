"""The folders in which vLLM keeps a compiled model, one for each model, release and set of settings.

Triton's, FlashInfer's and SGLang's caches are shared by all models, so no part of them is one start's own.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

_NAME = re.compile(r"[0-9a-f]{10,64}")
_PLACES = ("torch_compile_cache", "torch_compile_cache/torch_aot_compile")  # compilation/backends.py, decorators.py


def list_folders(env: Mapping[str, str]) -> set[Path]:
    """List the compile-cache folders that exist now for an engine with these variables."""
    default = Path(env.get("XDG_CACHE_HOME") or Path(env.get("HOME") or "~", ".cache"), "vllm")
    root = Path(os.path.expanduser(env.get("VLLM_CACHE_ROOT") or default)).absolute()
    return {path for place in _PLACES for path in root.glob(f"{place}/*") if _NAME.fullmatch(path.name)}


def find_named(log: str) -> set[str]:
    """Return the names of the compile-cache folders that a log says were written or read."""
    return set(re.findall(rf"/(?:{'|'.join(_PLACES)})/({_NAME.pattern})/", log))
