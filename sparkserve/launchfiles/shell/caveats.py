"""Caveats on the lines of a launch file: what a reader assumed there, or what damage it mended."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from sparkserve.core.finding import Finding, Level
from sparkserve.launchfiles.shell import unknowns

# A `success` is the guess that a program works. An `assumption` holds on this machine, but may not on another.
# What is `missing` could not be read, so the server may have flags or variables that are not seen.
Kind = Literal["damage", "guess", "missing flags", "missing variables", "success", "assumption", "unset"]
ARGUMENTS = "the script's arguments"  # their name in a caveat that they are unset
_LEVELS_AND_CODES: dict[Kind, tuple[Level, str]] = {
    "damage": ("error", "damaged-command"),
    "guess": ("warning", "guessed"),
    "missing flags": ("warning", "guessed"),
    "missing variables": ("warning", "guessed"),
    "success": ("warning", "guessed"),
    "assumption": ("note", "assumed"),
}


@dataclass(frozen=True, order=True)
class Place:
    file: str = ""  # empty for the one that the user gave
    line: int = 1

    def __str__(self) -> str:
        return f"line {self.line} of {self.file}" if self.file else f"line {self.line}"

    def below(self, lines: int) -> "Place":
        return Place(self.file, self.line + lines)


@dataclass(frozen=True, order=True)
class Caveat:
    """One assumption that a reader made, or one piece of damage that it mended, and where."""

    place: Place
    kind: Kind
    text: str  # it follows the place in a sentence; for `unset`, the variable's name
    fix: str = ""

    @property
    def is_guess(self) -> bool:
        return self.kind in ("guess", "success") or self.is_missing

    @property
    def is_missing(self) -> bool:
        return self.kind in ("missing flags", "missing variables")


Caveats = frozenset[Caveat]


def list_findings(caveats: Iterable[Caveat]) -> Iterator[Finding]:
    """Yield the findings for these caveats.

    The same caveat on many lines is one finding, and so are all the variables that were taken as unset.
    """
    places: dict[tuple[Kind, str, str], list[Place]] = {}
    for caveat in sorted(set(caveats)):
        places.setdefault((caveat.kind, unknowns.show(caveat.text), caveat.fix), []).append(caveat.place)
    for (kind, text, fix), (first, *others) in places.items():
        if kind != "unset":
            more = f" The same goes for {', '.join(map(str, others[:8]))}." if others else ""
            where = str(first).replace("line", "Line", 1)
            yield Finding(*_LEVELS_AND_CODES[kind], f"{where} {text}.{more}", fix)
    if unset := [f"{name} ({seen[0]})" for (kind, name, _), seen in places.items() if kind == "unset"]:
        yield Finding("note", "assumed-unset", f"Taken as not set: {', '.join(unset)}.")
