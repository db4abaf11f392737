"""What an engine offers for quantizing weights as they load."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from sparkserve.core.plan import Facts


class Format(Struct, frozen=True):
    """A format that an engine can quantize to while loading, and the GPUs and layers that it suits."""

    name: str  # as --quantize takes it
    method: str  # as the engine does
    lowest_sm: int
    highest_sm: int | None = None
    group: int = 1  # weights that share a scale, which must divide the model's widths
    dense: bool = True
    experts: bool = True


class Offer(Struct, frozen=True):
    """The settings that quantize as the user asked, or else why the engine cannot."""

    settings: Mapping[str, Any] = {}
    obstacle: str = ""  # a clause


class Quantizer(Struct, frozen=True):
    list_formats: Callable[[Facts], list[Format]]  # those that the release has
    # Takes the layers' format, if any, which suits the GPU and the widths, and whether to quantize the head too.
    offer: Callable[[Facts, Format | None, bool], Offer]
