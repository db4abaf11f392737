"""The Python API, and the names that programs and plug-ins rely on."""

import dataclasses
import inspect
import pkgutil

import httpx
import pytest

import sparkserve
from sparkserve import cli
from sparkserve.core.options import DECLARATIONS
from sparkserve.store import servers
from support.engines import free_port, is_alive

_REPORT = "verdict model commit engine engine_version hardware context argv env memory decode_ceiling_tok_s"
# The fields that the manual shows, by class.
DOCUMENTED_FIELDS = {
    "sparkserve:Plan": f"{_REPORT} decisions findings nodes",
    "sparkserve:Check": f"{_REPORT} decisions findings corrected_verdict",
    "sparkserve.core.traits:Traits": "family abilities tasks adapters keys",
    "sparkserve.emit.job:Container": "image name entrypoint command env passed mounts volumes publish gpus runtime",
    "sparkserve.emit.job:Job": "servers together system",
    "sparkserve.emit.job:Server": "name slug served_name argv env path secrets url start_seconds stop_seconds "
    "stop_argv sequences ttl aliases notes resident supervised container",
}
DOCUMENTED_CLASSES = [
    "sparkserve.core.engine:Engine",
    "sparkserve.emit.job:Variable",
    "sparkserve.engines.dialect:Dialect",
    "sparkserve.engines.vllm:Vllm",
]


@pytest.mark.parametrize("name", sparkserve.__all__)
def test_an_exported_name_exists(name):
    assert getattr(sparkserve, name)


@pytest.mark.parametrize("name", DOCUMENTED_FIELDS)
def test_a_class_keeps_the_fields_that_the_manual_shows(name):
    fields = {field.name for field in dataclasses.fields(pkgutil.resolve_name(name))}
    assert set(DOCUMENTED_FIELDS[name].split()) - fields == set()


@pytest.mark.parametrize("name", DOCUMENTED_CLASSES)
def test_a_class_that_plug_ins_build_on_stays_where_it_was(name):
    assert isinstance(pkgutil.resolve_name(name), type)


@pytest.mark.parametrize(
    ("function", "command"), [(sparkserve.plan, "plan"), (sparkserve.check, "check"), (sparkserve.up, "up")]
)
def test_a_function_lists_the_options_of_its_command(function, command):
    options = {parameter.name for parameter in cli.group.get_command(None, command).params} & DECLARATIONS.keys()
    options = {name for name in options if DECLARATIONS[name].group != "swapping"}
    assert options - inspect.signature(function).parameters.keys() == set()


def test_up_is_silent_and_stops_its_server_however_the_block_ends(model, child_engine, children, capfd):
    where = {"engine_path": child_engine, "port": free_port()}
    with pytest.raises(KeyboardInterrupt), sparkserve.up(model(), context="1K", **where) as server:
        assert (server.model, server.plan.context) == ("tiny", 1024)
        assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 200
        raise KeyboardInterrupt
    with sparkserve.up(model(), **where) as server:
        server.stop()
        assert [is_alive(child["pid"]) for child in children()] == [False, False]
    assert (servers.list_running(), *capfd.readouterr()) == ([], "", "")


def test_up_raises_the_cause(model, child_engine, children, monkeypatch):
    with (
        pytest.raises(sparkserve.SparkserveError) as refusal,
        sparkserve.up(model("dense-8b"), hardware="h100", total_memory="8GiB"),
    ):
        pass
    assert refusal.value.exit_code == 3
    monkeypatch.setenv("CHILD_TEXT", "!" * 40)
    with (
        pytest.raises(sparkserve.SparkserveError, match="The model answers with gibberish") as failure,
        sparkserve.up(model(), engine_path=child_engine, port=free_port()),
    ):
        pass
    assert failure.value.code == "gibberish"
    assert children() and not any(is_alive(child["pid"]) for child in children())
