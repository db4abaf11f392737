"""Turns a log of any size into blocks of plain records: no colours, prefixes or wrapping, and few repeats."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

COLOUR = re.compile(r"(?:\x1b|#033|\\u001b)\[[0-9;?]{0,40}[A-Za-z]")
WARNED = "\x01"  # begins a record that the engine logged as a warning, and so lived through
CHATTER = "\x02"  # begins one that it logged as information

_BLOCK_BYTES = 2**19
_OVERLAP_BYTES = 2**13  # so that a message on the edge of a block is whole in the next
_VARYING = b"0123456789abcdef"  # counts, times and request ids
_SHORTEST_WRAP = 30
# What carries a log. These stand on every line, the rest of a wrapped one too.
_CARRIER = re.compile(
    r"""(?: \d{4}-\d\d-\d\dT[\d:.,]+(?:Z|[+-][\d:]+)?\ (?:std(?:out|err)\ [FP]\ )?  # docker -t, CRI, journald
          | [A-Z][a-z]{2}\ [ \d]\d\ [\d:.]{8,15}\                                   # journald, syslog
          | [\w.-]{1,64}\ [\w.@()-]{1,64}\[\d+\]:\ ?                                # their host and unit
          | [\w.-]{1,64}\ +\|\ ?                                                    # docker compose
          | \[pod/[^\]]{1,200}\]\                                                   # kubectl
          | \{"log":"
        ){0,4}""",
    re.VERBOSE,
)
_JSON_END = re.compile(r'(?:\\r)?(?:\\n)?","stream":"std.*')
_ENGINE = re.compile(
    r"""(?: \([\w:-]{1,64}\ pid=\d+[^)]{0,40}\)\ ?
          | \[rank\d+\]:\ ?
          | (?P<level>ERROR|WARNING|INFO|DEBUG|CRITICAL)(?:\ [\d-]+\ [\d:.]+\ \[[^\]]{0,80}\]\ ?|:\ *|\ )
          | \[\d{4}-\d\d-\d\d\ [^\]]{1,60}\]\ ?
        ){0,6}""",
    re.VERBOSE,
)
_OPENING = re.compile(r"""\s*(?:[\w.]{0,120}(?:Error|Exception|Warning)\b|Traceback|File\ "|sparkserve:|$)""")


@dataclass(frozen=True)
class Block:
    """One record a line. A line may have been wrapped between words or inside one, so both readings are kept."""

    spaced: str
    glued: str


def blocks(stream: BinaryIO) -> Iterator[Block]:
    carried = b""
    for piece in _utf8(stream):
        text = carried + piece
        carried = text[-_OVERLAP_BYTES:]
        carried = carried.partition(b"\n")[2] or carried
        yield _unwrapped(COLOUR.sub("", b"\n".join(_distinct(text)).decode(errors="replace")).split("\n"))


def _utf8(stream: BinaryIO) -> Iterator[bytes]:
    """Pieces that end with a line, where lines are of a sane length."""
    piece = stream.read(_BLOCK_BYTES)
    wide = codecs.getincrementaldecoder("utf-16")("replace") if piece[:2] in (b"\xff\xfe", b"\xfe\xff") else None
    piece = piece.removeprefix(codecs.BOM_UTF8)
    while piece:
        yield wide.decode(piece).encode() if wide else piece + stream.readline(_OVERLAP_BYTES)
        piece = stream.read(_BLOCK_BYTES)


def _distinct(text: bytes) -> list[bytes]:
    """Of the many lines that differ only in their numbers, the first and the last. This is what makes it quick."""
    lines = text.splitlines()
    if len(text) < _BLOCK_BYTES:
        return lines
    shapes = text.translate(None, _VARYING).splitlines()
    if len(shapes) != len(lines):
        shapes = [line.translate(None, _VARYING) for line in lines]
    numbers = range(len(lines))
    last, first = dict(zip(shapes, numbers, strict=True)), dict(zip(shapes[::-1], numbers[::-1], strict=True))
    return [lines[number] for number in sorted({*first.values(), *last.values()})]


def _unwrapped(lines: list[str]) -> Block:
    records: list[list[str]] = []
    before = ""
    for whole in lines:
        line = whole[_end(_CARRIER, whole) :]
        if whole.startswith('{"log":"'):
            line = _JSON_END.sub("", line).replace('\\"', '"').replace("\\u003c", "<").replace("\\u003e", ">")
        prefix = _ENGINE.match(line)
        assert prefix
        text = line[prefix.end() :]
        # A validation error gives its detail on the next line.
        detail = " validation error" in before and text.startswith(" ")
        if records and (detail or (not prefix[0] and len(before) >= _SHORTEST_WRAP and not _OPENING.match(line))):
            records[-1].append(text)
        else:
            records.append([{"WARNING": WARNED, "INFO": CHATTER, "DEBUG": CHATTER}.get(prefix["level"], "") + text])
        before = whole
    return Block(*("\n".join(joint.join(parts) for parts in records) for joint in (" ", "")))


def _end(pattern: re.Pattern[str], line: str) -> int:
    match = pattern.match(line)
    return match.end() if match else 0
