"""Reads the header of one GGUF file by ranges, in bounded time and memory whatever the file claims."""

import math
import struct
from typing import Any, NamedTuple

from sparkserve.checkpoint import files
from sparkserve.checkpoint.config import MOST_LAYERS
from sparkserve.checkpoint.gguf.encodings import TENSOR_TYPES, UNKNOWN_TYPE
from sparkserve.core.checkpoint import Snapshot, Tensors
from sparkserve.core.errors import InputError
from sparkserve.core.units import MIB, ceil_div, size

MOST_TENSORS = 20_000  # the largest models have about 2,000
TEMPLATE = "tokenizer.chat_template"
_MOST_KEYS = 10_000
_MOST_KEPT = 4 * MIB  # of keys, names and values, without the tokenizer
_LONGEST_VALUE = 2**12  # of a text other than a chat template
_LONGEST_NAME = 256  # of a tensor; llama.cpp allows 63 bytes
_ITEM_BYTES = 32  # what Python takes for an item of an array
_FIRST_READ = 2**17  # all of the header of a projector, or of a later part
_LONGEST_READ = 8 * MIB
_HEADER_BYTES_PER_TOKEN = 64  # with its type and its merges, in the larger vocabularies
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_OTHER_FILES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights (git lfs pull fetches them)",
    b"<": "is a web page, not the weights (the address of a file on the Hub has /resolve/, not /blob/)",
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "is in the GGML format of 2023, which llama.cpp no longer loads"),
}


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]  # without the tokenizer's arrays and other long values
    lengths: dict[str, int]  # of the arrays that were left out
    tensors: list[Tensors]  # with the outermost dimension first, as in safetensors


class _Entry(NamedTuple):
    name: str
    dimensions: tuple[int, ...]  # the innermost first
    type: int
    offset: int


class _Cursor:
    """A position in a file, and the bytes that have been read ahead of it."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self._snapshot, self._name = snapshot, name
        self.total = files.measure_size(snapshot, name)
        self.buffer = files.read(snapshot, name, 0, min(self.total, _FIRST_READ))
        self.position = 0
        self._start = 0  # of the buffer in the file
        self._kept = 0

    def explain(self, fault: str) -> InputError:
        return files.explain_damage(self._snapshot, self._name, fault)

    def skip(self, count: int) -> None:
        self.position += count
        if self.position > files.LARGEST_METADATA:
            raise self.explain("has a damaged header: it claims over 100 MB")
        if self.position > self.total:
            raise self.explain("is truncated: it ends inside its header")

    def reserve(self, count: int) -> None:
        """Count bytes that will stay in memory, and raise InputError if they pass the limit."""
        self._kept += count
        if self._kept > _MOST_KEPT:
            raise self.explain(f"has a damaged header: it claims over {size(_MOST_KEPT)} of names and settings")

    def take(self, count: int) -> bytes:
        self.reserve(count)
        at = self._fetch(count, MIB)
        self.position += count
        return self.buffer[at : at + count]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def take_text(self) -> str:
        return self.take(*self.unpack("Q")).decode(errors="replace")

    def skip_texts(self, count: int) -> None:
        """Move past an array of texts. A tokenizer has half a million, so the inner loop does the least it can."""
        self._require(8 * count)
        read_length = _LENGTH.unpack_from
        while count:
            at = start = self._fetch(8, min(_LONGEST_READ, count * _HEADER_BYTES_PER_TOKEN + _FIRST_READ))
            buffer, last = self.buffer, len(self.buffer) - 8
            while count and at <= last:
                at += read_length(buffer, at)[0] + 8
                count -= 1
            self.skip(at - start)

    def _require(self, count: int) -> None:
        """Raise InputError unless the header can hold this many more bytes."""
        self.skip(count)
        self.position -= count

    def _fetch(self, count: int, ahead: int) -> int:
        """Make the buffer hold the next `count` bytes, and return where in it they start."""
        self._require(count)
        if self.position + count > self._start + len(self.buffer):
            length = min(max(count, ahead), self.total - self.position)
            self._start, self.buffer = self.position, files.read(self._snapshot, self._name, self.position, length)
            if len(self.buffer) < count:
                raise self.explain("is truncated: it ends inside its header")
        return self.position - self._start


def read_header(snapshot: Snapshot, name: str) -> GgufHeader:
    """Read a GGUF file's header. Raise InputError if it is broken, or if its tensors do not fit in the file."""
    cursor = _Cursor(snapshot, name)
    _check_version(cursor)
    tensors, keys = cursor.unpack("QQ")
    if tensors > MOST_TENSORS or keys > _MOST_KEYS:
        raise cursor.explain(f"has a damaged header: it claims {tensors:,} tensors and {keys:,} keys")
    header = GgufHeader({}, {}, [])
    for _ in range(keys):
        _read_pair(cursor, header)
    entries = [_read_entry(cursor) for _ in range(tensors)]
    alignment = header.metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.explain("has a damaged header: its alignment is not a power of two")
    return header._replace(tensors=_measure_tensors(cursor, entries, alignment))


