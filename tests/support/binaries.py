"""Shared libraries that hold CUDA code, laid out as nvcc does it."""

import struct

import zstandard

FLAGS = {"a": 1 << 20, "f": 1 << 21}


def build_library(ptx=(9, 2), native=("80",), symbol="_ZN6marlin6MarlinI", runtime=13):
    text = zstandard.compress(f".version {ptx[0]}.{ptx[1]}\n.visible .entry {symbol}(".encode())
    entries = entry(1, "80", ptx, text) + b"".join(entry(2, target, (1, 8), b"code") for target in native)
    fatbin = bytes.fromhex("50ed55ba01001000") + struct.pack("<Q", len(entries)) + entries
    return f"\x7fELF\0libcudart.so.{runtime}\0".encode() + fatbin


def entry(kind, target, version, payload):
    payload += bytes(-len(payload) % 8)
    sm, flags = int(target.rstrip("af")), FLAGS.get(target[-1], 0)
    return struct.pack("<H2xIQ8xHHI8xQ16x", kind, 64, len(payload), version[1], version[0], sm, flags) + payload
