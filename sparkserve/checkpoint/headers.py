"""Reads safetensors headers. A large MoE has 150,000 tensors, so the loops over them run in C."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct

from sparkserve import disk
from sparkserve.checkpoint import files
from sparkserve.checkpoint.config import find_mtp_config
from sparkserve.core.checkpoint import Snapshot, Tensors
from sparkserve.core.units import size

T = TypeVar("T")
Folded = Counter[tuple[str, str, tuple[int, ...], int]]  # tensors by name, dtype, shape and size

BITS = (
    dict.fromkeys(("F64", "I64", "U64", "C64"), 64)
    | dict.fromkeys(("F32", "I32", "U32"), 32)
    | dict.fromkeys(("F16", "BF16", "I16", "U16"), 16)
    | dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0", "I8", "U8", "BOOL"), 8)
)
_FIRST_READ = 2**17  # most headers fit, which saves a round trip
_EXPERT = re.compile(r"experts\.\d+\.")
_DRAFT_FILE = "mtp.safetensors"
_Count = Annotated[int, msgspec.Meta(ge=0)]


class TensorEntry(Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Count, _Count]


class Header(Struct, frozen=True):
    entries: dict[str, TensorEntry]
    payload_start: int


class Index(Struct, frozen=True):
    weight_map: dict[str, str]  # the shard of each tensor
    metadata: Any = None

    @property
    def total_size(self) -> int | None:
        total = self.metadata.get("total_size") if isinstance(self.metadata, dict) else None
        return total if isinstance(total, int) and total > 0 else None


def read_index(snapshot: Snapshot) -> Index | None:
    if (text := files.read_text(snapshot, files.INDEX)) is None:
        return None
    try:
        return msgspec.json.decode(text, type=Index)
    except (msgspec.DecodeError, RecursionError) as error:
        raise files.explain_damage(snapshot, files.INDEX, f"is not a valid index ({error})") from None


def list_shards(snapshot: Snapshot, read_already: Index | None = None) -> list[str]:
    """List the weight files that the engines load: those in the index, or all if there is no index."""
    if files.INDEX not in snapshot.files:
        return [name for name in snapshot.files if files.is_weights(name) and "/" not in name]

    def list_named() -> list[str]:
        found = read_already or read_index(snapshot)
        return sorted(set(found.weight_map.values())) if found else []

    named = disk.cache_result("shards", files.identify_file(snapshot, files.INDEX), list[str], list_named)
    if outside := [name for name in named if not files.is_inside(name)]:
        raise files.explain_damage(snapshot, files.INDEX, f"points outside the model's folder, to {outside[0]!r}")
    if missing := [name for name in named if name not in snapshot.files]:
        raise files.explain_damage(snapshot, missing[0], f"is missing ({len(missing)} of {len(named)} shards are)")
    if not named:
        raise files.explain_damage(snapshot, files.INDEX, "names no weights")
    return named


def find_draft_file(snapshot: Snapshot) -> str | None:
    """Return the file of the draft in `mtp_config`. The engines open it by name, whether or not the index lists it."""
    is_there = _DRAFT_FILE in snapshot.files and find_mtp_config(files.read_json(snapshot, files.CONFIG))
    return _DRAFT_FILE if is_there else None


def read(snapshot: Snapshot, name: str) -> Header:
    """Read a shard's safetensors header. Raise InputError if it is broken or does not match the file's size."""
    total = files.measure_size(snapshot, name)
    start = files.read(snapshot, name, 0, min(total, _FIRST_READ))
    length = int.from_bytes(start[:8], "little")
    if start.startswith(b"version https://git-lfs"):
        raise files.explain_damage(snapshot, name, "is a Git LFS pointer, not the weights (git lfs pull fetches them)")
    if length > files.LARGEST_METADATA:
        raise files.explain_damage(snapshot, name, "claims a header of over 100 MB, so it is not a safetensors file")
    if 8 + length > total:
        raise files.explain_damage(snapshot, name, "is truncated: it ends inside its header")
    text = start[8 : 8 + length] + files.read(snapshot, name, len(start), max(0, 8 + length - len(start)))
    try:
        entries = _decode_header(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise files.explain_damage(snapshot, name, f"has a broken header ({error})") from None
    end = 8 + length + max(map(operator.itemgetter(1), _collect_attribute("data_offsets", entries)), default=0)
    if end > total:
        fault = f"is truncated: its header's offsets run to {size(end)}, {size(end - total)} past the end of the file"
        raise files.explain_damage(snapshot, name, fault)
    if end < total:
        raise files.explain_damage(snapshot, name, f"is {size(total - end)} longer than its header says")
    return Header(entries, 8 + length)


def map_shards(snapshot: Snapshot, names: list[str], work: Callable[[str], T]) -> Iterator[T]:
    """Yield `work`'s result for each shard: concurrently if any is remote, or else in turn, to hold one header."""
    if all(files.is_local(snapshot, name) for name in names):
        yield from map(work, names)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(work, names)


