"""FlashInfer's prebuilt kernels: which package holds those of a GPU (flashinfer/jit/env.py).

Until 0.7 `flashinfer-jit-cache` held them all. Since then it only names providers, one package for each kind of GPU.
"""

import re
from collections.abc import Iterable

from sparkserve.core.release import Install, parse_version

CACHE = "flashinfer-jit-cache"
CUBINS = "flashinfer-cubin"
INDEX = "https://flashinfer.ai/whl"

_PROVIDER = re.compile(rf"{CACHE}-sm(\d+)([af]?)")


def has_kernels(install: Install, sm: int) -> bool:
    """Return True if an install has FlashInfer's prebuilt kernels for this GPU."""
    if not (version := install.packages.get(CACHE)):
        return False
    return parse_version(version) < (0, 7) or choose_provider(install.packages, sm) is not None


def list_kernel_packages(install: Install) -> list[str]:
    """List FlashInfer's kernel packages in an install. FlashInfer needs each to be at its own version."""
    return [name for name in install.packages if name in (CUBINS, CACHE) or _PROVIDER.fullmatch(name)]


def list_offered_providers(install: Install) -> list[str]:
    """List the per-GPU kernel packages that the installed cache package depends on."""
    from importlib import metadata

    found = metadata.distributions(name=CACHE, path=[str(install.package.parent)])
    return [match[0] for each in found for line in each.requires or () if (match := _PROVIDER.match(line))]


def choose_provider(names: Iterable[str], sm: int) -> str | None:
    """Return the newest of these kernel packages that runs on a GPU, or None.

    Code with the suffix `a` runs on one chip, and other code on later minors too.
    """
    fitting = [
        (int(match[1]), match[2] == "a", name)
        for name in names
        if (match := _PROVIDER.fullmatch(name))
        and int(match[1]) in ([sm] if match[2] == "a" else range(sm - sm % 10, sm + 1))
    ]
    return max(fitting)[-1] if fitting else None
