"""The guard of the host's memory, and the stop command that runs however a server ends."""

import signal
from dataclasses import replace

import psutil
import pytest

from sparkserve.core.units import GIB
from sparkserve.runtime import launch
from sparkserve.runtime.keeper import memory_guard
from support.engines import is_alive, wait_for


def change_launch(monkeypatch, **changes):
    prepare = launch.prepare_launch
    monkeypatch.setattr(launch, "prepare_launch", lambda *arguments: replace(prepare(*arguments), **changes))


def test_the_guard_kills_and_says_what_to_change(up, cli, monkeypatch):
    monkeypatch.setattr(
        memory_guard, "measure_memory", lambda: (2**60, 0)
    )  # only the keeper sees that the floor is crossed
    result = up("--min-free", "900TiB", "--memory", "3GiB")
    assert (result.code, result.codes) == (1, ["memory-guard"])
    assert "the floor is 921,600.0 GiB" in result.advice
    assert "--context" in result.advice
    assert "The plan leaves the host" in result.err
    assert cli("diagnose", "--json").codes == cli("ps", "--json").codes == ["memory-guard"]


def test_a_floor_that_is_already_crossed_starts_nothing(up, children):
    result = up("--min-free", "900TiB")
    assert (result.code, result.codes, children()) == (1, ["memory-guard"], [])


def test_the_guard_is_on_by_default_only_for_unified_memory(up, on_gpu):
    assert up("--hardware", "dgx-spark", "--name", "a", **on_gpu).json["min_free_bytes"] == 3 * GIB
    assert up("--hardware", "h100", "--name", "b", **on_gpu).json["min_free_bytes"] is None


@pytest.mark.parametrize("ending", ["down", "engine killed", "keeper killed"])
def test_the_stop_command_runs_however_it_ends(up, cli, monkeypatch, tmp_path, ending):
    marker = tmp_path / "it's $stopped"
    change_launch(monkeypatch, stop_command=("touch", str(marker)))
    engine = psutil.Process(up().json["pid"])
    assert not marker.exists()
    if ending == "down":
        cli("down")
    else:
        (engine if ending == "engine killed" else engine.parent()).send_signal(signal.SIGKILL)
    wait_for(lambda: marker.exists() and not is_alive(engine.pid))
