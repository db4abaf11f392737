"""Starts from a spare process. The engine is a real child process, whose imports leave a trace."""

import contextlib
import json
import os
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from sparkserve.core.events import Reporter
from sparkserve.library.cleanup import in_use
from sparkserve.placement import environment
from sparkserve.resolve import plans
from sparkserve.runtime import supervisor
from sparkserve.runtime.keeper.messages import STOP_QUICKLY
from sparkserve.runtime.spare import Spare
from sparkserve.startup.start import StartOptions, start
from support import engines, gateways
from support.engines import free_port, is_alive, wait_for
from support.projects import make_options

MARK = "a spare process has imported the engine"
MODULE = {"vllm": "vllm/entrypoints/cli/serve.py", "sglang": "sglang/srt/server_args.py"}


def add_module(engine, name, trace, more=""):
    """Give the engine a module that a spare imports. It writes its pid to `trace`."""
    path = next(engine.glob("lib/python*/site-packages")) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"import os\nwith open({str(trace)!r}, 'a') as file: print(os.getpid(), file=file)\n{more}\n")
    return path


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace").touch()
    return tmp_path / "trace"


@pytest.fixture
def list_spares(trace):
    return lambda: [int(pid) for pid in trace.read_text().split()]


@pytest.fixture
def engine(tmp_path, trace, children):
    folder = engines.environment(tmp_path / "vllm")
    add_module(folder, MODULE["vllm"], trace)
    return folder


@pytest.fixture
def plan(model, engine):
    folder, port = str(model()), free_port()
    return lambda **more: plans.plan_model(folder, make_options(**{"engine_path": str(engine), "port": port} | more))


@contextlib.contextmanager
def start_with_spare(made_for, model=None, meanwhile=lambda: None):
    with Spare() as spare:
        spare.make(made_for)
        spare.wait_until_ready()
        meanwhile()
        with start([model or made_for], StartOptions(verify=False, force=True, spare=spare), Reporter()) as (ready,):
            yield ready


def test_a_spare_becomes_the_very_engine_that_the_command_gives(plan, children, list_spares):
    model = plan(env={"SOME": "thing"}, args=("--seed", "7"))
    with start([model], StartOptions(verify=False), Reporter()):
        pass
    with start_with_spare(model) as ready:
        plain, spared = children()
        assert [spared["pid"]] == list_spares() == [ready.process.server.pid]
        assert spared["argv"] == plain["argv"]
        assert spared["env"] == plain["env"]
        assert MARK in ready.process.server.log.read_text()
    assert not is_alive(spared["pid"])


def test_sglang_has_one_too(plan, tmp_path, trace, children, list_spares):
    folder = engines.environment(tmp_path / "sglang", "sglang", "0.5.23")
    add_module(folder, MODULE["sglang"], trace)
    with start_with_spare(plan(engine="sglang", engine_path=str(folder), hardware="h100")):
        assert [children()[0]["pid"]] == list_spares()
        assert children()[0]["argv"][0].endswith("sglang/launch_server.py")


def test_other_variables_get_a_plain_start(plan, children, list_spares):
    with start_with_spare(plan(env={"SOME": "thing"}), plan(env={"SOME": "other"})) as ready:
        assert children()[0]["env"]["SOME"] == "other"
        assert MARK not in ready.process.server.log.read_text()
        assert not is_alive(list_spares()[0])


@pytest.mark.parametrize("change", ["edit", "install", "death"])
def test_a_stale_or_dead_spare_gives_a_plain_start(plan, engine, trace, list_spares, change):
    changes = {
        "edit": lambda: add_module(engine, MODULE["vllm"], trace, "# newer"),
        "install": (next(engine.glob("lib/python*/site-packages")) / "plugin-1.dist-info").mkdir,
        "death": lambda: (os.kill(list_spares()[0], signal.SIGKILL), wait_for(lambda: not is_alive(list_spares()[0]))),
    }
    with start_with_spare(plan(), meanwhile=changes[change]) as ready:
        assert MARK not in ready.process.server.log.read_text()


def test_an_import_that_fails_leaves_nothing_behind(plan, engine, trace, children):
    add_module(engine, "vllm/v1/engine/async_llm.py", trace, "os.environ['HALF'] = 'done'\nraise ImportError")
    with start_with_spare(plan()) as ready:
        assert "up to vllm.entrypoints.cli.serve" in ready.process.server.log.read_text()
        assert "HALF" not in children()[0]["env"]


def test_a_start_that_only_a_spare_fails_is_made_plainly_and_ends_the_spares(plan, engine, trace, tmp_path):
    (tmp_path / "crash").write_text("RuntimeError: Cannot re-initialize CUDA in forked subprocess.")
    add_module(engine, MODULE["vllm"], trace, f"os.environ['CHILD_CRASH'] = {str(tmp_path / 'crash')!r}")
    with start_with_spare(model := plan()) as ready:
        assert [each.code for each in ready.findings if each.code in ("spare-failed", "retry")] == ["spare-failed"]
        assert ready.model.plan.env == model.plan.env


