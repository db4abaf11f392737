"""Looks at one node. It is sent over ssh, so it uses the standard library alone, and answers in JSON's types."""

import contextlib
import fcntl
import hashlib
import os
import re
import socket
import struct
import subprocess
from pathlib import Path
from typing import Any

_GET_ADDRESS, _GET_MASK = 0x8915, 0x891B  # SIOCGIFADDR and SIOCGIFNETMASK
_SAMPLES, _SAMPLE_BYTES = 16, 2**16


def describe_machine() -> dict[str, Any]:
    available = re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]
    rows = capture_output(
        ["nvidia-smi", "--query-gpu=index,name,memory.free", "--format=csv,noheader,nounits"]
    ).splitlines()
    return {
        "available": int(available) * 1024,
        "gpus": [row.split(", ") for row in rows if row.count(", ") == 2],
        "interfaces": [found for _, name in socket.if_nameindex() if (found := _describe_interface(name))],
    }


def describe_engine_and_files(version_argv: list[str], paths: list[str]) -> dict[str, Any]:
    """Return the output of the engine's version command, `version_argv`, and a fingerprint of each path that exists."""
    return {
        "engine": capture_output(version_argv),
        "files": {path: _fingerprint_file(Path(path)) for path in filter(os.path.exists, paths)},
    }


def capture_output(argv: list[str]) -> str:
    """Run a command and return its output, or "" if it fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=True, cwd="/")
        return done.stdout.decode(errors="replace").strip()
    return ""


def _describe_interface(name: str) -> dict[str, Any] | None:
    """Return an interface's address, speed and RDMA devices, or None if it has no link or no IPv4 address."""
    folder, speed = Path("/sys/class/net", name), 0
    with contextlib.suppress(OSError, ValueError):  # Wi-Fi has none
        speed = max(int((folder / "speed").read_text()), 0)
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as handle:
        if name != "lo" and int((folder / "carrier").read_text()):
            request = struct.pack("256s", os.fsencode(name))
            parts = (socket.inet_ntoa(fcntl.ioctl(handle, what, request)[20:24]) for what in (_GET_ADDRESS, _GET_MASK))
            rdma = sorted(path.name for path in folder.glob("device/infiniband/*"))
            return {"name": name, "address": "/".join(parts), "speed": speed, "rdma": rdma}
    return None


def _fingerprint_file(path: Path) -> str:
    """Return a file's size and a hash of samples of it.

    Reading all the weights takes minutes, and the size alone is the same for two fine-tunes.
    """
    try:
        size, digest = path.stat().st_size, hashlib.sha256()
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError:
        return "unreadable"
    return f"{size} {digest.hexdigest()}"
