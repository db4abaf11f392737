"""Recognises wire formats in text. White space and the kind of quote never matter."""

import re
from collections.abc import Iterable

from sparkserve.core.chat import ANSWER, KEY, NAME, THOUGHT, VALUE, WireFormat

_GAP = "«[^»]*»"  # any text, with an example of it inside
_GAP_OR_WORD = "|".join((_GAP, NAME, KEY, VALUE, THOUGHT, ANSWER))


def match_call(formats: Iterable[WireFormat], call: str, template: str) -> list[WireFormat]:
    """List the formats that explain most of a template's sample call, first those that match its white space."""
    scores = [
        (_measure_match(each.example, call, anchored=not each.mark) + len(each.needs), each)
        for each in formats
        if each.mark in call and each.needs in template
    ]
    matching = [(score, each) for score, each in scores if score > len(each.needs)]
    best = max((score for score, _ in matching), default=0)
    return sorted((each for score, each in matching if score == best), key=lambda each: each.example not in call)


def match_offer(formats: Iterable[WireFormat], offer: str) -> list[WireFormat]:
    """Return the format that a prompt asks for, if any."""
    scores = [(_measure_match(prompt, offer), each) for each in formats for prompt in each.prompts]
    score, best = max(scores, key=lambda pair: pair[0], default=(0, None))
    return [best] if score and best else []


def find_formats(formats: Iterable[WireFormat], setting: str, text: str) -> list[WireFormat]:
    """List the formats whose shape is in a model's own output, the closest first."""
    # Where the prompt opened a thought, the model only ends it.
    opened = ((each, each.mark + text if each.end and each.end in text else text) for each in formats)
    scores = [
        (_measure_match(each.example, whole, anchored=not each.mark, gaps=_GAP_OR_WORD), each)
        for each, whole in opened
        if each.setting == setting and each.mark in whole
    ]
    return [each for score, each in sorted(scores, key=lambda pair: -pair[0]) if score]


def spell_example(wire_format: WireFormat) -> str:
    """Return an example of a format, as a model would write it."""
    return re.sub("[«»]", "", wire_format.example)


def _measure_match(pattern: str, text: str, *, anchored: bool = False, gaps: str = _GAP) -> int:
    """Return the length of a pattern's fixed pieces if the text has them all in order, or else 0."""
    pieces = [_squeeze(piece) for piece in re.split(gaps, pattern)]
    text, position = _squeeze(text), 0
    if anchored and not text.startswith(pieces[0]):
        return 0
    for piece in pieces:
        if (position := text.find(piece, position)) < 0:
            return 0
        position += len(piece)
    return sum(map(len, pieces))


def _squeeze(text: str) -> str:
    return "".join(text.split()).replace("'", '"')
