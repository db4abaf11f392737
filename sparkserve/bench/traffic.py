"""The requests of each kind of work. No prompt is sent twice, since a draft that remembers answers would copy them."""

import functools
import random
import re
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.bench import prompts
from sparkserve.bench.endpoint import Endpoint, Timing
from sparkserve.bench.sweep import BATCH_SCALES, Cell

_ASKS = {
    "chat": (
        "I read the notes above and got lost. Talk me through them, with an everyday comparison.",
        "Here is more of it. Why might it have been designed that way? Argue both sides.",
        "What mistakes would a beginner make with this? Tell it as a story.",
        "Write a few questions to test me on this, and explain each answer.",
    ),
    "code": (
        "Add a docstring to each function above. Reply with the whole file.",
        "Add type annotations to the code above. Reply with the whole file.",
        "Give the local variables above clearer names. Reply with the whole file.",
        "Make each function above check its arguments first. Reply with the whole file.",
    ),
    "batch": (
        "Write a detailed review of the text above for an editor.",
        "Turn the text above into a lesson plan with exercises.",
        "Write a list of frequently asked questions about the text above, with answers.",
    ),
}
_OPENINGS = {
    "chat": "You are a patient tutor. This is what the student has read so far:",
    "code": "You are a coding agent. These are the project's other files:",
    "batch": "Use this as background:",
}
_TEMPERATURES = {"chat": 0.7, "code": 0, "batch": 0.7}  # greedy prose runs into loops, which flatter a draft
_ASK_TOKENS = 20
_MOST_CHARACTERS_A_TOKEN = 8
_FUNCTION = re.compile(r"^( *)def .+:\n(?:\1 .*\n)+(?=\n\1?\S)", re.MULTILINE)
COPIED_RUN = 4  # words or signs


@dataclass(frozen=True)
class Turn:
    text: str
    output_tokens: int
    temperature: float = 0


@dataclass(frozen=True)
class Session:
    """What one stream sends in a round."""

    prefix: str  # the server has seen it
    turns: tuple[Turn, ...]
    is_conversation: bool = False

    def send(self, endpoint: Endpoint) -> list[Timing]:
        """Send the session's turns one after another, and return their timings."""
        timings: list[Timing] = []
        said: list[str] = []
        for turn in self.turns:
            said = [*said, turn.text] if said and self.is_conversation else [self.prefix + turn.text]
            timing = endpoint.complete(said, turn.output_tokens, turn.temperature)
            history = timings[-1].prompt_tokens + timings[-1].output_tokens if len(said) > 1 else None
            timings.append(replace(timing, history_tokens=history))
            said.append(timing.answer)
        return timings

    def shorten(self, tokens: int) -> "Session":
        turns = (replace(turn, output_tokens=min(turn.output_tokens, tokens)) for turn in self.turns)
        return replace(self, turns=tuple(turns))


def write_rounds(writer: prompts.Writer, cell: Cell, first: int, deck: "Deck") -> Iterator[list[Session]]:
    """Yield a session for each stream, round after round. Warm-up rounds have numbers below zero."""
    return _write_work(writer, cell, cell.workload, deck) if cell.workload else _write_passages(writer, cell, first)


def _write_passages(writer: prompts.Writer, cell: Cell, number: int) -> Iterator[list[Session]]:
    """Yield rounds in which each stream sends one plain passage."""
    streams = range(cell.streams)
    prefixes = [writer.write_passage(cell.depth, ("depth", each)) + "\n\n" if cell.depth else "" for each in streams]
    while True:
        texts = [writer.write_prompt(cell.prompt_tokens, (number, stream)) for stream in streams]
        yield [Session(each, (Turn(text, cell.output_tokens),)) for each, text in zip(prefixes, texts, strict=True)]
        number += 1


def _write_work(writer: prompts.Writer, cell: Cell, work: str, deck: "Deck") -> Iterator[list[Session]]:
    """Yield rounds of a workload's requests: chat, code or batch."""

    def write_text(tokens: int) -> str:
        return writer.cut(deck.deal(tokens * _MOST_CHARACTERS_A_TOKEN), tokens)

    def write_turn(position: int) -> Turn:
        scale = BATCH_SCALES[position % len(BATCH_SCALES)] if work == "batch" else 1
        text = write_text(max(round(cell.prompt_tokens * scale) - _ASK_TOKENS, 1))
        quoted = f"```python\n{text}\n```" if work == "code" else text
        return Turn(
            f"{quoted}\n\n{deck.choose(_ASKS[work])}", max(round(cell.output_tokens * scale), 1), _TEMPERATURES[work]
        )

    def write_session(stream: int) -> Session:
        turns = tuple(write_turn(stream + turn) for turn in range(cell.turns))
        return Session(prefix, turns, cell.is_conversation)

    prefix = f"{_OPENINGS[work]}\n\n{write_text(cell.depth)}\n\n" if cell.depth else ""
    while True:
        yield [write_session(stream) for stream in range(cell.streams)]


class Deck:
    """Deals a corpus in shuffled pieces, and none again until all are out. The same seed deals the same texts."""

    def __init__(self, corpus: str, seed: int) -> None:
        self._corpus, self._random = corpus, random.Random(seed)
        self._left: list[str] = []

    def deal(self, characters: int) -> str:
        """Return a numbered text of at least this many characters, from unused pieces."""
        # The number keeps a piece that comes round again out of the prefix cache.
        text = f"# {self._random.randrange(10**8):08}"
        while len(text) < characters:
            text += "\n\n" + self.draw()
        return text

    def draw(self) -> str:
        """Return the next piece, and shuffle again when all are used."""
        if not self._left:
            pieces = list_functions() if self._corpus == "code" else prompts.load_corpus("prose").split("\n\n")
            self._left = self._random.sample(pieces, len(pieces))
        return self._left.pop()

    def choose(self, choices: Sequence[str]) -> str:
        return self._random.choice(choices)


@functools.cache
def list_functions() -> list[str]:
    """List the source of some thousands of functions from Python's own library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    found = (each[0] for file in files for each in _FUNCTION.finditer(file.read_text("utf-8", "replace")))
    return list(dict.fromkeys(textwrap.dedent(each).rstrip() for each in found if 120 < len(each) < 1200))


def measure_copied_share(pairs: Iterable[tuple[str, str]]) -> float | None:
    """Return the share of the answers' words and signs that lie in runs which their prompts have too."""
    copied = total = 0
    for prompt, answer in pairs:
        known, words = set(list_runs(split_words(prompt))), split_words(answer)
        starts = (start for start, run in enumerate(list_runs(words)) if run in known)
        copied += len({start + step for start in starts for step in range(COPIED_RUN)})
        total += len(words)
    return copied / total if total else None


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text)


def list_runs(words: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield each run of COPIED_RUN words in a row."""
    return zip(*(words[start:] for start in range(COPIED_RUN)), strict=False)
