"""The names of the images that llama.cpp's makers publish, such as llama.cpp:server-cuda13-b9294."""

import re

from sparkserve.core.machine import Machine
from sparkserve.core.packaging import ImageTag

SERVER = "/app/llama-server"

_REPOSITORY = "ghcr.io/ggml-org/llama.cpp"
_NAME = re.compile(r".*\b(?:ggml-org|ggerganov)/llama\.cpp:(server|full)(-[\w.-]+?)??(?:-(b\d{1,9}))?(?:@.*)?")
# They build one image a day, so most releases have none. These are the nearest to our table that are in public use.
_DEFAULT_RELEASES = {"server": "b9294", "server-cuda": "b9282", "server-cuda13": "b9294"}
_NEWER_THAN_CUDA_12_8 = {103, 110, 121}


def read_name(image: str) -> ImageTag | None:
    """Return what the name of one of the makers' images says, also in a mirror, if that image holds the server."""
    if not (match := _NAME.fullmatch(image)):
        return None
    kind, backend, release = match.groups()
    return ImageTag(release, cpu=not backend, program=SERVER, starts_program=kind == "server")


def choose_name(machine: Machine, release: str | None) -> str:
    """Return the makers' image for a machine. The one for CUDA 12 runs on more drivers, so it is the usual one."""
    needs_13 = any(gpu.sm in _NEWER_THAN_CUDA_12_8 for gpu in machine.gpus)
    variant = "server-cuda13" if needs_13 else "server-cuda" if machine.gpus else "server"
    return f"{_REPOSITORY}:{variant}-{release or _DEFAULT_RELEASES[variant]}"
