"""Reads a request's body far enough to know its model, and gives it the name that the engine knows."""

import asyncio
import codecs
import itertools
import json
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from sparkserve.core.units import MIB, size
from sparkserve.gateway import limits
from sparkserve.gateway.errors import Refusal

Piece = bytes | memoryview
_BEFORE_VALUE = re.compile(rb'\s*[{,]\s*("[^"\\]*(?:\\.[^"\\]*)*")\s*:\s*')
_SHORT_BYTES = 4096  # no field that the gateway reads is longer


@dataclass(frozen=True)
class JsonBody:
    data: memoryview
    fields: Mapping[str, memoryview]  # the text of each value, which is parsed only when it is asked for
    is_edited: bool = False

    @property
    def is_stream(self) -> bool:
        return is_true(self.read_field("stream"))

    def read_field(self, name: str) -> Any:
        """Return the value of a short field, or None."""
        if not 0 < len(text := self.fields.get(name, b"")) <= _SHORT_BYTES:
            return None
        try:
            return json.loads(str(text, "utf-8"))
        except (ValueError, RecursionError):
            return None

    def set_field(self, name: str, value: object) -> "JsonBody":
        return JsonBody(self.data, {**self.fields, name: memoryview(json.dumps(value).encode())}, is_edited=True)

    def address_to(self, model: str) -> tuple[object, dict[str, str]]:
        """Return the data and headers to send. The body passes untouched unless it is edited or renamed."""
        pieces: list[Piece] = [self.data]
        if self.is_edited or model != self.read_field("model"):
            fields: dict[str, Piece] = {**self.fields, "model": json.dumps(model).encode()}
            pairs = [(b",", json.dumps(name).encode(), b":", text) for name, text in fields.items()]
            pieces = [b"{", *itertools.islice(itertools.chain(*pairs), 1, None), b"}"]
        length = sum(map(len, pieces))
        data = b"".join(pieces) if length <= MIB else _send_in_parts(pieces)
        return data, {"Content-Type": "application/json", "Content-Length": str(length)}


@dataclass(frozen=True)
class FormBody:
    parts: Sequence[tuple[str, bytearray, Mapping[str, Any]]]  # each one's name, value and file details

    @property
    def is_stream(self) -> bool:
        return is_true(self.read_field("stream"))

    def read_field(self, name: str) -> Any:
        value = next((value for key, value, _ in reversed(self.parts) if key == name), b"")
        return value.decode(errors="replace") if 0 < len(value) <= _SHORT_BYTES else None

    def address_to(self, model: str) -> tuple[object, dict[str, str]]:
        form = aiohttp.FormData(default_to_multipart=True, quote_fields=False)
        for name, value, details in self.parts:
            text = model if name == "model" else value if details else value.decode(errors="replace")
            form.add_field(name, text, **details)
        return form, {}


Body = JsonBody | FormBody


def is_true(value: object) -> bool:
    """Return True if an engine takes a field's value for true."""
    return str(value).lower() in ("true", "1", "1.0", "yes", "on", "t", "y")


async def read_body(request: web.BaseRequest, reserve: Callable[[int], bool]) -> Body:
    """Read a body within the limits. `reserve` sets how many bytes of the bodies' budget it holds."""
    declared, total = request.content_length or 0, 0

    def count(piece: bytes) -> bytes:
        nonlocal total
        total += len(piece)
        _require_room(max(total, declared), reserve)
        return piece

    count(b"")
    if request.headers.get("expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            if request.content_type.startswith("multipart/"):
                return await _read_form(request, count)
            data = bytearray()
            while piece := await request.content.read(MIB):
                data += count(piece)
        return split_json(data)
    except TimeoutError:
        raise Refusal(408, "too-slow", f"The body did not arrive in {limits.BODY_SECONDS} s. Send it again.") from None
    except (ValueError, RecursionError, HttpProcessingError, web.RequestPayloadError) as error:
        cause = " ".join(str(error).split())[:200]
        raise Refusal(400, "bad-request", f"The body is not a JSON object in UTF-8, or a form: {cause}.") from None


def _require_room(count: int, reserve: Callable[[int], bool]) -> None:
    if count > limits.BODY_BYTES:
        raise Refusal(413, "too-large", f"The body is over {size(limits.BODY_BYTES)}. Send less at a time.")
    if not reserve(count):
        message = f"The gateway holds its limit of {size(limits.ALL_BODIES_BYTES)} of requests. Try again shortly."
        raise Refusal(503, "gateway-busy", message, retry_seconds=2)


class _Key:
    """Stands for a key, whatever its text, so that one that comes twice is found twice."""


def split_json(data: bytearray) -> JsonBody:
    """Check that data is a JSON object, and find where each value lies, without building any."""
    if data.startswith(codecs.BOM_UTF8):
        del data[: len(codecs.BOM_UTF8)]
    try:
        lengths = _measure_values(data)
    except msgspec.DecodeError:
        # JavaScript sends half a surrogate pair where it has cut a string. The engines take that, and msgspec does not.
        lengths = _measure_values(data.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0"))
    view, fields, position = memoryview(data), {}, 0
    for length in lengths:
        key = _BEFORE_VALUE.match(data, position)
        assert key
        position = key.end() + length
        fields[json.loads(key[1])] = view[key.end() : position]
    return JsonBody(view, fields)


def _measure_values(data: bytearray) -> list[int]:
    """Return the length of the text of each value in a JSON object."""
    counter = itertools.count(1)

    def make_key(_: type, __: object) -> _Key:
        if next(counter) > limits.BODY_FIELDS:
            raise ValueError(f"it has over {limits.BODY_FIELDS} fields")
        return _Key()

    return [len(value) for value in msgspec.json.decode(data, type=dict[_Key, msgspec.Raw], dec_hook=make_key).values()]


async def _read_form(request: web.BaseRequest, count: Callable[[bytes], bytes]) -> FormBody:
    parts: list[tuple[str, bytearray, Mapping[str, Any]]] = []
    async for part in await request.multipart():
        if not isinstance(part, aiohttp.BodyPartReader) or not part.name or len(parts) == limits.BODY_FIELDS:
            raise ValueError(f"a form has up to {limits.BODY_FIELDS} parts, each with a name")
        value = bytearray()
        while not part.at_eof():
            value += count(await part.read_chunk(2**16))
        details = {"filename": part.filename, "content_type": part.headers.get("content-type")}
        parts.append((part.name, value, details if part.filename else {}))
    return FormBody(parts)


async def _send_in_parts(pieces: Sequence[Piece]) -> AsyncIterator[Piece]:
    """Yield a large body a part at a time, since the transport copies whatever it cannot send at once."""
    for piece in pieces:
        for start in range(0, len(piece), MIB):
            yield piece[start : start + MIB]
