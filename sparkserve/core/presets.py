"""A preset: one more name for an entry, under which the gateway changes a request's fields."""

from typing import Any

from msgspec import Struct

RESERVED = ("model", "stream", "stream_options")  # they decide who answers, and in what form


class Preset(Struct, frozen=True, omit_defaults=True):
    model: str  # a name of an entry, never of another preset
    set: dict[str, Any] = {}
    default: dict[str, Any] = {}
    drop: tuple[str, ...] = ()  # a dot leads into a table
