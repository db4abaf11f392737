"""Parses a MODEL argument into a local folder or GGUF file, or a Hub repo."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from sparkserve.checkpoint import gguf_folders, gguf_names
from sparkserve.core.errors import InputError

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(
    rf"(?P<repo>(?:{_PART}/)?{_PART})(?::(?P<quant>\w[\w./+-]{{0,199}}))?(?:@(?P<revision>\w[\w./+-]*))?", re.ASCII
)
_PAGE = re.compile(
    r"(?:https://)?(?:huggingface\.co|hf\.co)/(?P<repo>[^/]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]+?))?)?/?"
    r"(?:\?(?:show_file_info=(?P<shown>[^&#]+))?[^#]*)?"
)


class Repo(Struct, frozen=True):
    id: str
    revision: str | None = None
    quant: str | None = None  # which of its GGUF builds

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def name(self) -> str:
        return f"{self.id}:{self.quant}" if self.quant else self.id

    def at(self, revision: str | None) -> "Repo":
        """Return the same repo and quant at another revision."""
        return Repo(self.id, revision, self.quant)

    def is_at(self, commit: str) -> bool:
        """Return True if the revision is this commit or its first digits, and so cannot move."""
        return len(self.revision or "") >= 4 and commit.startswith(str(self.revision))


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def split_name(text: str) -> Repo:
    """Split org/name[:QUANT][@revision], as a pin's key holds it, without looking at the disk."""
    name, _, revision = text.partition("@")
    repo, _, quant = name.partition(":")
    return Repo(repo, revision or None, gguf_names.spell_tag(quant) or None)


def parse(text: str, base: Path) -> Path | Repo:
    """Return the folder, the GGUF file or the Hub repo that a MODEL argument names.

    A path that exists wins over a repo of the same name. Relative paths start from `base`.
    """
    path = _locate(text, base)
    if text and (os.path.isdir(path) or (gguf_names.is_gguf(text) and os.path.isfile(path))):
        return path
    if os.path.isfile(path):
        fix = f"Give the folder that holds it: {path.parent}"
        raise InputError(f"{text} is a file, and a model is a folder or a .gguf file.", fix)
    place, _, quant = text.rpartition(":")
    if place and quant and os.path.isdir(folder := _locate(place, base)):
        if quant.upper() == gguf_names.ANY_QUANT:
            return folder
        return gguf_folders.read_folder(folder, gguf_names.spell_tag(quant)).path
    if page := _PAGE.fullmatch(text):
        text = _name_page(page) or text
    if gguf_names.is_gguf(text) and ":" not in text and (text.count("/") != 1 or os.path.isdir(path.parent)):
        fix = "Correct the path. For a file on the Hub, give org/name:QUANT or the address of its page."
        raise InputError(f"There is no file {path}.", fix, code="no-such-model")
    match = _REPO.fullmatch(text)
    if match and ".." not in text and "--" not in match["repo"]:
        return split_name(text)
    raise InputError(
        f"{text!r} is neither a folder nor a repo id.",
        "Give a folder that holds config.json, a .gguf file, or org/name[:QUANT][@revision].",
        code="no-such-model",
    )


def _locate(text: str, base: Path) -> Path:
    return Path(os.path.normpath(base / os.path.expanduser(text)))


def _name_page(page: re.Match[str]) -> str | None:
    """Return the name for a Hub page: a repo's, a GGUF file's, or that of a folder named for a quant."""
    path = unquote(page["shown"] or page["path"] or "")
    if path and not (gguf_names.is_gguf(path) or gguf_names.read_quant(path)):
        return None
    tag = gguf_names.spell_tag(path) if gguf_names.is_gguf(path) else gguf_names.read_quant(path)
    revision = unquote(page["revision"] or "")
    return page["repo"] + (f":{tag}" if tag else "") + (f"@{revision}" if revision else "")
