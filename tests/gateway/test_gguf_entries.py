"""GGUF models among the gateway's, and under `bench` and `tune`. tests/full/test_real_gguf_serving.py runs them."""

from pathlib import Path

import pytest

from sparkserve.core.command import Site
from sparkserve.core.options import Options
from sparkserve.core.planned import IDLE
from sparkserve.engines import routes
from sparkserve.resolve import plans
from sparkserve.runtime import privacy
from sparkserve.sharing import swapping
from sparkserve.store.config_search import find_current_project
from support import gguf_files

WHERE = {"hardware": "h100", "engine_version": "b9222"}
FLAGS = ("--hardware", "h100", "--engine-version", "b9222")


@pytest.fixture(autouse=True)
def shared_cache(isolated, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "gguf-cache"))


def plan(keys=None, **options):
    path = gguf_files.write_model(Path("tiny.gguf"), keys=keys)
    return plans.plan_model(str(path), Options.parse(WHERE | options, find_current_project())).plan


def test_the_socket_takes_the_place_of_any_host():
    argv = privacy.build_socket_command(plan(args=["--host", "0.0.0.0"]), Site("m", "m"), Path("/run/m.sock")).argv
    assert [argv[place + 1] for place, word in enumerate(argv) if word == "--host"] == ["/run/m.sock"]


def test_the_template_says_whether_tools_are_parsed():
    assert plan().parses_tools is False
    assert plan({"tokenizer.chat_template": "{{ tools }}" + gguf_files.TEMPLATE}).parses_tools is True
    assert plan(args=["--chat-template", "chatml"]).parses_tools is None


def test_llama_servers_metrics_and_refusal_are_understood():
    page = "llamacpp:n_decode_total 41\nllamacpp:requests_processing 2\nllamacpp:requests_deferred 1\n"
    assert routes.read_load(page) == (2, 1)
    assert routes.list_work_metrics(page) == ["llamacpp:n_decode_total 41"]
    assert routes.is_too_long("request (901 tokens) exceeds the available context size (512 tokens), try increasing it")


def test_tune_offers_only_what_llama_server_has(cli):
    path = gguf_files.write_model(Path("tiny.gguf"))
    found = cli("tune", path, *FLAGS, "--workload", "code", "--dry-run", "--lossy", "--json").json["candidates"]
    assert {each["setting"] for each in found} == {"speculation", "batched_tokens"}


def test_a_model_too_large_for_the_gpu_offloads_before_a_resident_does(cli):
    for name in ("qwen3-8b", "gpt-oss-120b"):
        gguf_files.write_model(Path(f"{name}.gguf"), name)
    Path("sparkserve.toml").write_text(
        'version = 1\n[models.small]\nmodel = "qwen3-8b.gguf"\nresident = true\n'
        '[models.large]\nmodel = "gpt-oss-120b.gguf"\nsleep_level = 1\n'
    )
    options = Options.parse(WHERE | {"hardware": "rtx-4090"}, find_current_project())
    small, large = swapping.plan_division((), options, IDLE).allotments.values()
    assert small.model.plan.memory.offloaded_bytes == 0 < large.model.plan.memory.offloaded_bytes
    assert (large.level, large.sleep_reason) == (0, "llama.cpp cannot be put to sleep.")
