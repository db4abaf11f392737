"""Applies a preset to a request. Only the fields that it names are parsed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparkserve.core.presets import Preset
from sparkserve.engines import routes
from sparkserve.gateway import bodies
from sparkserve.gateway.bodies import Body, FormBody
from sparkserve.gateway.errors import Refusal

Fields = dict[str, memoryview]

# By route: what its API calls a field of Chat Completions. A dot leads into a table.
_SPELLINGS = {
    routes.RESPONSES: {"max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"},
    **{route: {"stop": "stop_sequences", "reasoning_effort": "output_config.effort"} for route in routes.ANTHROPIC},
}
_NEWER_LIMIT = "max_completion_tokens"  # it outranks max_tokens


def apply_preset(preset: Preset, route: str, body: Body) -> Body:
    """Return the body with the preset's fields dropped, then defaulted, then set."""
    if isinstance(body, FormBody):
        return _apply_to_form(preset, body)
    fields = dict(body.fields)
    spellings = _SPELLINGS.get(route) or ({"max_tokens": _NEWER_LIMIT} if body.read_field(_NEWER_LIMIT) else {})
    try:
        for name in preset.drop:
            for path in {name, spellings.get(name, name)}:
                _drop_field(fields, path.split("."))
        for values, overwrites in ((preset.default, False), (preset.set, True)):
            for name, value in values.items():
                _merge_fields(fields, _respell(name, value, spellings), overwrites)
    except ValueError as error:
        raise Refusal(400, "bad-request", f"The preset cannot change a table of the request: {error}.") from None
    del fields["model"]  # so the body is put together anew, with the name that its server knows
    return replace(body, fields=fields)


def _respell(name: str, value: Any, spellings: Mapping[str, str]) -> dict[str, Any]:
    if name not in spellings:
        return {name: value}
    outer, _, inner = spellings[name].partition(".")
    value = [value] if name == "stop" and isinstance(value, str) else value
    return {outer: {inner: value} if inner else value}


def _drop_field(fields: Fields, path: Sequence[str]) -> None:
    if len(path) == 1:
        fields.pop(path[0], None)
    elif (inner := _split_table(fields.get(path[0]))) is not None:
        _drop_field(inner, path[1:])
        fields[path[0]] = _join_table(inner)


def _merge_fields(fields: Fields, values: Mapping[str, Any], overwrites: bool) -> None:
    """Merge tables key by key. One with a `type`, such as `response_format`, makes sense only whole."""
    for name, value in values.items():
        is_mergeable = isinstance(value, dict) and "type" not in value
        if is_mergeable and (inner := _split_table(fields.get(name))) is not None:
            _merge_fields(inner, value, overwrites)
            fields[name] = _join_table(inner)
        elif overwrites or fields.get(name, b"null") == b"null":
            fields[name] = memoryview(json.dumps(value).encode())


def _split_table(text: memoryview | None) -> Fields | None:
    return dict(bodies.split_json(bytearray(text)).fields) if text and text[0] == ord("{") else None


def _join_table(fields: Fields) -> memoryview:
    return memoryview(b"{%b}" % b",".join(json.dumps(name).encode() + b":" + text for name, text in fields.items()))


def _apply_to_form(preset: Preset, body: FormBody) -> FormBody:
    parts = [part for part in body.parts if part[0] not in (*preset.drop, *preset.set)]
    given = {name for name, _, _ in parts}
    for name, value in (preset.default | preset.set).items():
        for each in [] if name in given else value if isinstance(value, list) else [value]:
            parts.append((name, bytearray((each if isinstance(each, str) else json.dumps(each)).encode()), {}))
    return replace(body, parts=parts)
