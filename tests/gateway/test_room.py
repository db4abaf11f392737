"""The room that a gateway plans for."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from sparkserve.core.units import GIB
from sparkserve.gateway import memory
from sparkserve.hardware import named


@pytest.mark.parametrize("hardware", ["h100", "dgx-spark"])
def test_memory_that_our_own_servers_hold_is_planned_as_free_and_other_programs_is_not(hardware):
    idle = named.load_machine(hardware, Path.cwd())
    busy = idle.with_memory(free=idle.free_bytes - 50 * GIB)
    assert (
        memory.add_back_servers(busy, [SimpleNamespace(memory_bytes=40 * GIB)]).free_bytes == idle.free_bytes - 10 * GIB
    )
    assert memory.add_back_servers(busy, [SimpleNamespace(memory_bytes=60 * GIB)]).free_bytes == idle.free_bytes
