"""Users' text reaches the engine unchanged through every target, or is refused by name."""

import os

import pytest
from hypothesis import example, given, settings

from support import awkward, consumers
from support.awkward import TOKEN

IMAGE = ("--image", "example/engine:1", "--engine-version", "0.32.0")


def in_container(reader):
    return lambda text: consumers.container(*reader(text))


READERS = {
    "shell": ((), consumers.script),
    "llama-swap": ((), consumers.llama_swap),
    "systemd": ((), consumers.systemd),
    "docker": (IMAGE, in_container(consumers.script)),
    "compose": (IMAGE, consumers.compose),
    "podman": (IMAGE, in_container(consumers.script)),
    "llama-swap in a container": (IMAGE, in_container(consumers.llama_swap)),
    "systemd in a container": (IMAGE, in_container(consumers.systemd)),
}


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    for name in ("docker", "podman"):
        consumers.recorder(tmp_path / "bin" / name)
    consumers.recorder(tmp_path / "home/data/sparkserve/engines/vllm-0.34.0/bin/vllm")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.defpath}")
    for name in ("HF_TOKEN", "VLLM_API_KEY", "SGLANG_API_KEY"):
        monkeypatch.setenv(name, TOKEN)


@pytest.mark.parametrize("case", READERS)
@settings(max_examples=4)
@given(launch=awkward.launches)
@example(launch=awkward.EVERYTHING)
@example(launch=awkward.NO_MACROS)
def test_text_stays_text(cli, tmp_path, case, launch):
    options, read = READERS[case]
    model, words = launch.words(tmp_path)
    result = cli("emit", case.split()[0], model, "--hardware", "h100", "--json", *options, *words)
    assert TOKEN not in result.out + result.err
    if result.code:
        assert (case.split()[0], result.code, result.codes) == ("llama-swap", 2, ["cannot-carry"])
        assert repr(f"n{launch.name}") in result.advice
        assert launch != awkward.NO_MACROS
        return
    argv, env, *mounts = read(result.json["files"][0]["text"])
    launch.assert_arrived(model, argv, env)
    assert mounts == [{model: model, env["PYTHONPATH"]: env["PYTHONPATH"]}] * bool(options)


@pytest.mark.parametrize(
    ("case", "flag"), [*((case, ["--api-key", "other"]) for case in READERS), ("shell", ["--api-key=other"])]
)
def test_a_key_that_must_be_an_argument_comes_from_a_variable(cli, model, tmp_path, case, flag):
    options, read = READERS[case]
    consumers.recorder(tmp_path / "home/data/sparkserve/engines/sglang-0.5.23/bin/python3")
    where = ("--hardware", "h100", "--engine", "sglang", "--engine-version", "0.5.23", *options[:2])
    argv, env, *_ = read(cli("emit", case.split()[0], model(), "--name", "other", *where, "--", *flag).out)
    assert TOKEN not in " ".join(argv)
    assert not options or "SGLANG_API_KEY" in env  # a container gets only the variables that are named
    argv = consumers.run_sglang(argv, os.environ, tmp_path)
    assert argv[-2:] == ["--api-key", TOKEN]
    assert argv[argv.index("--served-model-name") + 1] == "other"


@pytest.mark.parametrize("target", ["shell", "llama-swap", "systemd", "docker", "compose"])
def test_bytes_that_are_not_text_are_refused(cli, model, target):
    result = cli("emit", target, model(), "--hardware", "h100", "--json", "--", "--response-role", "\udcff")
    assert (result.code, result.codes) == (2, ["cannot-carry"])