def _check_version(cursor: _Cursor) -> None:
    if not cursor.buffer.startswith(b"GGUF"):
        start = cursor.buffer.removeprefix(b"\xef\xbb\xbf").lstrip()
        faults = (fault for mark, fault in _OTHER_FILES.items() if start.startswith(mark))
        raise cursor.explain(next(faults, "is not a GGUF file" if cursor.buffer else "is empty"))
    _, version = cursor.unpack("4sI")
    if version and not version & 0xFFFF:
        raise cursor.explain("is big-endian, for IBM Z machines; a little-endian build is needed")
    if version == 1:
        raise cursor.explain("is in GGUF version 1, of 2023, which llama.cpp no longer loads")
    if version not in (2, 3):
        raise cursor.explain(f"claims GGUF version {version}, and sparkserve reads versions 2 and 3")


def _read_pair(cursor: _Cursor, header: GgufHeader) -> None:
    """Read one key and its value into the header, or move past a value that is too long to be a setting."""
    key = cursor.take_text()
    if not key or key in header.metadata or key in header.lengths:
        raise cursor.explain(f"has a damaged header: the key {key[:60]!r} is empty or comes twice")
    (kind,) = cursor.unpack("I")
    is_array = kind == _ARRAY
    kind, count = cursor.unpack("IQ") if is_array else (kind, 1)
    if kind != _STRING and kind not in _NUMBERS:
        raise cursor.explain(f"has a damaged header: {key[:60]!r} has a value of an unknown type")
    if is_array and (count > MOST_LAYERS or key.startswith("tokenizer.ggml.")):
        header.lengths[key] = count
        if kind == _STRING:
            cursor.skip_texts(count)
        else:
            cursor.skip(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return
    cursor.reserve(count * _ITEM_BYTES)
    values = [_read_text(cursor, key) for _ in range(count)] if kind == _STRING else _read_numbers(cursor, kind, count)
    header.metadata[key] = values if is_array else values[0]


def _read_text(cursor: _Cursor, key: str) -> str:
    (length,) = cursor.unpack("Q")
    if length > _LONGEST_VALUE and not key.startswith(TEMPLATE):
        cursor.skip(length)
        return f"({length:,} bytes of text)"
    return cursor.take(length).decode(errors="replace")


def _read_numbers(cursor: _Cursor, kind: int, count: int) -> list[Any]:
    """Read numbers. A float keeps the digits that it has, and one that JSON cannot hold becomes text."""
    numbers = cursor.unpack(f"{count}{_NUMBERS[kind]}")
    if _NUMBERS[kind] not in "fd":
        return list(numbers)
    return [float(f"{each:.7g}") if abs(each) < 1e300 else str(each) for each in numbers]


def _read_entry(cursor: _Cursor) -> _Entry:
    name = cursor.take_text()
    (rank,) = cursor.unpack("I")
    if rank > 4 or len(name) > _LONGEST_NAME:
        raise cursor.explain(f"has a damaged header: the tensor {name[:60]!r} has an impossible name or shape")
    *dimensions, kind, offset = cursor.unpack(f"{rank}QIQ")
    if math.prod(filter(None, dimensions)) >= 2**63:
        raise cursor.explain(f"has a damaged header: the tensor {name[:60]!r} has an impossible shape")
    return _Entry(name, tuple(dimensions), kind, offset)


def _measure_tensors(cursor: _Cursor, entries: list[_Entry], alignment: int) -> list[Tensors]:
    """Return the tensors with their bytes. Each must follow the last, as llama.cpp demands, and end in the file."""
    if not entries:
        return []
    room = cursor.total - ceil_div(cursor.position, alignment) * alignment
    limits = [*(entry.offset for entry in entries[1:]), room]
    tensors, end = [], 0
    for (name, dimensions, kind, offset), limit in zip(entries, limits, strict=True):
        if kind in TENSOR_TYPES:
            dtype, block, block_bytes = TENSOR_TYPES[kind]
            if math.prod(dimensions[:1]) % block:
                raise cursor.explain(f"has a damaged header: the rows of {name[:60]!r} are not whole {dtype} blocks")
            length = math.prod(dimensions) // block * block_bytes
        else:  # it can be no larger than its place
            dtype, length = f"{UNKNOWN_TYPE}{kind}", max(0, limit - offset)
        if offset != ceil_div(end, alignment) * alignment:
            raise cursor.explain(f"has a damaged header: {name[:60]!r} does not start where the last tensor ends")
        tensors.append(Tensors(name, dtype, dimensions[::-1], 1, length))
        end = offset + length
    if end > room:
        raise cursor.explain(f"is truncated: its tensors run {size(end - room)} past the end of the file")
    return tensors
