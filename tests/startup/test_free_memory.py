"""The wait for a stopped engine's memory."""

from dataclasses import replace

import pytest

from sparkserve import disk
from sparkserve.core.events import Reporter
from sparkserve.core.units import GIB
from sparkserve.hardware import detect, named
from sparkserve.resolve import plans
from sparkserve.startup import free_memory
from sparkserve.store import servers
from support.projects import make_options


def test_it_waits_while_memory_comes_back():
    readings, told = [10 * GIB, 40 * GIB, 90 * GIB], []
    assert free_memory.wait_while_rising(
        lambda: readings.pop(0) if readings else 90 * GIB, 10 * GIB, 0.3, lambda: told.append(1)
    )
    assert (readings, told) == ([], [1])
    assert not free_memory.wait_while_rising(lambda: 10 * GIB, 10 * GIB, 0.02, lambda: told.append(2))


@pytest.mark.parametrize(("held", "waits"), [(GIB // 2, False), (10 * GIB, True)])
def test_a_restart_waits_only_if_there_is_memory_to_come_back(model, monkeypatch, held, waits):
    machine = replace(named.load_machine("h100"), detected=True)
    monkeypatch.setattr(detect, "detect_machine", lambda _: machine.with_memory(free=machine.total_bytes - held))
    planned = plans.plan_model(str(model("dense-8b")), make_options(engine="vllm", engine_version="0.35.0"))
    disk.write(servers.locate_log("stopped"), "")
    monkeypatch.setattr(detect, "detect_machine", lambda _: machine)
    again = free_memory.replan_if_memory_freed(planned, Reporter())
    assert again.plan.facts.machine.free_bytes == (machine if waits else planned.plan.facts.machine).free_bytes
