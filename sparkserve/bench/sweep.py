"""What load to put on a server: the sizes to sweep, and those that each kind of work has by default."""

import itertools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from sparkserve.bench.noise import SIGN_TEST_PAIRS
from sparkserve.core.errors import InputError
from sparkserve.core.options import Workload
from sparkserve.core.units import plural

MOST_STREAMS = 1000  # each takes a thread and a file descriptor
BATCH_SCALES = (1.0, 0.5, 1.5)  # the lengths of a batch's requests, as shares of the cell's
_USUAL_SIZES: dict[Workload, dict[str, Any]] = {
    "chat": {"prompt_tokens": (128,), "output_tokens": (256,), "depth": (512,)},
    "code": {"prompt_tokens": (640,), "output_tokens": (384,), "depth": (4096,), "corpus": "code"},
    "batch": {"prompt_tokens": (1024,), "output_tokens": (256,), "streams": (64,)},
}
_USUAL_TURNS = 3


@dataclass(frozen=True)
class Cell:
    """One point of a sweep: the sizes of the requests, and how many streams send them."""

    prompt_tokens: int
    output_tokens: int
    depth: int  # tokens before the prompt, which the server has already seen
    streams: int
    workload: Workload | None = None  # with none, a stream sends one passage
    turns: int = 1  # requests that a stream sends in a round, one after another

    @property
    def is_conversation(self) -> bool:
        """Return True if each turn repeats all that was said before it."""
        return self.workload in ("chat", "code") and self.turns > 1

    @property
    def length(self) -> int:
        """Return the tokens of the longest request, with its answer."""
        times = max(BATCH_SCALES) if self.workload == "batch" else self.turns
        return self.depth + round(times * (self.prompt_tokens + self.output_tokens))

    @property
    def pool_tokens(self) -> int:
        """Return the KV tokens that all the streams hold at once. Those of a workload share their prefix."""
        return self.length * self.streams - (self.depth * (self.streams - 1) if self.workload else 0)

    @property
    def sizes(self) -> dict[str, Any]:
        """Return the cell's fields, as JSON and CSV have them."""
        return asdict(self)

    def __str__(self) -> str:
        turns = f"{plural(self.turns, f'{self.workload} request')} of " if self.workload else ""
        depth = f" at depth {self.depth:,}" if self.depth else ""
        sizes = f"{self.prompt_tokens:,} in and {self.output_tokens:,} out"
        return f"{plural(self.streams, 'stream')}, {turns}{sizes}{depth}"


@dataclass(frozen=True)
class Sweep:
    prompt_tokens: tuple[int, ...] = (1024,)
    output_tokens: tuple[int, ...] = (512,)
    depth: tuple[int, ...] = (0,)
    streams: tuple[int, ...] = (1, 16)
    repeats: int = 3
    warmup: int = 1
    corpus: str = "prose"
    workload: Workload | None = None
    turns: int = 1

    @property
    def cells(self) -> list[Cell]:
        sizes = itertools.product(self.prompt_tokens, self.output_tokens, self.depth, self.streams)
        return [Cell(*each, self.workload, self.turns) for each in sizes]


def choose_sweep(workload: Workload | None, given: Mapping[str, Any]) -> Sweep:
    """Return the workload's sweep, overridden by the fields that the user gave.

    A corpus asks for plain passages whatever the workload.
    """
    if workload and "corpus" not in given:
        return Sweep(**{"workload": workload, "turns": _USUAL_TURNS, **_USUAL_SIZES[workload], **given})
    if "turns" in given:
        raise InputError("--turns goes only with a workload's traffic.", "Add --workload, and leave out --corpus.")
    return Sweep(**given)


def spread_over_prompts(sweep: Sweep) -> Sweep:
    """Return a sweep that writes as many tokens, in enough rounds to judge a draft, whose gain differs by prompt."""
    shorter = tuple(tokens * sweep.repeats // SIGN_TEST_PAIRS for tokens in sweep.output_tokens)
    return replace(sweep, repeats=SIGN_TEST_PAIRS, output_tokens=shorter)
