"""The options that say what load to put on a server."""

import re
from collections.abc import Callable
from typing import Any

import click

from sparkserve.bench.sweep import MOST_STREAMS
from sparkserve.cli.parameters import combine_decorators
from sparkserve.core.errors import InputError
from sparkserve.core.units import parse_tokens

MOST_TOKENS = 2**24


class Counts(click.ParamType[tuple[int, ...]]):
    """A list of counts, such as 1,16 or 0,32K."""

    name = "counts"

    def __init__(self, least: int, most: int, several: bool) -> None:
        self.least, self.most, self.several = least, most, several

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, ...]:
        words = str(value).split(",") if self.several else [str(value)]
        if self.several and any(re.fullmatch(r"0\d+", word) for word in words):
            self.fail(f"Commas part the values, so write {str(value).replace(',', '')!r} for one.", param, ctx)
        try:
            counts = tuple(dict.fromkeys(0 if word.strip() == "0" else parse_tokens(word) for word in words))
        except InputError:
            counts = (-1,)
        if not all(self.least <= count <= self.most for count in counts):
            wanted = "whole numbers, parted by commas," if self.several else "a whole number"
            self.fail(f"{value!r} cannot be used. Give {wanted} from {self.least} to {self.most}.", param, ctx)
        return counts


def add_options(several: bool, streams: str) -> Callable[[Any], Any]:
    """Return a decorator that adds a sweep's options, as lists with `several`. `streams` words their default."""
    metavar = "N[,N...]" if several else "N"

    def counts(name: str, least: int, most: int, text: str) -> Callable[[Any], Any]:
        return click.option(name, type=Counts(least, most, several), metavar=metavar, help=text)

    repeats = click.IntRange(1 if several else 2, 1000)
    return combine_decorators(
        counts("--prompt-tokens", 1, MOST_TOKENS, "Tokens in each prompt. Without --workload, 1024."),
        counts("--output-tokens", 1, MOST_TOKENS, "Tokens in each answer. Without --workload, 512."),
        counts("--depth", 0, MOST_TOKENS, "Tokens of cached context before each prompt. Without --workload, 0."),
        counts("--streams", 1, MOST_STREAMS, f"Requests at once. By default, {streams}."),
        click.option(
            "--turns",
            type=click.IntRange(1, 1000),
            metavar="N",
            help="With --workload: requests that a stream sends in a round. By default, 3.",
        ),
        click.option("--repeats", type=repeats, metavar="N", help="Measured rounds. By default, 3."),
        click.option("--warmup", type=click.IntRange(0, 100), metavar="N", help="Short rounds first. By default, 1."),
        click.option(
            "--corpus",
            type=click.Choice(["prose", "code"]),
            help="Send plain passages of this. Without --workload, prose.",
        ),
    )


def take_sizes(values: dict[str, Any]) -> dict[str, Any]:
    """Remove a sweep's fields from a command's values, and return those that were given."""
    names = ("prompt_tokens", "output_tokens", "depth", "streams", "turns", "repeats", "warmup", "corpus")
    return {name: value for name in names if (value := values.pop(name)) is not None}
