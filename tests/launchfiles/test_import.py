"""Recipes, llama-swap configs and scripts become entries of sparkserve.toml."""

import json
import tomllib
from pathlib import Path

import pytest

COMMIT = "ab" * 20


@pytest.fixture
def imported(cli):
    def run(name, text, *words):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        result = cli("import", name, "--json", *words)
        assert result.code == 0, result.advice
        return tomllib.loads(Path("sparkserve.toml").read_text())["models"], result.advice

    return run


def test_a_version_1_recipe(imported):
    models, advice = imported(
        "chat.yaml",
        """
recipe_version: "1"
name: Chat
container: vllm-node
mods: [mods/fix-parser]
defaults: {port: 8000, host: 0.0.0.0, max_model_len: 65536, depth: 3, tensor_parallel: 2}
env: {VLLM_MARLIN_USE_ATOMIC_ADD: 1}
command: |
  vllm serve acme/chat --host {host} --port {port} --max-model-len {max_model_len} \\
    --trust-remote-code -tp {tensor_parallel} \\
    --speculative-config '{{"method":"mtp","num_speculative_tokens":{depth}}}'
""",
    )
    args = ["-tp", "2", "--speculative-config", '{"method":"mtp","num_speculative_tokens":3}']
    values = {"engine": "vllm", "image": "vllm-node", "context": 65536, "nodes": 2, "args": args}
    assert models == {"chat": {"model": "acme/chat", **values, "env": {"VLLM_MARLIN_USE_ATOMIC_ADD": "1"}}}
    assert all(lost in advice for lost in ("mods/fix-parser", "--trust-remote-code", "--host 0.0.0.0"))


def test_a_version_2_recipe_keeps_nested_json_and_runs_no_hook(imported):
    models, advice = imported(
        "r.yaml",
        f"""
recipe_version: "2"
model: acme/chat
model_revision: {COMMIT}
pre_exec: [touch ran]
defaults: {{extra: '{{"a": {{"b": {{n}}}}}}', n: 1}}
command: touch ran && vllm serve {{model}} --hf-overrides '{{extra}}' --seed {{missing}}
""",
    )
    assert models["r"]["model"] == f"acme/chat@{COMMIT}"
    assert models["r"]["args"] == ["--hf-overrides", '{"a": {"b": 1}}']
    assert all(lost in advice for lost in ("pre_exec", "the command touch", "--seed {missing}"))
    assert not Path("ran").exists()


def test_a_recipe_with_no_command_gets_its_engines_flags(imported):
    defaults = "{max_model_len: 4096, gpu_memory_utilization: 0.7, enable_metrics: true}"
    text = f"model: acme/chat\nruntime: sglang\ndefaults: {defaults}"
    entry = imported("r.yaml", text, "--name", "mine")[0]["mine"]
    assert (entry["engine"], entry["context"]) == ("sglang", 4096)
    assert entry["args"] == ["--mem-fraction-static", "0.7", "--enable-metrics"]


def test_a_llama_swap_config(imported):
    models, advice = imported(
        "config.yaml",
        """
globalTTL: 300
macros:
  bin: /opt/env/bin
  serve: ${bin}/vllm serve --served-model-name ${MODEL_ID} --port ${PORT}
models:
  chat:
    cmd: |
      ${serve} acme/chat
      # --enforce-eager
      --api-key hush --seed 7
    env: [MAX_JOBS=2, "PATH=/x:${env.PATH}"]
    aliases: [gpt]
    filters: {stripParams: top_k}
  old:
    cmd: whisper-server -m a.bin
""",
    )
    values = {"engine": "vllm", "engine_path": "/opt/env/bin/vllm", "ttl": 300, "aliases": ["gpt"]}
    assert models == {"chat": {"model": "acme/chat", **values, "args": ["--seed", "7"], "env": {"MAX_JOBS": "2"}}}
    assert all(lost in advice for lost in ("--api-key", "PATH", "old was left out"))
    assert "hush" not in advice


def test_a_script_with_a_container(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("SEED", "from the shell")
    models, advice = imported(
        "scripts/start.sh",
        """#!/bin/bash\r
docker run --rm --gpus all --privileged -p 9000:8000 -e HF_TOKEN=hush -e MAX_JOBS=2 \\\r
  -v "$(pwd)/models:/m" -v /srv/fix.py:/usr/lib/vllm/parser.py vllm/vllm-openai:v0.25.1 \\\r
  /m/chat --trust-remote-code --seed $SEED --speculative-config '{"model": "/m/draft"}'\r
""",
    )
    entry = models["chat"]
    assert (entry["model"], entry["host"], entry["port"]) == (str(tmp_path / "scripts/models/chat"), "0.0.0.0", 9000)
    assert json.loads(entry["args"][1]) == {"model": str(tmp_path / "scripts/models/draft")}
    assert (entry["env"], entry["trust_remote_code"]) == ({"MAX_JOBS": "2"}, True)
    assert all(lost in advice for lost in ("--privileged", "/srv/fix.py", "HF_TOKEN", "--seed $SEED"))
    assert "hush" not in advice


def test_a_patch_inside_the_container_is_named(imported):
    script = "docker run --entrypoint bash vllm-node -c 'pip install x && vllm serve acme/chat'"
    assert "the command pip install" in imported("start.sh", script)[1]


def test_entries_that_are_there_are_never_changed(imported):
    for seed in (1, 1, 2):
        models, _ = imported("start.sh", f"vllm serve /hub/models--acme--chat/snapshots/{COMMIT} --seed {seed}")
    assert {name: entry["args"][1] for name, entry in models.items()} == {"chat": "1", "chat-2": "2"}
    assert models["chat"]["model"] == f"acme/chat@{COMMIT}"


@pytest.mark.parametrize("target", ["shell", "llama-swap", "docker"])
def test_what_emit_wrote_comes_back_as_the_same_plan(cli, imported, model, target):
    where = ("--hardware", "h100", "--json")
    first = cli("emit", target, model("hybrid"), *where).json
    imported("emitted", first["files"][0]["text"])
    again = cli("plan", "hybrid", *where).json
    assert sorted(again["argv"]) == sorted(first["models"][0]["argv"])


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("a.sh", "echo hello", "Nothing in a.sh"),
        ("a.sh", 'vllm serve "$1"', "not known without running it"),
        ("a.yaml", "model: [", "not valid YAML"),
        ("a.yaml", "model: a/b\nruntime: trtllm", "No engine's command"),
        ("a.yaml", "model: a/b\ncommand: vllm serve {a}\ndefaults: {a: '{a}{a}'}", "without end"),
        ("a.yaml", "model: a/b\ncommand: &a [*a]", "without end"),
    ],
)
def test_bad_files(cli, name, text, advice):
    Path(name).write_text(text)
    result = cli("import", name, "--json")
    assert result.code == 2 and advice in result.advice
    assert not Path("sparkserve.toml").exists()
