"""What `emit` writes for llama.cpp, whose makers' image has curl and no Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from sparkserve.emit import pods
from support import consumers, gguf_files, manifests

WHERE = ("--hardware", "h100", "--engine-version", "b9222")
REPO = "org/Model-GGUF"


@pytest.fixture
def emit(cli, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "gguf-cache"))  # of parsed profiles
    gguf_files.write_model(tmp_path / "tiny.gguf", parts=2)
    return lambda target, *words: cli("emit", target, tmp_path / "tiny-00001-of-00002.gguf", *WHERE, *words)


@pytest.mark.parametrize("target", ["shell", "llama-swap", "systemd", "docker", "podman", "compose", "kubernetes"])
def test_check_reads_each_target_back_and_the_key_is_in_no_command(cli, emit, target, monkeypatch):
    for program in ("llama-server", "docker", "podman"):
        consumers.recorder(Path("bin", program))
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    image = (
        () if target not in ("llama-swap", "systemd") else ("--image", "ghcr.io/ggml-org/llama.cpp:server-cuda-b9222")
    )
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    written = emit(target, *image, "-o", "out/")
    assert written.code == 0, written.err
    (path,) = Path("out").iterdir()
    assert "LLAMA_API_KEY" in path.read_text()
    assert "--api-key" not in path.read_text()
    checked = cli("check", path, *WHERE)
    assert checked.code == 0, checked.out + checked.err
    assert "fits" in checked.out


def test_a_container_sees_only_the_models_files_and_is_asked_on_its_own_port(emit, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "sesame")
    text = emit("compose", "--port", "9000").out
    assert set(consumers.compose(text)[2]) == {str(path) for path in tmp_path.glob("*.gguf")}
    (service,) = yaml.safe_load(text)["services"].values()
    _, program, *_, url = service["healthcheck"]["test"]
    assert (program, url) == ("curl", "http://127.0.0.1:9000/health")
    assert "--no-healthcheck" in emit("docker").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [(("llama-swap", "--sleep"), "cannot be put to sleep"), (("shell", "--nodes", "2"), "cannot span machines")],
)
def test_sleep_and_several_machines_are_refused(emit, words, cause):
    refused = emit(*words)
    assert refused.code
    assert cause in refused.out + refused.err


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_pod_downloads_its_own_build_with_curl_and_only_once(cli, hub, tmp_path):
    wanted = gguf_files.write_model(tmp_path / "upload/A $b-Q4_K_M.gguf")
    gguf_files.write_model(tmp_path / "upload/A-Q8_0.gguf")
    commit = hub.publish(REPO, wanted.parent)
    (pod,) = manifests.list_pods(cli("emit", "kubernetes", f"{REPO}:Q4_K_M", *WHERE).out)
    download, engine = (
        manifests.resolve(pod[kind][0], {"LLAMA_API_KEY": "k"})[0] for kind in ("initContainers", "containers")
    )
    model = engine[engine.index("--model") + 1]
    assert commit in model
    argv = [word.replace(pods.HUB_CACHE, "pod") for word in download]
    subprocess.run(argv, check=True)
    subprocess.run(argv, check=True, env=os.environ | {"HF_ENDPOINT": "file:///nowhere"})
    (fetched,) = Path("pod").rglob("*.gguf*")
    assert fetched == Path(model.replace(pods.HUB_CACHE, "pod"))
    assert fetched.read_bytes() == wanted.read_bytes()


def test_a_repo_is_emitted_as_its_pinned_file_offline_and_read_back(cli, hub, tmp_path):
    commit = hub.publish(REPO, gguf_files.write_model(tmp_path / "upload/A-Q4_K_M.gguf").parent)
    assert cli("pull", f"{REPO}:Q4_K_M").code == 0
    hub.publish(REPO, gguf_files.write_model(tmp_path / "upload/A-Q8_0.gguf").parent)
    for target in ("shell", "kubernetes"):
        assert cli("emit", target, f"{REPO}:Q4_K_M", *WHERE, "--offline", "-o", f"{target}/").code == 0
        (path,) = Path(target).iterdir()
        assert f"{commit}/A-Q4_K_M.gguf" in path.read_text()
        assert "fits" in cli("check", path, *WHERE, "--offline").out
