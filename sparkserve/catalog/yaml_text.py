"""Reads YAML with every scalar as the text that was typed, so that 0761412, 12.10 and off stay what they are."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sparkserve.core.errors import InputError

_DEEPEST = 50
_MOST_VALUES = 1_000_000  # a long scalar counts for more
_NULL = ("", "~", "null", "Null", "NULL")
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class Text(str):
    """A scalar, with where it stands. Lines and columns count from 0."""

    line = last_line = column = 0
    style = ""  # its quote or block sign; empty for a plain one


class Map(dict[str, Any]):
    is_flow = False

    def __init__(self) -> None:
        super().__init__()
        self.own_keys: dict[str, Text] = {}  # without those that << brings


def load_all(text: str, name: object) -> list[Any]:
    import yaml

    events = yaml.parse(text, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader)
    builder = _Builder(events, name)
    try:
        return [builder.build(next(events), 0) for event in events if isinstance(event, yaml.DocumentStartEvent)]
    except (yaml.YAMLError, UnicodeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or "it has a character that YAML does not allow"
        fix = "Give the output of helm template." if re.search(r"\{\{-? *(\.Values|include)", text) else "Correct it."
        where = f" (line {mark.line + 1})" if mark else ""
        raise InputError(f"{name} is not valid YAML: {problem}{where}.", fix) from None


def copy_position(part: str, whole: object) -> Text:
    """Return a part of a scalar as a Text that has the whole one's line and column."""
    text = Text(part)
    vars(text).update(vars(whole) if isinstance(whole, Text) else {})
    return text


def read_switch(value: object) -> bool | None:
    """Return the boolean that YAML 1.1 reads in a plain scalar such as true, yes or off, or else None."""
    if not isinstance(value, Text) or value.style:
        return None
    return {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}.get(value.lower())


def format_value(value: object) -> str:
    """Format a value as a command line would have it: a scalar as typed, and anything else as JSON."""
    return str(value) if isinstance(value, str) else "" if value is None else _format_json(value)


def get_mapping(document: object, *path: str) -> dict[str, Any]:
    """Return the mapping at a path of keys, or {} if there is none."""
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def list_items(value: object) -> list[Any]:
    """List the items of a value, without nulls. A single value counts as a list of one."""
    return [each for each in (value if isinstance(value, list) else [value]) if each is not None]


def list_values(value: object) -> list[str]:
    """List the items of a value, each formatted for a command line."""
    return [format_value(each) for each in list_items(value)]


def _format_json(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{_format_json(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_format_json, value))}]"
    if isinstance(value, Text) and not value.style and _JSON_SCALAR.fullmatch(value.lower()):
        return value.lower()
    return json.dumps(value, ensure_ascii=False)


class _Builder:
    """Builds values from the parser's events, so that it can stop at a limit before the cost is paid."""

    def __init__(self, events: Iterator[Any], name: object) -> None:
        self.events, self.name = events, name
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # each with its size and its height
        self.size = 0  # of all that is built so far, with aliases expanded
        self.reach = 0  # the greatest depth within the value that is being built

    def build(self, event: Any, depth: int) -> Any:
        kind, size, outer_reach = type(event).__name__, self.size, self.reach
        self.reach = depth
        if kind == "AliasEvent":
            if event.anchor not in self.anchors:
                line = event.start_mark.line + 1
                raise self._refuse(f"has an alias with no anchor, or one that expands without end (line {line})")
            value, count, height = self.anchors[event.anchor]
            self._count(count, depth + height)
        elif kind == "ScalarEvent":
            self._count(1 + len(event.value) // 8, depth)
            value = None if event.value in _NULL and not event.style else _make_text(event)
        elif kind == "SequenceStartEvent":
            value = list(self._build_items(depth))
        else:
            value = self._build_mapping(event, depth)
        if kind != "AliasEvent" and event.anchor:
            self.anchors[event.anchor] = value, self.size - size, self.reach - depth
        self.reach = max(self.reach, outer_reach)
        return value

    def _build_items(self, depth: int) -> Iterator[Any]:
        self._count(1, depth)
        while not type(event := next(self.events)).__name__.endswith("EndEvent"):
            yield self.build(event, depth + 1)

    def _build_mapping(self, event: Any, depth: int) -> Map:
        mapping, items = Map(), list(self._build_items(depth))
        mapping.is_flow = bool(event.flow_style)
        for key, value in zip(items[::2], items[1::2], strict=True):
            if key == "<<":
                for base in list_items(value):
                    mapping.update({name: each for name, each in get_mapping(base).items() if name not in mapping})
            elif isinstance(key, Text):
                mapping[key], mapping.own_keys[key] = value, key
        return mapping

    def _count(self, size: int, depth: int) -> None:
        """Add to the running size and depth, and raise InputError past a limit."""
        self.size, self.reach = self.size + size, max(self.reach, depth)
        if self.size > _MOST_VALUES:
            raise self._refuse(f"has anchors that expand without end, or to more than {_MOST_VALUES:,} values")
        if depth > _DEEPEST:
            raise self._refuse(f"nests more than {_DEEPEST} deep, which is the limit")

    def _refuse(self, reason: str) -> InputError:
        return InputError(f"{self.name} {reason}.", "Check that it is the right file.", code="limit")


def _make_text(event: Any) -> Text:
    text = Text(event.value)
    text.line, text.column, text.last_line = event.start_mark.line, event.start_mark.column, event.end_mark.line
    text.style = event.style or ""
    return text
