"""Tells language from what a broken kernel writes, with no model and no tokenizer."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

Quality = Literal["apt", "fluent", "unclear", "loop", "gibberish"]


@dataclass(frozen=True)
class Probe:
    """A question that the smallest model can answer, in several tokens."""

    question: str
    opening: str  # for a base model to go on with
    topic: str  # the words of an answer, or of a reasoning model's thoughts about it


PROBES = (
    Probe(
        "Count from 1 to 20, with commas between the numbers.",
        "1, 2, 3, 4, 5,",
        f"count counting numbers commas {' '.join(map(str, range(1, 31)))} one two three four five six seven eight",
    ),
    Probe(
        "List the days of the week.",
        "The days of the week are Monday, Tuesday,",
        "days week monday tuesday wednesday thursday friday saturday sunday",
    ),
    Probe(
        "List the months of the year.",
        "The months of the year are January, February, March,",
        "months year january february march april may june july august september october november december",
    ),
    Probe("What is the capital of France? Answer in a sentence.", "Paris is the capital of", "capital france paris"),
    Probe(
        "Name the colors of the rainbow.",
        "The colors of the rainbow are red, orange,",
        "colors colours rainbow red orange yellow green blue indigo violet purple",
    ),
)

# The commonest words of English and of a model's thoughts, and a few of the languages that it may answer in instead.
_COMMON_WORDS = """
    a about all also an and answer any are as ask asked asking asks at be because been but by can could do does each
    first for from give had has have he help her here his how i if in into is it its just know let like list me more
    most my need no not now of ok okay on one only or other our out please process question request right s say she
    should simple so some sure than that the their them then there these they think thinking this time to up us use
    user want wants was we well were what when which who will with would yes you your analyze analysis
    le la les de des du et est un une que der die das und ist sind ein el los las y es son en il di e o os
    и в на не что это
"""
_COMMON = frozenset(_COMMON_WORDS.split()) | frozenset("的是了我一在不有用户要这个好问から、。，のはをにです이는을다")  # noqa: RUF001
_WORD = re.compile(r"[\u3000-\u30ff\u4e00-\u9fff\uac00-\ud7af\uff0c]|\d+|[^\W\d_\u3040-\u30ff\u4e00-\u9fff]+")
_MARKUP = re.compile(r"</?think>|<\|\w+\|>")
_ONE_SCRIPT = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK"}
_LONG_ENOUGH = 16  # characters, to call anything gibberish


def judge_text(text: str, probe: Probe, *, ran_out: bool) -> Quality:
    """Return the quality of an answer to a probe.

    `ran_out` says that the model used every token that it was allowed.
    """
    text = _MARKUP.sub(" ", text[:2000]).strip()
    words, topic = _WORD.findall(text.lower()), set(probe.topic.split())
    if ran_out and len(words) <= 1:  # NaN logits choose token 0, which is often one that prints nothing
        return "gibberish"
    if len(text) < _LONG_ENOUGH:
        return "apt" if topic & set(words) else "unclear"
    head, unit = _find_repetition(text)
    if unit:
        # A sentence that comes round again is a weak model. One token for ever, from the start, is a broken one.
        said = _WORD.findall(f"{head} {unit}".lower())
        is_phrase = len(set(said)) >= 3 and _measure_known_share(said, topic) >= 0.3
        return "loop" if is_phrase else "gibberish"
    # A fault in CUDA graphs spares the first token, so that one proves nothing.
    share, later = _measure_known_share(words[1:], topic), set(words[1:])
    if _looks_random(text) or share < 0.12:
        return "gibberish"
    if share < 0.3 or len(later) < len(words) / 3:
        return "unclear"
    return "apt" if topic & later else "fluent"


def begins_well(text: str, probe: Probe) -> bool:
    """Return True if the answer's first word is a common one or on the probe's topic."""
    return _measure_known_share(_WORD.findall(text[:12].lower())[:1], set(probe.topic.split())) > 0


def _measure_known_share(words: list[str], topic: set[str]) -> float:
    return sum(word in _COMMON or word in topic for word in words) / max(len(words), 1)


def _find_repetition(text: str) -> tuple[str, str]:
    """Return the text before a repeating piece, and that piece, which is "" if there is none.

    It must repeat to the end, three times or more and over half the text.
    """
    for length in range(1, len(text) // 3 + 1):
        start = len(text) - length
        while start and text[start - 1] == text[start - 1 + length]:
            start -= 1
        if len(text) - start >= max(3 * length, len(text) / 2):
            return text[:start], text[start : start + length]
    return text, ""


def _looks_random(text: str) -> bool:
    """Return True if the text mixes writing systems or has split characters, as random tokens do."""
    names = (unicodedata.name(letter, "?").partition(" ")[0] for letter in text if letter.isalpha())
    return len({_ONE_SCRIPT.get(name, name) for name in names}) >= 3 or text.count("\ufffd") >= 3
