"""The real programs accept what emit writes, and read the same text out of it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings

from support import awkward, consumers, gguf_files
from support.awkward import TOKEN
from support.commands import TEST_MODEL, run
from support.engines import free_port, wait_for

pytestmark = pytest.mark.full

IMAGE = ("--image", "vllm/vllm-openai:v0.25.1")
VARIANTS = [(), IMAGE, ("--guard",), ("--together",), ("--together", "--engine", "sglang", "--", "--api-key", TOKEN)]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}; see .ci/tools")


def output_of(*argv, **env):
    done = subprocess.run(argv, capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def emit(cli, tmp_path):
    """Gives the files that were written."""

    def write(target, *words):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        result = cli("emit", target, "--hardware", "h100", "-o", f"{tmp_path}/out/", "--json", *words)
        assert result.code == 0, result.advice
        return [file["path"] for file in result.json["files"]]

    return write


@needs("shellcheck")
@pytest.mark.parametrize("variant", VARIANTS)
def test_shellcheck(emit, model, variant):
    assert output_of("shellcheck", *emit("shell", model(), model("hybrid"), *variant)) == ""


@needs("shellcheck")
@pytest.mark.parametrize("target", ["shell", "docker", "podman"])
@settings(max_examples=25)
@given(launch=awkward.launches)
@example(launch=awkward.EVERYTHING)
def test_shellcheck_with_awkward_text(emit, tmp_path, target, launch):
    model, words = launch.words(tmp_path)
    assert output_of("shellcheck", *emit(target, model, *words)) == ""


@needs("systemd-analyze")
@pytest.mark.parametrize("scope", ["--user", "--system"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_systemd_verifies_the_units(emit, model, tmp_path, scope, variant):
    units = emit("systemd", model(), model("hybrid"), *[scope] * (scope == "--system"), *variant)
    Path(units[0]).with_name("docker.service").write_text("[Service]\nExecStart=/bin/true\n")
    assert output_of("systemd-analyze", "verify", scope, *units, XDG_RUNTIME_DIR=str(tmp_path)) == ""


@needs("systemd-analyze")
@settings(max_examples=25)
@given(launch=awkward.launches)
@example(launch=awkward.EVERYTHING)
def test_systemd_reads_awkward_text_unchanged(emit, tmp_path, launch):
    model, words = launch.words(tmp_path)
    (unit,) = emit("systemd", model, *words)
    assert output_of("systemd-analyze", "verify", unit) == ""
    dump = output_of("systemd-analyze", "verify", unit, SYSTEMD_LOG_LEVEL="debug")
    line = re.search(r"-> ExecStart:\n\s*Command Line: (.*)", dump)[1]
    # It prints the words that it parsed with C escapes, before it turns $$ into $.
    words = (quoted or bare for quoted, bare in re.findall(r'"((?:\\.|[^"\\])*)"|([^ ]+)', line))
    argv = [consumers.unescaped(re.sub(r"\\(.)", lambda m: m[1] if m[1] in "$`" else m[0], w)) for w in words]
    assert not any("$" in word.replace("$$", "") for word in argv)
    note = re.search(r"Environment: NOTE=(.*?)\n\t+Environment: ", dump, re.DOTALL)[1]
    launch.assert_arrived(model, [word.replace("$$", "$") for word in argv], {"NOTE": note})


@needs("docker-compose")
@pytest.mark.parametrize("variant", [each for each in VARIANTS if "--guard" not in each])
def test_compose_accepts_the_file(emit, model, variant):
    (file,) = emit("compose", model(), model("hybrid"), *variant)
    text = output_of("docker-compose", "-f", file, "--profile", "*", "config", "--format", "json", SGLANG_API_KEY=TOKEN)
    assert json.loads(text)["services"].keys() == {"tiny", "hybrid"}


@needs("docker-compose")
@settings(max_examples=25)
@given(launch=awkward.launches)
@example(launch=awkward.EVERYTHING)
def test_compose_reads_awkward_text_unchanged(emit, tmp_path, launch):
    model, words = launch.words(tmp_path)
    (file,) = emit("compose", model, *words)
    text = output_of("docker-compose", "-f", file, "config", "--format", "json", HF_TOKEN=TOKEN, VLLM_API_KEY=TOKEN)
    (service,) = json.loads(text.replace("$$", "$"))["services"].values()  # it prints a file that it could read again
    launch.assert_arrived(model, service["command"], service["environment"])
    assert (service["volumes"][0]["source"], service["environment"]["VLLM_API_KEY"]) == (model, TOKEN)


def test_an_installed_plug_in_adds_a_target_and_a_gpu(model, tmp_path, monkeypatch):
    source = shutil.copytree(Path(__file__).parents[1] / "plugin", tmp_path / "plugin")
    output_of(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    result = run("emit", "procfile", model(), "--hardware", "acme-48", "--json").json
    assert (result["files"][0]["name"], result["models"][0]["hardware"]) == ("Procfile", "Acme 48")


@pytest.mark.parametrize("target", ["shell", "llama-swap"])
def test_real_vllm_serves_from_the_output(real_engines, tmp_path, monkeypatch, target):
    import openai

    port = free_port()
    assert run("pull", TEST_MODEL, seconds=600).code == 0
    words = ("--engine-path", real_engines / "vllm-cpu", "--context", "2048", "--port", port, "--name", "it's $small")
    assert run("emit", target, TEST_MODEL, *words, "-o", "out", "--", "--api-key", "other").code == 0
    monkeypatch.setenv("VLLM_API_KEY", TOKEN)
    argv, env = (
        ([tmp_path / "out"], {}) if target == "shell" else consumers.llama_swap(Path("out").read_text(), port=port)
    )
    # As llama-swap starts it: no shell, a process group, and its own environment beneath the entry's.
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "VLLM_API_KEY": TOKEN} | env
    with subprocess.Popen(argv, env=env, cwd="/", process_group=0) as server:
        try:
            wait_for(lambda: server.poll() is not None or consumers.is_healthy(port), 600)
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=TOKEN)
            question = [{"role": "user", "content": "What is the capital of France?"}]
            answer = client.chat.completions.create(
                model="it's $small", messages=question, temperature=0, max_tokens=12
            )
            assert "Paris" in answer.choices[0].message.content
        finally:
            os.killpg(server.pid, signal.SIGTERM)


@pytest.mark.parametrize(
    ("target", "validator"),
    [
        pytest.param(target, validator, marks=needs(validator[0]))
        for target, validator in {
            **dict.fromkeys(("shell", "docker", "podman"), ("shellcheck", "{}")),
            "systemd": ("systemd-analyze", "verify", "{}"),
            "compose": ("docker-compose", "-f", "{}", "config", "--quiet"),
        }.items()
    ],
)
def test_the_output_for_a_gguf_model_is_valid(emit, tmp_path, target, validator):
    program = consumers.recorder(tmp_path / "bin/llama-server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(program.parent), prepend=":")
        path = gguf_files.write_model(tmp_path / "a $b.gguf")
        (file,) = emit(target, path, "--engine-version", "b9222", "--", "--api-key", TOKEN)
    assert output_of(*(word.format(file) for word in validator), LLAMA_API_KEY=TOKEN) == ""
