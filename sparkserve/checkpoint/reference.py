"""Parses a MODEL argument into a local folder or a Hub repo."""

import os
import re
from pathlib import Path

from msgspec import Struct

from sparkserve.core.errors import InputError

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(rf"(?P<repo>(?:{_PART}/)?{_PART})(?:@(?P<revision>\w[\w./+-]*))?", re.ASCII)
_PAGE = re.compile(r"https://(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)(?:/tree/([^/?#]+))?/?")


class Repo(Struct, frozen=True):
    id: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id

    def is_at(self, commit: str) -> bool:
        """Return True if the revision is this commit or its first digits, and so cannot move."""
        return len(self.revision or "") >= 4 and commit.startswith(str(self.revision))


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def parse(text: str, base: Path) -> Path | Repo:
    """Return the folder or the Hub repo that a MODEL argument names.

    A folder that exists wins over a repo of the same name. Relative paths start from `base`.
    """
    path = Path(os.path.normpath(base / os.path.expanduser(text)))
    if text and os.path.isdir(path):
        return path
    if text.lower().endswith(".gguf"):
        raise explain_gguf(text)
    if os.path.isfile(path):
        raise InputError(f"{text} is a file, and a model is a folder.", f"Give the folder that holds it: {path.parent}")
    if page := _PAGE.fullmatch(text):
        text = "@".join(filter(None, page.groups()))
    match = _REPO.fullmatch(text)
    if match and ".." not in text and "--" not in match["repo"]:
        return Repo(match["repo"], match["revision"])
    raise InputError(
        f"{text!r} is neither a folder nor a repo id.",
        "Give a folder that holds config.json, org/name, or org/name@revision.",
        code="no-such-model",
    )


def explain_gguf(name: str) -> InputError:
    return InputError(
        f"{name} has only GGUF weights, which are made for llama.cpp.",
        "Serve it with llama.cpp or Ollama, or use a safetensors build of the model (BF16, FP8, NVFP4 or AWQ).",
        code="gguf",
    )
