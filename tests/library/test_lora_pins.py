"""Adapters in sparkserve.toml and in the lock."""

from pathlib import Path

from support import repos
from support.adapters import write_adapter


def test_add_writes_the_adapters(cli, model):
    folder = write_adapter()
    assert cli("add", model(), "--name", "chat", "--lora", "sql=sql").code == 0
    assert cli("plan", "chat", "--hardware", "h100", "--json").flags["--lora-modules"] == f"sql={folder}"


def test_it_is_pinned_and_pulled_with_the_model(cli, hub):
    repos.publish(hub, "org/tiny")
    first = hub.publish("org/sql", write_adapter())
    Path("sparkserve.toml").write_text(
        '[models.chat]\nmodel = "org/tiny"\nlora = { sql = "org/sql" }\nhardware = "h100"\n'
    )
    for command in ("pin", "pull"):
        result = cli(command)
        assert result.code == 0, result.err
    assert first in Path("sparkserve.lock").read_text()
    second = hub.publish("org/sql", write_adapter("newer", r=64))
    flags = cli("plan", "chat", "--offline", "--json").flags
    assert flags["--lora-modules"] == f"sql={repos.cached(first, 'org/sql')}"
    assert (repos.cached(first, "org/sql") / "adapter_model.safetensors").is_file()
    assert second[:7] in cli("outdated").out
    assert cli("pin", "--update").code == 0
    assert cli("plan", "chat", "--json").flags["--max-lora-rank"] == "64"
    assert [cli(command, "org/sql", "--json").codes for command in ("plan", "inspect")] == [["adapter"]] * 2
