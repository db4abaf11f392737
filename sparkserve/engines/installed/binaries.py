"""Reads the CUDA code in an engine's shared libraries, without loading them."""

import contextlib
import mmap
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sparkserve import disk
from sparkserve.core.build import EVERY_KERNEL, Build, Kernel

_FATBIN = bytes.fromhex("50ed55ba01001000")  # a 64-bit size follows, and then one entry for each target
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header size, payload size, minor, major, sm, flags
_PTX, _NATIVE = 1, 2
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}  # by flag
_RUNTIME = b"libcudart.so."
_PTX_BYTES = 1 << 18  # enough to reach the first symbols
# The kernels that rules know of: a name, the libraries that hold it, and what its symbols have in them.
_KERNELS = (
    ("FlashAttention 2", r"_fa2_", b""),
    ("Marlin", r"^_(moe_)?C[._]|^common_ops", b"marlin"),
    (EVERY_KERNEL, r"^_C[._]", b"rms_norm_kernel"),
)
_KERNEL_PACKAGES = {"sglang": "sgl_kernel"}  # of the engines whose own package has none


class _Entry(NamedTuple):
    kind: int
    target: str
    version: str
    payload: slice


def scan_package(package: Path) -> Build:
    """Return what an installed engine's libraries hold. The answer is kept until one of them changes."""
    with contextlib.suppress(OSError):
        folder = package.with_name(_KERNEL_PACKAGES.get(package.name, package.name))
        if libraries := {path: path.stat() for path in sorted((*folder.glob("*.so"), *folder.glob("*/*.so")))}:
            key = [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in libraries.items()]
            return disk.cache_result("builds", key, Build, lambda: scan_libraries(libraries))
    return Build()


def scan_kernels(library: Path) -> Build:
    """Return what one library holds, where its kernels are all built alike and no model runs without them."""

    def scan() -> Build:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            entries = next(_list_fatbins(data), [])
            major = _read_cuda_major(data)
        native = tuple(entry.target for entry in entries if entry.kind == _NATIVE)
        portable = (entry for entry in entries if entry.kind == _PTX)
        return Build(major, tuple(Kernel(EVERY_KERNEL, native, each.target, each.version) for each in portable))

    with contextlib.suppress(OSError, ValueError):
        return disk.cache_result("builds", (str(library), library.stat().st_mtime_ns), Build, scan)
    return Build()


def scan_libraries(paths: Iterable[Path]) -> Build:
    major, kernels = 0, set[Kernel]()
    for path in (path for path in paths if path.stat().st_size):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            major = max(major, _read_cuda_major(data))
            kernels.update(_list_kernels(path.name, data))
    return Build(major, tuple(sorted(kernels)))


def _read_cuda_major(data: mmap.mmap) -> int:
    """Return the major version of the CUDA runtime that a library links, or 0."""
    digits = (at := data.find(_RUNTIME)) >= 0 and re.match(rb"\d+", data[at + len(_RUNTIME) : at + 20])
    return int(digits[0]) if digits else 0


def _list_kernels(library: str, data: mmap.mmap) -> Iterator[Kernel]:
    """Yield the known kernels that a library ships as PTX, each with its native targets."""
    possible = [(name, symbol) for name, pattern, symbol in _KERNELS if re.search(pattern, library)]
    for entries in _list_fatbins(data) if possible else ():
        if portable := [entry for entry in entries if entry.kind == _PTX]:
            ptx = min(portable, key=lambda entry: (not entry.target.isdigit(), len(entry.target), entry.target))
            native = tuple(entry.target for entry in entries if entry.kind == _NATIVE)
            text = _read_ptx(data[ptx.payload])
            # PTX that cannot be read is taken for the kernel that its library most often has as PTX.
            if name := next((name for name, symbol in possible if text is None or symbol in text), None):
                yield Kernel(name, native, ptx.target, ptx.version)


def _list_fatbins(data: mmap.mmap) -> Iterator[list[_Entry]]:
    """Yield the entries of each CUDA fat binary in a library."""
    end = 0
    while (start := data.find(_FATBIN, end)) >= 0:
        position, size = start + 16, int.from_bytes(data[start + 8 : start + 16], "little")
        end, entries = position + size if position + size <= len(data) else position, []
        while position + _ENTRY.size <= min(end, len(data)):
            kind, header, payload, minor, major, sm, flags = _ENTRY.unpack_from(data, position)
            if not header:
                break
            target = f"{sm}{''.join(suffix for flag, suffix in _SUFFIXES.items() if flags & flag)}"
            position += header + payload
            entries.append(_Entry(kind, target, f"{major}.{minor}", slice(position - payload, position)))
        yield entries


def _read_ptx(payload: bytes) -> bytes | None:
    """Return the start of a PTX entry's text, or None if it is not packed with zstd, as CUDA 13 packs it."""
    import zstandard

    with contextlib.suppress(zstandard.ZstdError):
        return zstandard.ZstdDecompressor().stream_reader(payload).read(_PTX_BYTES) or None
    return None
