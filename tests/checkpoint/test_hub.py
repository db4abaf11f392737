"""Reading and downloading from a Hub on loopback, through the real client."""

import shutil
import signal
import threading
from types import SimpleNamespace

import pytest

from sparkserve.checkpoint import cache, download
from sparkserve.checkpoint import hub as hub_client
from support.commands import finish, run, spawn
from support.engines import free_port, wait_for
from support.hub import TOKEN
from support.repos import REPO, SPARK, cached, publish, publish_too_large, weight_bytes

SHARD = "model-00001-of-00002.safetensors"


def assert_cached_whole(hub, commit):
    for name, data in hub.commits[REPO, commit].items():
        assert (cached(commit) / name).read_bytes() == data


def test_plan_reads_one_commit_and_no_weights(hub, cli):
    commit = publish(hub)
    hub.before_reply = lambda path: "/resolve/" in path and hub.heads.update({REPO: "0" * 40})  # main moves meanwhile
    result = cli("plan", REPO, *SPARK, "--json")
    assert (result.code, result.json["commit"]) == (0, commit)
    assert str(cached(commit)) in result.json["argv"]
    assert weight_bytes(hub) == 0
    assert not cache.locate_root().exists()


def test_headers_are_fetched_concurrently(hub, cli):
    publish(hub, shards=4)
    together = threading.Barrier(4, timeout=5)
    hub.before_reply = lambda path: path.endswith(".safetensors") and together.wait()
    assert cli("inspect", REPO).code == 0


def test_up_refuses_before_any_weights_are_fetched(hub, cli):
    publish_too_large(hub)
    assert cli("up", REPO, *SPARK).code == 3
    assert weight_bytes(hub) == 0
    assert cli("outdated", "--json").codes == ["no-models"]  # nor was the commit remembered


@pytest.mark.parametrize("names_only", [False, True])
def test_download_is_usable_by_the_library(hub, cli, names_only):
    from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download

    hub.names_only, commit = names_only, publish(hub, files={"empty.txt": ""})
    result = cli("pull", REPO)
    assert result.code == 0
    assert "100%" in result.err
    assert_cached_whole(hub, commit)
    assert snapshot_download(REPO, cache_dir=cache.locate_root(), local_files_only=True) == str(cached(commit))
    assert scan_cache_dir(cache.locate_root()).warnings == []
    hub.sent.clear()
    assert hf_hub_download(REPO, SHARD, cache_dir=cache.locate_root()) == str(cached(commit) / SHARD)
    assert hub.sent == []


def test_what_the_library_downloaded_is_not_fetched_again(hub, cli):
    from huggingface_hub import hf_hub_download

    commit = publish(hub)
    for name in hub.commits[REPO, commit]:
        hf_hub_download(REPO, name, revision=commit, cache_dir=cache.locate_root())
    assert cli("pull", REPO, "--json").json["models"][0]["repos"][0]["fetched_bytes"] == 0
    assert cli("verify", REPO, "--hash", "--json").codes == []


def test_files_that_no_engine_reads_are_skipped(hub, cli):
    unread = ("onnx/model.onnx", "README.md", "pytorch_model.bin", "model.gguf", "original/consolidated.pth")
    commit = publish(hub, files=dict.fromkeys(unread, "x"))
    assert cli("pull", REPO).code == 0
    assert {path.name for path in cached(commit).iterdir()} == hub.commits[REPO, commit].keys() - set(unread)


