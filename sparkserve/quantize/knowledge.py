"""Loads what profiles/quantizing knows of formats and layers."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from sparkserve.catalog import profiles
from sparkserve.core.errors import InputError, suggest


class BuildFormat(Struct, frozen=True):
    name: str
    scheme: str  # llm-compressor's preset
    bits: Literal[4, 8]
    summary: str
    multiple: int  # of which a layer's rows and columns must be
    lowest_sm: int
    native_sm: int = 0  # below it, an engine leaves the activations at 16 bits
    block: int = 0  # the side of a square of weights that share a scale
    calibrated: bool = False
    on_cpu: bool = False  # an engine serves it there


class FormatChoice(Struct, frozen=True):
    """A format to take when none is named, on these GPUs or else on any."""

    format: str
    why: str
    sms: tuple[int, ...] = ()


class Keep(Struct, frozen=True):
    """A kind of layer that stays as it is, and why."""

    name: str
    why: str
    part: str = ""
    module: str = ""
    beside: str = ""
    optional: bool = False  # --linear-attention overrules it


class Fusion(Struct, frozen=True):
    """Layers that an engine joins into one matrix."""

    name: str
    parts: tuple[str, ...]
    optional: tuple[str, ...] = ()


class BuildKnowledge(Struct, frozen=True):
    formats: tuple[BuildFormat, ...]
    choices: tuple[FormatChoice, ...]
    keeps: tuple[Keep, ...]
    fusions: tuple[Fusion, ...]
    linear: frozenset[str]  # the names of the layers that may be converted

    def find_format(self, name: str) -> BuildFormat:
        known = {each.name: each for each in reversed(self.formats)}
        if name.lower() not in known:
            raise InputError(f"{name} is not a format that sparkserve makes.", suggest(name, known), code="bad-format")
        return known[name.lower()]


def load_knowledge() -> BuildKnowledge:
    """Load the profiles, the user's entries first, since the first that matches wins."""
    documents = [document for _, document in profiles.load("quantizing")][::-1]
    tables = {"formats": "format", "choices": "choice", "keeps": "keep", "fusions": "fused"}
    fields: dict[str, Any] = {
        field: [entry for each in documents for entry in each.get(table, [])] for field, table in tables.items()
    }
    fields["linear"] = [name for each in documents for name in each.get("linear", {}).get("names", [])]
    return msgspec.convert(fields, BuildKnowledge)
