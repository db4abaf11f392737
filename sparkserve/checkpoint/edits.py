"""Tells a user's edit of a cached file from a damaged download.

Model cards tell people to edit config.json or the chat template in the cache. An edit leaves a whole text, while a
failed download or a power cut leaves one that is cut short, empty or full of zeros.
"""

import ast
import json
import re
from pathlib import Path

_EDITABLE = (".json", ".jinja", ".py")
_BLOCK = re.compile(r"\{%[-+]?\s*(end)?(?:if|for|macro)\b")


def is_editable(name: str) -> bool:
    return name.endswith(_EDITABLE)


def is_whole_text(path: Path) -> bool:
    """Return True if a JSON, Jinja or Python file is complete: not cut short, empty or full of zeros.

    A typo does not make a text any less whole: that is still the user's work.
    """
    if not is_editable(path.name):
        return False
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError):
        return False
    if not text.strip() or "\0" in text:
        return False
    if path.suffix == ".json":
        return _is_whole_json(text.strip())
    return _is_whole_template(text) if path.suffix == ".jinja" else _is_whole_python(text)


def _is_whole_json(text: str) -> bool:
    if text[0] + text[-1] not in ("{}", "[]"):
        return False
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return error.pos < len(text) and not error.msg.startswith("Unterminated")
    except (RecursionError, ValueError):
        return False
    return True


def _is_whole_template(text: str) -> bool:
    tags = _BLOCK.findall(text)
    closed = tags.count("end")
    opened = len(tags) - closed
    is_last_tag_closed = max(text.rfind("{{"), text.rfind("{%")) < max(text.rfind("}}"), text.rfind("%}"))
    return is_last_tag_closed and not text.endswith("{") and closed >= opened


def _is_whole_python(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, RecursionError, MemoryError):
        return False
    return text.endswith("\n")
