"""What a start is said to be doing, and for how long."""

import os
from types import SimpleNamespace

from sparkserve.engines import registry
from sparkserve.runtime import start_clock
from sparkserve.runtime.log_reader import LogReader
from sparkserve.startup import start_times


def test_a_short_compile_does_not_name_the_rest_of_its_phase(tmp_path, monkeypatch):
    time = SimpleNamespace(now=0, monotonic=lambda: time.now)
    for module in (start_clock, start_times):
        monkeypatch.setattr(module, "time", time)
    log = LogReader(tmp_path / "log", registry.find_engine("vllm"))
    clock = start_clock.StartClock(100, os.getpid(), log, in_container=False)
    monkeypatch.setattr(clock, "_measure_compilers", lambda: {7: time.now} if 5 <= time.now < 8 else {})
    watch = start_times.Stopwatch(lambda _: None)
    for time.now in range(61):
        watch(clock.describe_phase())
    assert watch.read_phases() == {"starting Python": 49, "compiling kernels, while starting Python": 11}
    assert clock.seconds_left == 100 + 3 - 60