def read_tensors(snapshot: Snapshot, read_already: Iterable[Folded] | None = None) -> tuple[Tensors, ...]:
    """Return every tensor that the engines load, with experts folded together. Pickled weights give none."""
    names = [name for name in list_shards(snapshot) if name.endswith(".safetensors")]
    draft = find_draft_file(snapshot)
    unlisted = [draft] if draft and draft not in names else []

    def fold_shard(name: str) -> Folded:
        return fold_experts(snapshot, name, read(snapshot, name))

    def merge_shards() -> tuple[Tensors, ...]:
        from sparkserve.checkpoint.weights import name_packed_experts  # a repeated plan does without it

        counts = Folded()
        for part in chain(read_already or map_shards(snapshot, names, fold_shard), map(fold_shard, unlisted)):
            counts.update(part)
        found = [Tensors(name, dtype, shape, n, n * each) for (name, dtype, shape, each), n in counts.items()]
        return name_packed_experts(found)

    key = (draft, [files.identify_file(snapshot, name) for name in (*names, *unlisted)])
    return disk.cache_result("tensors", key, tuple[Tensors, ...], merge_shards)


def _decode_header(text: bytes) -> dict[str, TensorEntry]:
    # Writers put the metadata first. Cutting it off lets the rest be decoded in one typed pass.
    if metadata := re.match(rb'\{\s*"__metadata__"\s*:\s*\{[^{}\\]*"\s*\}\s*,', text):
        try:
            return msgspec.json.decode(b"{" + text[metadata.end() :], type=dict[str, TensorEntry])
        except msgspec.DecodeError:
            pass
    document = msgspec.json.decode(text, type=dict[str, object])
    document.pop("__metadata__", None)
    return msgspec.convert(document, dict[str, TensorEntry])


def _collect_attribute(attribute: str, entries: dict[str, TensorEntry]) -> Iterable[tuple[int, ...]]:
    return map(operator.attrgetter(attribute), entries.values())


def fold_name(name: str) -> str:
    """Put `*` in place of an expert's number."""
    return _EXPERT.sub("experts.*.", name)


def fold_experts(snapshot: Snapshot, name: str, header: Header) -> Folded:
    """Count the same tensor of every expert under one name. One substitution over all the names is the quickest."""
    entries = header.entries
    folded = fold_name("\0".join(entries)).split("\0") if entries else []
    if len(folded) != len(entries):
        raise files.explain_damage(snapshot, name, "has a tensor name with a NUL in it")
    if name == _DRAFT_FILE and find_draft_file(snapshot):  # its names may be the same as the model's
        folded = [tensor if "mtp" in tensor else f"mtp.{tensor}" for tensor in folded]
    sizes = [end - start for start, end in _collect_attribute("data_offsets", entries)]
    dtypes = map(operator.attrgetter("dtype"), entries.values())
    counts = Counter(zip(folded, dtypes, _collect_attribute("shape", entries), sizes, strict=True))
    for tensor, dtype, shape, length in counts:
        if length < 0 or (dtype in BITS and math.prod(shape) * BITS[dtype] != 8 * length):
            raise files.explain_damage(snapshot, name, f"gives {tensor[:80]!r} offsets that do not match its shape")
    return counts
