"""Reads the quantization scales of a checkpoint, and nothing else, to find those that would ruin its answers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO

from sparkserve.checkpoint import download, headers
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.finding import Finding
from sparkserve.core.units import MIB, plural

SCALE = re.compile(r"(\.(weight|input|output|[qkv]|kv|prob)_(global_)?scale(_inv|_2)?|[._]scales|\.scale)$")

# By dtype: its width, and the bits of its last two bytes that are all set in a NaN or an infinity.
_FORMATS = {
    "F32": (4, 0x7F, 0x80),
    "BF16": (2, 0x7F, 0x80),
    "F16": (2, 0x7C, 0),
    "F8_E4M3": (1, 0x7F, 0),
    "F8_E5M2": (1, 0x7C, 0),
    "F8_E8M0": (1, 0xFF, 0),
    "U8": (1, 0xFF, 0),  # MXFP4 keeps its E8M0 scales as bytes
}
_HAS_BITS = {mask: bytes(byte & mask == mask for byte in range(256)) for mask in (0x7F, 0x7C, 0x80, 0xFF)}
_FAULTS = {"nan-scales": "NaN or infinite values in", "zero-scales": "nothing but zeros in"}


def count_bytes(checkpoint: Checkpoint) -> int:
    """Count the bytes of the scale tensors. GGUF has its scales inside the blocks of weights, where none is read."""
    if checkpoint.snapshot.format == "gguf":
        return 0
    return sum(group.bytes for group in checkpoint.tensors if _is_scale(group.name, group.dtype))


def find_faults(snapshot: Snapshot, advance: download.Advance) -> Iterator[Finding]:
    """Read every scale tensor, and yield errors for those that hold a NaN or an infinity, or only zeros."""
    faulty = defaultdict(list)
    for shard in (name for name in headers.list_shards(snapshot) if name.endswith(".safetensors")):
        header = headers.read(snapshot, shard)
        scales = [(entry.data_offsets, name) for name, entry in header.entries.items() if _is_scale(name, entry.dtype)]
        with (snapshot.folder / shard).open("rb", buffering=0) as file:
            for (start, end), name in sorted(scales):
                file.seek(header.payload_start + start)
                if fault := _find_fault(file, end - start, header.entries[name].dtype):
                    faulty[fault].append(f"{name[:120]} in {shard}")
                advance(end - start)
    for code, places in sorted(faulty.items()):
        count, examples = plural(len(places), "scale tensor"), "; ".join(places[:3])
        message = f"{snapshot.label} has {_FAULTS[code]} {count}: {examples}{'; ...' if places[3:] else '.'}"
        fix = "It may load and then answer wrongly. Use another build or export it again."
        yield Finding("error", code, message, fix)


def _is_scale(name: str, dtype: str) -> bool:
    return dtype in _FORMATS and "scale" in name and bool(SCALE.search(name))


def _find_fault(file: BinaryIO, length: int, dtype: str) -> str | None:
    all_zero = length > 0
    for start in range(0, length, 8 * MIB):
        chunk = file.read(min(8 * MIB, length - start))
        if chunk != bytes(len(chunk)):
            all_zero = False
            if _has_nan(chunk, *_FORMATS[dtype]):
                return "nan-scales"
    return "zero-scales" if all_zero else None


def _has_nan(data: bytes, width: int, top_bits: int, next_bits: int) -> bool:
    """Return True if the raw floats hold a NaN or an infinity.

    It works on whole byte strings, with a 1 for each value that has the bits, since a loop is far too slow.
    """
    top = data[width - 1 :: width].translate(_HAS_BITS[top_bits])
    if not next_bits or 1 not in top:
        return 1 in top
    return bool(int.from_bytes(top) & int.from_bytes(data[width - 2 :: width].translate(_HAS_BITS[next_bits])))
