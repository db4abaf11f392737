"""Strips the prefixes that journald, Docker or a launcher put before each line of an engine's log."""

import re
from collections import Counter
from collections.abc import Sequence

from sparkserve.engines import log_lines

_KNOWN = re.compile(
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
_LONGEST_LEAD = 200
_SAMPLED_LINES = 500
_MOST_SHAPES = 8


def strip_carriers(lines: Sequence[str]) -> list[str]:
    """Return the lines without the prefixes that other programs added.

    A prefix of unknown form is learned from the lines on which the engine's own start can be seen.
    """
    lines = [_strip_known(line) for line in lines]
    sample = lines[:: len(lines) // _SAMPLED_LINES + 1]
    counts = Counter(filter(None, map(_describe_lead, sample)))
    shapes = [shape for shape, count in counts.most_common(_MOST_SHAPES) if count > 1]
    shapes.sort(key=len, reverse=True)  # so that one which begins another does not hide it
    if not shapes:
        return lines
    learned = re.compile(rf"^\s*(?:{'|'.join(shapes)})")
    return [learned.sub("", line) for line in lines]


def _strip_known(whole: str) -> str:
    line = _KNOWN.sub("", whole, count=1)
    if whole.startswith('{"log":"'):
        return _JSON_END.sub("", line).replace('\\"', '"').replace("\\u003c", "<").replace("\\u003e", ">")
    return line


def _describe_lead(line: str) -> str:
    """Return a pattern for the text before the engine's start of the line, with any numbers and spacing."""
    start, prefix = _OWN_START.search(line, 0, _LONGEST_LEAD), log_lines.PREFIX.match(line)
    if not start or (prefix and prefix[0]):
        return ""
    lead = line[: start.start()]
    words = r"\s+".join(re.sub(r"\d+", r"\\d+", re.escape(word)) for word in lead.split())
    # The spaces after it are counted, since any more are the indentation that tells code from a message.
    return words and rf"{words}\s{{0,{len(lead) - len(lead.rstrip())}}}"
