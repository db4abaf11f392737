"""What a spare process imports of an engine, before it is given its command."""

from msgspec import Struct

from sparkserve.core.units import MIB

SPARE_BYTES = 1200 * MIB  # of the host's memory, while it waits


class Preloads(Struct, frozen=True):
    """Modules beyond those of the engine's launcher. The spare stops before the first that fails or starts CUDA."""

    modules: tuple[str, ...]  # those of the engine's own that a release lacks are left out
    forks: bool = False  # its workers may be forked, so not even CUDA's driver may have been started
