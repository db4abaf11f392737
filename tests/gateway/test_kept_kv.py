"""Kept KV at run time. The tests write the blocks and the shared memory that a real engine would."""

import json
import os
import shutil
import signal
import stat
from pathlib import Path

import psutil
import pytest

from sparkserve.core.units import MIB
from sparkserve.resolve import entries, plans
from sparkserve.runtime import supervisor
from sparkserve.runtime.keeper import kv_cleaner
from sparkserve.startup import rehearsal
from sparkserve.store import kept_kv, servers
from support import adapters, gateways
from support.engines import wait_for
from support.projects import make_options

ON_DISK = {"keep_kv": "8MiB"}


@pytest.fixture
def own_model(model, tmp_path):
    return Path(shutil.copytree(model(), tmp_path / "own"))


@pytest.fixture
def read_connector(children):
    """Gives the connector's config of the latest start, or None if it had none."""

    def read():
        argv = [each["argv"] for each in children() if each["event"] == "started"][-1]
        return json.loads(argv[argv.index("--kv-transfer-config") + 1]) if "--kv-transfer-config" in argv else None

    return read


@pytest.fixture
def up(cli, sleepy_engine, own_model, read_connector):
    """Starts the entry `a` anew, and gives the folder of its blocks."""

    def start(**entry):
        cli("down", "--all")
        gateways.write_config(sleepy_engine, own_model, a=ON_DISK | entry)
        result = cli("up", "a", "-d")
        assert result.code == 0, result.err
        return Path(read_connector()["kv_connector_extra_config"]["secondary_tiers"][0]["root_dir"])

    return start


def write_block(folder, number):
    path = folder / "model_r0" / f"{number:03x}" / "00_g0" / f"{number}.bin"
    path.parent.mkdir(parents=True)
    path.write_bytes(os.urandom(MIB))
    return path


def overwrite_weights(folder):
    """Change one byte, and put the time of modification back."""
    path = next(folder.glob("*.safetensors"))
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x7f")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_restart_finds_its_blocks_whatever_its_memory_or_size(up):
    block = write_block(first := up(), 0)
    assert up(memory="30GiB", keep_kv="9MiB", users=3) == first
    assert block.exists()


def test_whatever_changes_kv_has_a_folder_of_its_own(up, own_model, sleepy_engine, monkeypatch):
    folders = [up()]
    overwrite_weights(own_model)
    folders.append(up())
    folders.append(up(args=["--kv-cache-dtype", "fp8"]))
    folders.append(up(args=["--hf-overrides", '{"rope_theta": 5}']))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    folders.append(up())
    next(sleepy_engine.glob("lib/*/site-packages/vllm/__init__.py")).touch()
    folders.append(up())
    assert len(set(folders)) == len(folders)


def test_a_changed_adapter_has_a_folder_of_its_own(up):
    adapter = Path(adapters.write_adapter())
    first = up(lora={"sql": str(adapter)})
    overwrite_weights(adapter)
    assert up(lora={"sql": str(adapter)}) != first


def test_a_rehearsal_on_dummy_weights_keeps_nothing(configure):
    configure(a=ON_DISK)
    dummy = rehearsal._make_dummy(plans.plan_model(*entries.resolve_model("a", make_options())))
    with supervisor.run_engine(dummy) as process:
        assert "--kv-transfer-config" not in process.launch.command.argv
    assert kept_kv.list_owners() == {}


def test_only_the_user_can_open_the_blocks(up):
    folder = up()
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.parents[:2])} == {0o700}


def test_the_oldest_blocks_go_while_the_engine_runs(up):
    folder = up()
    blocks = [write_block(folder, number) for number in range(20)]
    wait_for(lambda: sum(block.exists() for block in blocks) < 8)
    assert (blocks[0].exists(), blocks[-1].exists()) == (False, True)


def test_blocks_from_before_a_power_cut_are_not_trusted(up, cli):
    block = write_block(folder := up(), 0)
    cli("down")
    mark = folder.parent / kv_cleaner.UNSYNCED
    assert not mark.exists()
    mark.write_text("an earlier boot")
    up()
    assert not block.exists()


@pytest.mark.parametrize("victim", ["engine", "keeper"])
def test_a_kill_leaves_no_shared_memory(up, read_connector, victim):
    up()
    (shared := Path(f"/dev/shm/vllm_offload_{read_connector()['engine_id']}.mmap")).touch()
    engine = psutil.Process(servers.require_running("a").pid)
    (engine if victim == "engine" else engine.parent()).send_signal(signal.SIGKILL)
    wait_for(lambda: not shared.exists())


def test_rm_erases_it_without_being_asked_twice(up, cli):
    write_block(up(), 0)
    cli("down")
    assert "Erased the KV that a had kept" in cli("rm", "a").out
    assert kept_kv.list_owners() == {}


def test_what_an_engine_writes_after_rm_goes_when_it_stops(up, cli):
    folder = up()
    cli("rm", "a")
    write_block(folder, 0)
    cli("down")
    assert kept_kv.list_owners() == {}


def test_prune_takes_it_only_once_nothing_wants_it(up, cli, sleepy_engine, own_model):
    block = write_block(up(), 0)
    cli("down")
    cli("prune", "--yes")
    assert block.exists()
    gateways.write_config(sleepy_engine, own_model, a={})
    assert [item["kind"] for item in cli("prune", "--yes", "--json").json["items"]] == ["kept KV"]
    assert not block.exists()


def test_a_chat_model_sleeps_without_emptying_its_ram(serve, events, read_connector):
    gateway = serve(a={"workload": "chat"}, b={})
    gateway.ask("a")
    assert list(read_connector()["kv_connector_extra_config"]) == ["cpu_bytes_to_use"]
    gateway.ask("b")
    assert events("a") == ["started", "/sleep?level=1&reset_connector=false"]


def test_a_wake_that_reads_other_weights_is_a_restart(serve, events, own_model):
    gateway = serve(a={"workload": "chat", "sleep_level": 2, "model": str(own_model)}, b={})
    for name in "ab":
        gateway.ask(name)
    overwrite_weights(own_model)
    gateway.ask("a").raise_for_status()
    assert events("a").count("started") == 2


def test_an_engine_that_fails_with_the_connector_starts_without(serve, read_connector):
    gateway = serve(a={"workload": "chat", "env": {"CHILD_REFUSES": "--kv-transfer-config"}})
    gateway.ask("a").raise_for_status()
    assert read_connector() is None