def test_a_launcher_that_is_no_python_script_gets_no_spare(plan, engine, list_spares):
    model, script = plan(), engine / "bin" / "vllm"
    script.rename(real := script.with_name("real"))
    script.write_text(f'#!/bin/sh\n# __main__\nexec {real} "$@"\n')
    script.chmod(0o755)
    with start_with_spare(model):
        assert list_spares() == []


def test_prune_sees_a_spares_engine_and_then_its_flags(plan, engine, tmp_path):
    def is_held(path):
        holders = [each for each in in_use.list_running() if "process" in each.label]
        return any(held.is_relative_to(path) for each in holders for held in map(Path, each.paths))

    (tokenizer := tmp_path / "tokenizer").mkdir()
    seen = []
    model = plan(args=("--tokenizer", str(tokenizer)))
    with start_with_spare(model, meanwhile=lambda: seen.extend([is_held(engine), is_held(tokenizer)])):
        assert [*seen, is_held(tokenizer)] == [True, False, True]


def test_restart_imports_before_it_stops_the_old_server(cli, model, engine, trace, tmp_path, children, list_spares):
    assert cli("up", model(), "-d", "--no-verify", "--port", free_port(), "--engine-path", engine).code == 0
    seen = tmp_path / "seen"
    look = f"import time\ntime.sleep(0.5)\nos.kill({children()[0]['pid']}, 0)\nopen({str(seen)!r}, 'w').close()"
    add_module(engine, MODULE["vllm"], trace, look)
    assert cli("restart").code == 0
    assert seen.exists()
    assert [children()[1]["pid"]] == list_spares()
    assert is_alive(children()[1]["pid"])  # it has outlived the command that made it


def test_the_gateway_keeps_one_ready_and_it_dies_with_the_gateway(
    model, engine, children, list_spares, tmp_path_factory, monkeypatch
):
    # Under a longer path the engine gets a secret in place of a socket, which no spare was made with.
    (state := Path(os.environ["XDG_STATE_HOME"])).mkdir(parents=True, exist_ok=True)
    (short := tmp_path_factory.mktemp("s") / "s").symlink_to(state)
    monkeypatch.setenv("XDG_STATE_HOME", str(short))
    gateways.write_config(engine, model(), first={}, second={})
    gateway = gateways.Gateway.start("--no-verify")
    for count, name in enumerate(("first", "second"), 1):
        wait_for(lambda count=count: len(list_spares()) == count)
        body = {"model": name, "prompt": "Hello"}
        assert httpx.post(f"{gateway.url}/v1/completions", json=body, timeout=60).is_success
        assert children()[-1]["pid"] == list_spares()[count - 1]
    wait_for(lambda: len(list_spares()) == 3)
    psutil.Process(list_spares()[-1]).parent().parent().kill()
    wait_for(lambda: not any(map(is_alive, list_spares())))


@pytest.mark.parametrize(("shares", "is_quick"), [(False, True), (True, False)])
def test_a_quick_stop_spares_an_engine_that_must_clear_up(plan, engine, trace, tmp_path, shares, is_quick):
    shared, done = f"/dev/shm/sparkserve-test-{os.getpid()}", tmp_path / "done"
    lines = [
        "import mmap, signal, time",
        f"file = open({shared!r}, 'w+b'); file.truncate(1); held = mmap.mmap(file.fileno(), 1)" if shares else "",
        f"def clear_up(*_): time.sleep(1.5); open({json.dumps(str(done))}, 'w').close(); os._exit(0)",
        "signal.signal(signal.SIGTERM, clear_up)",
    ]
    add_module(engine, MODULE["vllm"], trace, "\n".join(lines))
    with start_with_spare(plan()) as ready:
        supervisor.stop_servers([ready.process.server], STOP_QUICKLY)
    Path(shared).unlink(missing_ok=True)
    assert done.exists() != is_quick


def test_a_fork_that_hangs_is_spawned(plan, tmp_path, children, monkeypatch):
    folder = engines.environment(tmp_path / "forking", version="0.25.1")
    script = folder / "bin" / "vllm"
    hang = "def main():\n    time.sleep(99 * (os.environ['VLLM_WORKER_MULTIPROC_METHOD'] == 'fork'))\n"
    script.write_text(script.read_text().replace("def main():\n", hang))
    limits = iter([1, 60])
    monkeypatch.setattr(environment, "choose_start_timeout", lambda plan: next(limits))
    model = plan(engine_path=str(folder), hardware="h100")
    with start([model], StartOptions(verify=False, force=True), Reporter()):
        assert children()[-1]["env"]["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
