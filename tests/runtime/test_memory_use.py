"""A server's memory is measured over all its processes, and no others."""

import asyncio
import os
import subprocess
import sys
import threading
from dataclasses import replace

import msgspec
import pytest

from sparkserve.core.machine import Gpu, GpuProcess
from sparkserve.core.units import GIB, MIB
from sparkserve.gateway.meter import MemoryMeter
from sparkserve.hardware import detect
from sparkserve.runtime import memory_use
from sparkserve.store.servers import ServerRecord

# A parent and its child, which share 100 MiB. The child then takes 100 MiB more.
FAMILY = """
import os, sys
shared = b"x" * (100 << 20)
if not os.fork():
    own = b"y" * (100 << 20)
    print(os.getpid(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def family():
    with subprocess.Popen(
        [sys.executable, "-S", "-c", FAMILY], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        yield parent.pid, int(parent.stdout.readline())


def make_record(pid, measured_on):
    return ServerRecord("a", "a", "", 0, "", "vllm", "0.35.0", pid=pid, measured_on=measured_on)


def test_shared_pages_of_a_cpu_engine_count_once(family):
    assert 200 * MIB < memory_use.measure_servers([make_record(family[0], "host")])["a"] < 250 * MIB


def test_a_gpu_engine_is_summed_on_its_fullest_gpu(family, monkeypatch):
    parent, child = family
    uses = [{parent: GIB, child: 20 * GIB, os.getpid(): 30 * GIB}, {child: 19 * GIB}]
    lists = [tuple(GpuProcess(pid, "python", held) for pid, held in each.items()) for each in uses]
    gpus = tuple(Gpu("H100", 90, 80 * GIB, GIB, index, None, each) for index, each in enumerate(lists))
    monkeypatch.setattr(detect, "detect_machine", lambda _: replace(detect.detect_host(), gpus=gpus))
    assert memory_use.measure_servers([make_record(parent, "gpu")]) == {"a": 21 * GIB}


def test_a_server_that_no_gpu_lists_has_no_figure(family):
    assert memory_use.measure_servers([make_record(family[0], "gpu")]) == {}


def test_a_record_of_an_earlier_release_opens_and_has_no_figure(family):
    fields = {"name": "a", "served_name": "a", "url": "", "port": 1, "model": "", "engine": "", "engine_version": ""}
    record = msgspec.convert(fields | {"pid": family[0], "version": 1}, ServerRecord)
    assert memory_use.measure_servers([record]) == {}


def test_the_gateway_does_not_wait_for_a_driver_that_hangs(monkeypatch):
    answers, calls = threading.Event(), []
    monkeypatch.setattr(memory_use, "measure_servers", lambda _: calls.append(1) or (answers.wait(60) and {"a": 7}))

    async def read():
        meter = MemoryMeter()
        assert [await meter.read(), await meter.read()] == [{}, {}]
        answers.set()
        while not (held := await meter.read()):
            await asyncio.sleep(0.01)
        return held

    assert asyncio.run(read()) == {"a": 7}
    assert len(calls) == 1