def test_a_cut_download_resumes_at_the_same_commit(hub, cli, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_HUB_PATIENCE", "0.01")
    commit = publish(hub, shards=1)
    total = len(hub.commits[REPO, commit]["model.safetensors"])
    hub.cut_after = total // 2
    result = cli("pull", REPO, "--json")
    assert (result.code, result.codes) == (1, ["no-network"])
    assert "what arrived is kept" in result.advice
    assert cli("plan", REPO, *SPARK, "--offline", "--json").codes == ["not-cached"]
    publish(hub, width=64)
    hub.cut_after, hub.sent = None, []
    assert cli("pull", REPO).code == 0
    assert hub.sent == [("model.safetensors", total // 2, total - total // 2)]
    assert_cached_whole(hub, commit)


def test_the_weights_go_through_the_library_for_a_user_who_asks_for_xet(hub, cli, monkeypatch):
    monkeypatch.setenv("HF_XET_HIGH_PERFORMANCE", "1")
    handed, download_one = [], hub_client.download
    monkeypatch.setattr(hub_client, "download", lambda *given: (handed.append(given[1]), download_one(*given)))
    commit = publish(hub, shards=1)
    assert (cli("pull", REPO).code, handed) == (0, ["model.safetensors"])
    assert_cached_whole(hub, commit)


def test_a_file_too_large_for_http_goes_through_the_library(hub, cli, monkeypatch):
    monkeypatch.setattr(download, "_LARGEST_OVER_HTTP", 2**17)
    commit = publish(hub)
    assert cli("pull", REPO).code == 0
    assert_cached_whole(hub, commit)


@pytest.mark.parametrize("largest_over_http", [2**40, 2**17])
def test_content_that_is_not_the_pinned_one_is_discarded(hub, cli, monkeypatch, largest_over_http):
    monkeypatch.setattr(download, "_LARGEST_OVER_HTTP", largest_over_http)
    commit = publish(hub)
    cli("pin", REPO)
    hub.commits[REPO, commit][SHARD] = hub.commits[REPO, commit][SHARD][:-1] + b"!"
    assert cli("pull", REPO, "--json").codes == ["hash"]
    assert not (cached(commit) / SHARD).exists()


def test_disk_space_is_checked_first(hub, cli, monkeypatch):
    publish(hub)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    result = cli("pull", REPO, "--json")
    assert (result.code, result.codes, hub.sent) == (1, ["disk-full"], [])
    assert "HF_HUB_CACHE" in result.advice


@pytest.mark.parametrize("pinned", [True, False])
def test_a_truncated_shard_is_named_and_fetched_again(hub, cli, tmp_path, pinned):
    commit = publish(hub)
    cli("pull", REPO)
    if not pinned:
        shutil.rmtree(tmp_path / "home/state")
    shard = (cached(commit) / SHARD).resolve()
    shard.write_bytes(shard.read_bytes()[:-1000])
    pull_code = 2 if pinned else 1  # a pin shows the gap before the pull begins; without one, its verifying fails
    for code, *words in ((2, "plan", REPO, *SPARK), (1, "verify", REPO), (pull_code, "pull", REPO)):
        result = cli(*words, "--offline", "--json")
        assert result.code == code, words
        assert f"{SHARD} of {REPO}@{commit[:7]} is truncated" in result.advice
        assert "sparkserve pull" in result.advice
    assert cli("pull", REPO).code == 0
    assert_cached_whole(hub, commit)


@pytest.mark.parametrize(
    ("status", "exit_code", "code", "advice"),
    [
        (401, 2, "no-such-model", "HF_TOKEN"),
        (404, 2, "no-such-model", "spelling"),
        (429, 1, "rate-limit", "Wait"),
        (500, 1, "hub-error", "--offline"),
    ],
)
@pytest.mark.parametrize("stage", ["/revision/", "/resolve/", "sizes"])
def test_a_refusal_is_explained(hub, cli, monkeypatch, stage, status, exit_code, code, advice):
    monkeypatch.setenv("SPARKSERVE_HUB_PATIENCE", "0.01")
    publish(hub)
    hub.names_only = stage == "sizes"
    hub.before_reply = lambda path: stage.replace("sizes", "/resolve/") in path and setattr(hub, "status", status)
    result = cli("plan", REPO, *SPARK, "--json")
    assert (result.code, result.codes) == (exit_code, [code])
    assert str(status) in result.advice
    assert advice in result.advice


def test_a_stalled_reply_times_out(hub, cli, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_HUB_TIMEOUT", "0.2")
    hub.stall()
    result = cli("plan", REPO, *SPARK, "--json")
    assert (result.code, result.codes) == (1, ["hub-stalled"])


def test_a_stalled_download_times_out(hub, cli, monkeypatch):
    publish(hub)
    cli("pin", REPO)
    monkeypatch.setenv("SPARKSERVE_HUB_TIMEOUT", "0.05")
    hub.stall()
    assert cli("pull", "--json").codes == ["hub-stalled"]


def test_ctrl_c_does_not_wait_for_a_stalled_download(hub, cli, monkeypatch):
    publish(hub)
    cli("pin", REPO)
    monkeypatch.setenv("SPARKSERVE_HUB_TIMEOUT", "600")
    hub.requests.clear()
    hub.stall()
    process = spawn("pull")
    wait_for(lambda: hub.requests)
    process.send_signal(signal.SIGINT)
    assert finish(process, 60).code == 130


def test_a_missing_repo_or_revision_is_named(hub, cli):
    publish(hub)
    assert cli("plan", "org/other", "--json").codes == ["no-such-model"]
    assert cli("plan", f"{REPO}@v2", "--json").codes == ["no-revision"]


def test_a_gated_repo_opens_with_a_token(hub, cli, monkeypatch):
    publish(hub)
    hub.gated.add(REPO)
    result = cli("plan", REPO, *SPARK, "--json")
    assert (result.code, result.codes) == (2, ["gated"])
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    result = cli("pull", REPO, "--json")
    assert result.code == 0
    assert TOKEN not in result.out + result.err


@pytest.mark.parametrize(
    ("names", "code", "advice"),
    [
        (["config.json", "model.Q6_K.gguf.part1of2"], "no-gguf", "Join them"),
        (["adapter_config.json", "adapter_model.safetensors"], "adapter", "LoRA adapter"),
    ],
)
def test_a_repo_that_is_no_model_is_told_by_its_list(hub, cli, tmp_path, names, code, advice):
    (folder := tmp_path / "upload").mkdir()
    for name in names:
        (folder / name).write_text("{}")
    hub.publish(REPO, folder)
    result = cli("up", REPO, "--json")
    assert (result.code, result.codes, hub.sent) == (2, [code], [])
    assert advice in result.advice


def test_no_network(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    result = run("up", REPO, "--json")
    assert (result.code, result.codes) == (1, ["no-network"])
    assert "Cannot reach 127.0.0.1" in result.advice


@pytest.mark.parametrize(("variable", "below"), [("HF_HOME", "hub"), ("HF_HUB_CACHE", "")])
def test_the_cache_is_where_the_variables_say(hub, cli, monkeypatch, tmp_path, variable, below):
    commit = publish(hub)
    monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    assert cli("pull", REPO).code == 0
    assert (tmp_path / "elsewhere" / below / "models--org--model/snapshots" / commit / SHARD).is_file()
