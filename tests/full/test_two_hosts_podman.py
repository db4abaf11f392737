"""`up --hosts --image`, where each test host has a podman store of its own."""

import os
import subprocess
from pathlib import Path

import pytest
from test_podman import IMAGE, containers, image, podman, pytestmark, shared_probe  # noqa: F401

from support.engines import wait_for
from support.hosts import joined


@pytest.fixture
def hosts(tmp_path):
    store = f'[storage]\ndriver = "overlay"\ngraphroot = "{tmp_path}/graph"\nrunroot = "{tmp_path}/run"\n'
    Path("storage.conf").write_text(store)
    env = {"CONTAINERS_CONF": os.environ["CONTAINERS_CONF"], "CONTAINERS_STORAGE_CONF": tmp_path / "storage.conf"}
    with joined(tmp_path / "hosts") as made:
        made.start_sshd("b", env=env)
        yield made


def test_each_rank_runs_in_a_container_and_none_is_left(hosts, model):
    def on_b(*words, **options):
        argv = hosts.inside("a", hosts.folder / "bin/ssh", "b", "podman", *words)
        return subprocess.run(argv, capture_output=True, text=True, check=True, **options).stdout

    words = ("up", model(), "--image", IMAGE, "--hosts", "a,b", "-d", "--json")
    assert f"The node b lacks the image {IMAGE}" in hosts.run(*words).advice
    assert podman("save", "--output", "image.tar", IMAGE).returncode == 0
    on_b("load", "--input", Path("image.tar").absolute())
    result = hosts.run(*words)
    assert result.code == 0, result.err
    (worker,) = wait_for(lambda: [each for each in hosts.processes("b") if each.name() == "vllm"])
    assert "--headless" in worker.cmdline()
    assert worker.environ()["GLOO_SOCKET_IFNAME"] == "cable-b"
    assert len(containers()) == len(on_b("ps", "--quiet").split()) == 1
    assert hosts.run("down").code == 0
    assert not containers()
    wait_for(lambda: not on_b("ps", "--all", "--quiet"), 20)
