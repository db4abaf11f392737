"""Stand-ins for values that only running a file would give.

A stand-in is a piece of a string with no space or quote in it, so it comes whole through any splitting, and through a
second shell. It is delimited by Unicode noncharacters, which are reserved for such use.
"""

import re

_UNSET, _UNKNOWN, _END = "\ufdd0", "\ufdd1", "\ufdd2"
_STAND_IN = re.compile(f"[{_UNSET}{_UNKNOWN}]((?:[0-9a-f]{{2}})*){_END}")
_UNSET_STAND_IN = re.compile(f"{_UNSET}[0-9a-f]*{_END}")
_DELIMITER = re.compile(f"[{_UNSET}{_UNKNOWN}{_END}]")
_LONGEST_SHOWN = 60


def mark_unset(source: str) -> str:
    """Return a stand-in for a variable that nothing here sets. It counts as empty, unless a flag needs it."""
    return f"{_UNSET}{source.encode(errors='replace').hex()}{_END}"


def mark_unknown(source: str) -> str:
    """Return a stand-in for a value that is not known, such as a program's output.

    A long source is cut between words, so that no half of a secret is left.
    """
    source = " ".join(show(source).split())
    if len(source) > _LONGEST_SHOWN:
        source = f"{source[:_LONGEST_SHOWN].rpartition(' ')[0]} ..."
    return f"{_UNKNOWN}{source.encode(errors='replace').hex()}{_END}"


def is_known(text: str) -> bool:
    """Return True if the text holds no stand-in."""
    return not _DELIMITER.search(text)


def is_unset(text: str) -> bool:
    """Return True if the text is nothing but unset variables."""
    return bool(text) and not drop_unset(text)


def is_stand_in(text: str) -> bool:
    """Return True if the text is nothing but stand-ins."""
    return bool(text) and not _STAND_IN.sub("", text)


def list_stand_ins(text: str) -> list[str]:
    return [match[0] for match in _STAND_IN.finditer(text)]


def drop_unset(text: str) -> str:
    return _UNSET_STAND_IN.sub("", text)


def show(text: str) -> str:
    """Return the text with each stand-in spelled as the file wrote it."""
    return _DELIMITER.sub("", _STAND_IN.sub(lambda match: bytes.fromhex(match[1]).decode(errors="replace"), text))
