"""What `up` does with an API key, and which addresses it then accepts."""

import pytest

from sparkserve.core.errors import SparkserveError
from sparkserve.engines import middleware
from sparkserve.resolve import lineup
from sparkserve.runtime import api_key, launch
from support.engines import free_port
from support.projects import make_options

SGLANG = {"engine": "sglang", "engine_version": "0.5.23"}
OPEN_ENGINES = [
    {"engine": "transformers"},
    {"args": ["--grpc"]},
    {"env": {"VLLM_USE_RUST_FRONTEND": "1"}},
    SGLANG | {"args": ["--grpc-mode"]},
    SGLANG | {"task": "transcribe"},
]


@pytest.fixture
def prepare(model, monkeypatch):
    def prepare_launch(**values):
        (planned,) = lineup.plan_models(
            [str(model())], make_options(**{"hardware": "h100", "port": free_port()} | values)
        )
        return launch.prepare_launch(planned)

    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    return prepare_launch


def list_codes(prepared, host):
    return [finding.code for finding in api_key.check_exposure(prepared.plan, host, prepared.key)]


def test_vllm_gets_the_middleware_last_and_keeps_the_users_path(prepare, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/mine")
    prepared = prepare(args=["--middleware", "my.Logger"])
    assert prepared.command.argv[-4:] == ("--middleware", "my.Logger", "--middleware", middleware.NAME)
    assert prepared.environment["PYTHONPATH"] == f"{middleware.locate_folder()}:/mine"


@pytest.mark.parametrize("values", [{}, {"args": ["--api-key", "typed"]}])
def test_a_release_that_records_its_variables_gets_the_key_in_another(prepare, monkeypatch, values):
    monkeypatch.setenv("VLLM_API_KEY", "inherited")
    prepared = prepare(engine_version="0.25.1", **values)
    assert (prepared.environment["VLLM_API_KEY"], prepared.environment["SPARKSERVE_API_KEY"]) == ("", prepared.key)


def test_a_container_gets_the_middleware_and_an_inherited_key(prepare, monkeypatch):
    monkeypatch.delenv("SPARKSERVE_API_KEY")
    monkeypatch.setenv("VLLM_API_KEY", "inherited")
    argv, folder = prepare(image="vllm/vllm-openai:v0.32.0").command.argv, middleware.locate_folder()
    assert {"VLLM_API_KEY", f"PYTHONPATH={folder}", f"type=bind,source={folder},target={folder},readonly"} < {*argv}


@pytest.mark.parametrize(("host", "found"), [("127.0.0.1", []), ("::1", []), ("0.0.0.0", ["open-to-network"])])
def test_no_key_draws_a_warning_beyond_loopback(prepare, monkeypatch, host, found):
    monkeypatch.delenv("SPARKSERVE_API_KEY")
    assert list_codes(prepare(), host) == found


@pytest.mark.parametrize(("values", "found"), [({}, []), (SGLANG, ["open-routes"])])
def test_a_key_that_guards_the_model_allows_any_address(prepare, values, found):
    assert list_codes(prepare(**values), "::") == found


@pytest.mark.parametrize("values", OPEN_ENGINES)
def test_a_model_that_the_key_does_not_guard_stays_on_loopback(prepare, values):
    prepared = prepare(**values)
    assert list_codes(prepared, "127.0.0.1") == ["key-ignored"]
    with pytest.raises(SparkserveError) as refusal:
        list_codes(prepared, "0.0.0.0")
    assert "sparkserve serve" in refusal.value.fix


def test_force_does_not_open_it(cli, model, child_engine, children, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    where = ("--engine-path", child_engine, "--host", "0.0.0.0", "--port", free_port())
    result = cli("up", model(), "-d", "--json", "--force", *where, "--", "--grpc")
    assert (result.code, result.codes[-1], children()) == (1, "open-routes", [])
