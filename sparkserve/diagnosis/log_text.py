"""Turns a log of any size into blocks of plain records: no colours, prefixes or wrapping, and few repeats."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple

from sparkserve.engines import log_lines

# A log that was pasted shows the escape character in some other way, or has lost it.
COLOUR = re.compile(r"(?:\x1b|#033|\\u001b|\\x1b|\^\[|\ufffd|␛)\[[0-9;?]{0,40}[A-Za-z]|\[\d\d?(?:;\d{1,3}){0,4}m")
HARMLESS_LEVELS = ("WARNING", "INFO", "DEBUG")

LONGEST_LINE = 2**21  # of a longer one, only this much and its end are read

_BLOCK_BYTES = 2**19
_OVERLAP_BYTES = 2**13  # so that a message on the edge of a block is whole in the next
_VARYING = b"0123456789abcdef"  # counts, times and request ids
_SHORTEST_WRAP = 30
_OPENING = re.compile(
    r"""\s*(?:[\w.]{0,120}(?:Error|Exception|Warning)\b|(?:\w+\.)+[A-Z]\w+:|Traceback|File\ "|sparkserve:
        |(?:Killed|Aborted|Segmentation\ fault|Illegal\ instruction)(?:\ +\(core\ dumped\))?$  # from the shell
        |\S{1,200}:\ line\ \d+:\ |\S{1,200}\.service:\                                       # a script, systemd
        |During\ handling|The\ above\ exception|Process\ [\w:-]+:$|$|(?:warning|error|CUDA\ error):|"""
    + f"{log_lines.GGML_ENTRY})",
    re.VERBOSE,
)
# For a traceback that lost its indentation when it was pasted.
_CODE = re.compile(
    r"(?:raise|return|assert|await|async|with|for|if|from|import|yield)\b|[\w.\[\], ]+ = |[\w.]+\(|[\^~ ]+$"
)
# What journald, Docker and the like put before each line.
_KNOWN_PREFIXES = re.compile(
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
_OWN_START = re.compile(rf'{log_lines.ENTRY}|(?:  )?File "')
_LONGEST_PREFIX = 200
_SAMPLED_LINES = 500
_MOST_SHAPES = 8


class _Part(NamedTuple):
    text: str
    length: int  # of the line as it was in the log


@dataclass(slots=True)
class LogLine:
    """One line as its program wrote it."""

    parts: list[_Part]
    process: str  # empty where the line does not say
    level: str
    is_dated: bool  # it begins an entry, in a log whose further lines have no prefix
    source: str = ""  # of a traceback's frame: the code that it quotes


@dataclass(frozen=True)
class Block:
    """One record a line. A line may have been wrapped between words or inside one, so both readings are kept."""

    spaced: str
    glued: str
    records: list[LogLine]
    follows_gap: bool = False  # the middle of a very long line was skipped before it


def read_blocks(stream: BinaryIO) -> Iterator[Block]:
    carried = b""
    for piece, follows_gap in _shorten_long_lines(_read_as_utf8(stream)):
        text = carried + piece
        carried = text[-_OVERLAP_BYTES:]
        carried = carried.partition(b"\n")[2] or carried
        lines = COLOUR.sub("", b"\n".join(_drop_repeats(text)).decode(errors="replace")).split("\n")
        yield replace(_unwrap_lines([_strip_line_end(line) for line in lines]), follows_gap=follows_gap)


def _shorten_long_lines(pieces: Iterator[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yield the pieces without the middle of any line over the limit, each with True if a gap comes before it."""
    unbroken, held, is_gap = 0, b"", False
    for piece in pieces:
        unbroken = 0 if b"\n" in piece or b"\r" in piece else unbroken + len(piece)
        if unbroken > LONGEST_LINE + _BLOCK_BYTES:
            held, is_gap = held[-_BLOCK_BYTES:] + piece, is_gap or len(held) > _BLOCK_BYTES
        else:
            yield held + piece, is_gap
            held, is_gap = b"", False
    if held:
        yield held, is_gap


def _read_as_utf8(stream: BinaryIO) -> Iterator[bytes]:
    """Yield the log as pieces of UTF-8 that end at a line end, where lines are of a sane length."""
    piece = stream.read(_BLOCK_BYTES)
    wide = codecs.getincrementaldecoder("utf-16")("replace") if piece[:2] in (b"\xff\xfe", b"\xfe\xff") else None
    piece = piece.removeprefix(codecs.BOM_UTF8)
    while piece:
        yield wide.decode(piece).encode() if wide else piece + stream.readline(_OVERLAP_BYTES)
        piece = stream.read(_BLOCK_BYTES)


def _drop_repeats(text: bytes) -> list[bytes]:
    """Return the lines, keeping only the first and last of those that differ only in numbers.

    This is what makes a large log quick to read.
    """
    lines = text.splitlines()
    if len(text) < _BLOCK_BYTES:
        return lines
    shapes = text.translate(None, _VARYING).splitlines()
    if len(shapes) != len(lines):
        shapes = [line.translate(None, _VARYING) for line in lines]
    numbers = range(len(lines))
    last, first = dict(zip(shapes, numbers, strict=True)), dict(zip(shapes[::-1], numbers[::-1], strict=True))
    return [lines[number] for number in sorted({*first.values(), *last.values()})]


def _strip_line_end(line: str) -> str:
    """Drop the right side of a terminal's box, or a carriage return that an editor spelled out."""
    return line[:-1].rstrip() if line.endswith("│") else line.removesuffix("^M")


def _unwrap_lines(lines: list[str]) -> Block:
    """Return the lines as a block of records, with prefixes stripped and wrapped lines joined."""
    records: list[LogLine] = []
    frames: dict[str, LogLine] = {}  # by process, the frame whose code may follow
    width = max((len(line) for line in lines), default=0)
    before = worker = ""
    for whole, line in zip(lines, _strip_prefixes(lines), strict=True):
        prefix = log_lines.PREFIX.match(line)
        assert prefix
        text = line[prefix.end() :]
        worker = prefix["worker"] if prefix["date"] else worker
        process = prefix["process"] or prefix["rank"] or worker
        # The code in a traceback quotes messages that were never raised, so it is kept apart.
        if (frame := frames.pop(process, None)) and _is_code(text):
            frame.source, frames[process] = frame.source or text.strip(), frame
            continue
        if frame and text.strip() == "AssertionError" and frame.source:
            text = f"AssertionError: {frame.source}"
        is_detail = " validation error" in before and text.startswith(" ")
        if is_detail or (not prefix[0] and records and _is_continued(records[-1], before, line, width)):
            records[-1].parts.append(_Part(text, len(whole)))
        else:
            level = prefix["level"] or log_lines.LEVELS.get(prefix["letter"], "")
            records.append(LogLine([_Part(text, len(whole))], process, level, bool(prefix["date"])))
            if text.lstrip().startswith('File "'):
                frames[process] = records[-1]
        before = whole
    spaced = "\n".join(_join_parts(record.parts, width) for record in records)
    return Block(spaced, "\n".join("".join(part.text for part in record.parts) for record in records), records)


def _is_code(text: str) -> bool:
    return (text.startswith("    ") or bool(_CODE.match(text.lstrip()))) and not text.lstrip().startswith('File "')


def _is_continued(record: LogLine, before: str, line: str, width: int) -> bool:
    """Return True if `line` is the wrapped rest of the line before it."""
    if len(before) < _SHORTEST_WRAP or before.endswith("call last):") or _OPENING.match(line):
        return False
    # A compiler's or the shell's last words must not pass for the rest of a harmless line.
    is_harmless = record.is_dated or record.level in HARMLESS_LEVELS
    return not is_harmless or len(before) + len(line.split(maxsplit=1)[0]) >= width


def _join_parts(parts: list[_Part], width: int) -> str:
    """Join the parts of a wrapped line.

    A terminal fills each line to its width, but for a space at the end; other wrapping is between words.
    """
    is_terminal = all(part.length >= width - 1 for part in parts[:-1])
    texts = (part.text if is_terminal and part.length == width else f"{part.text} " for part in parts[:-1])
    return "".join(texts) + parts[-1].text


def _strip_prefixes(lines: Sequence[str]) -> list[str]:
    """Return the lines without the prefixes that other programs added.

    A prefix of unknown form is learned from the lines on which the engine's own start can be seen.
    """
    lines = [_strip_known_prefixes(line) for line in lines]
    sample = lines[:: len(lines) // _SAMPLED_LINES + 1]
    counts = Counter(filter(None, map(_describe_prefix, sample)))
    shapes = [shape for shape, count in counts.most_common(_MOST_SHAPES) if count > 1]
    shapes.sort(key=len, reverse=True)  # so that one which begins another does not hide it
    if not shapes:
        return lines
    learned = re.compile(rf"^\s*(?:{'|'.join(shapes)})")
    return [learned.sub("", line) for line in lines]


def _strip_known_prefixes(whole: str) -> str:
    line = _KNOWN_PREFIXES.sub("", whole, count=1)
    if whole.startswith('{"log":"'):
        return _JSON_END.sub("", line).replace('\\"', '"').replace("\\u003c", "<").replace("\\u003e", ">")
    return line


def _describe_prefix(line: str) -> str:
    """Return a pattern for the text before the engine's start of the line, with any numbers and spacing."""
    start, prefix = _OWN_START.search(line, 0, _LONGEST_PREFIX), log_lines.PREFIX.match(line)
    if not start or (prefix and prefix[0]):
        return ""
    lead = line[: start.start()]
    words = r"\s+".join(re.sub(r"\d+", r"\\d+", re.escape(word)) for word in lead.split())
    # The spaces after it are counted, since any more are the indentation that tells code from a message.
    return words and rf"{words}\s{{0,{len(lead) - len(lead.rstrip())}}}"
