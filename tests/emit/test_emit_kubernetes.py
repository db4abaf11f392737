"""What `emit kubernetes` writes. A real API server judges it in tests/full/test_kubernetes.py."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from hypothesis import example, given, settings

from sparkserve.engines import middleware
from support import awkward, consumers, manifests

WHERE = ("--hardware", "h100", "--engine-version", "0.32.0")
SPREAD = ("--hardware", "dgx-spark", "--nodes", "2")
SECRET = {"SPARKSERVE_API_KEY": "sesame"}


@pytest.fixture
def emit(cli):
    def write(*words):
        result = cli("emit", "kubernetes", *words)
        assert result.code == 0, result.err
        return result.out

    return write


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hüb"))
    consumers.cached_repo(tmp_path / "hüb")
    return "acme/tiny"


def read_engine(text, secret=SECRET, rank=0):
    return manifests.resolve(manifests.list_pods(text)[rank]["containers"][0], secret)


@settings(max_examples=15)
@given(launch=awkward.launches)
@example(launch=awkward.EVERYTHING)
@example(launch=awkward.Launch("$(NOTE)", "$(NOTE)", "$(VLLM_API_KEY) $$(NOTE)", "$(PYTHONPATH)"))
def test_text_stays_text(emit, tmp_path, launch):
    model, words = launch.words(tmp_path)
    text = emit(model, *WHERE, *words)
    launch.assert_arrived(model, *read_engine(text, {"VLLM_API_KEY": "k", "HF_TOKEN": "t"}))
    assert awkward.TOKEN not in text


def test_names_are_valid_and_distinct(emit, model):
    names = ["chat", "Chat", "chat.", "模型", "1", "a" * 70, "a" * 71]
    Path("sparkserve.toml").write_text("".join(f'[models."{name}"]\nmodel = "{model()}"\n' for name in names))
    found = {each["metadata"]["name"] for each in manifests.load(emit(*WHERE), "Service")}
    assert len(found) == len(names)
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,48}[a-z0-9]", name) for name in found)


def test_a_pod_downloads_the_pinned_files_and_names_no_path_of_this_machine(emit, repo, tmp_path):
    text = emit(repo, *WHERE)
    cache, name, commit, *files = manifests.resolve(manifests.list_pods(text)[0]["initContainers"][0], {})[0][3:]
    assert (name, commit) == (repo, consumers.COMMIT)
    assert "config.json" in files
    assert f"{cache}/models--acme--tiny/snapshots/{commit}" in read_engine(text)[0]
    assert str(tmp_path) not in text


def test_a_draft_is_downloaded_too(emit, model, repo):
    text = emit(model(), *WHERE, "--draft", repo)
    argv, _ = read_engine(text)
    draft = json.loads(argv[argv.index("--speculative-config") + 1])["model"]
    assert draft == f"/root/.cache/huggingface/hub/models--acme--tiny/snapshots/{consumers.COMMIT}"
    assert manifests.list_pods(text)[0]["initContainers"][0]["args"][0] == repo


def test_a_local_folder_comes_from_the_node(cli, model):
    result = cli("emit", "kubernetes", model(), *WHERE, "--json")
    (pod,) = manifests.list_pods(result.json["files"][0]["text"])
    assert [each["hostPath"]["path"] for each in pod["volumes"] if "hostPath" in each] == [str(model())]
    assert "node-path" in result.codes


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_no_pod_starts_without_the_secret(emit, repo, engine):
    with pytest.raises(KeyError, match="SPARKSERVE_API_KEY"):
        read_engine(emit(repo, "--hardware", "h100", "--engine", engine), {})


def test_the_middleware_travels(emit, repo):
    text = emit(repo, *WHERE, "--env", "PYTHONPATH=/mine")
    argv, env = read_engine(text)
    (mount,) = (m for m in manifests.list_pods(text)[0]["containers"][0]["volumeMounts"] if m["name"] == "middleware")
    assert argv[-1] == middleware.NAME
    assert env["PYTHONPATH"] == f"{mount['mountPath']}:/mine"
    assert manifests.load(text, "ConfigMap")[0]["data"] == middleware.read_files()


def test_sglang_gets_the_key(emit, repo, tmp_path):
    argv, env = read_engine(emit(repo, "--hardware", "h100", "--engine", "sglang"))
    assert consumers.run_sglang(argv, env, tmp_path)[-2:] == ["--api-key", "sesame"]


def test_the_cluster_picks_the_gpus(emit, model):
    text = emit(model(), "--hardware", "h100", "--gpus", "2")
    assert manifests.list_pods(text)[0]["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": 2}}
    assert "CUDA_VISIBLE_DEVICES" not in read_engine(text)[1]


def test_replicas_share_no_volume(emit, repo):
    text = emit(repo, *WHERE, "--replicas", "3")
    assert manifests.load(text, "Deployment")[0]["spec"]["replicas"] == 3
    assert "persistentVolumeClaim" not in text


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_ranks_find_the_first_by_its_name(emit, model, engine):
    text = emit(model(), *SPREAD, "--engine", engine)
    first, (_, headless) = manifests.load(text, "StatefulSet")[0], manifests.load(text, "Service")
    assert first["spec"]["serviceName"] == headless["metadata"]["name"]
    head = f"{first['metadata']['name']}-0.{headless['metadata']['name']}"
    for rank in (0, 1):
        argv, env = read_engine(text, rank=rank)
        assert head in [word.partition(":")[0] for word in argv]
        assert argv[argv.index("--node-rank") + 1] == str(rank)
        assert env[f"{engine.upper()}_HOST_IP"] == "10.0.0.7"


def test_only_the_first_rank_gets_requests(emit, model):
    text = emit(model(), *SPREAD)
    selector = manifests.load(text, "Service")[0]["spec"]["selector"].items()
    labels = [each["spec"]["template"]["metadata"]["labels"].items() for each in manifests.load(text, "StatefulSet")]
    assert [selector <= each for each in labels] == [True, False]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((*WHERE, "--together"), "GPUs of its own"),
        ((*WHERE, "--guard"), "cannot be guarded"),
        ((*SPREAD, "--replicas", "2"), "one node"),
        ((*WHERE, "--", "--grpc"), "check the key"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused(cli, model, words, cause):
    result = cli("emit", "kubernetes", model(), *words)
    assert (result.code != 0, cause in result.err) == (True, True)


@pytest.mark.parametrize("where", [WHERE, ("--hardware", "h100", "--engine", "sglang"), SPREAD])
def test_check_reads_it_back(cli, emit, repo, where):
    Path("fleet.yaml").write_text(emit(repo, *where))
    result = cli("check", "fleet.yaml", *where[:2], "--json")
    assert result.code == 0, result.advice
    assert "unpinned" not in result.codes


def test_import_reads_it_back(cli, emit, repo):
    Path("fleet.yaml").write_text(emit(repo, *WHERE))
    cli("import", "fleet.yaml")
    (entry,) = tomllib.loads(Path("sparkserve.toml").read_text())["models"].values()
    assert entry["model"] == f"{repo}@{consumers.COMMIT}"
    assert "middleware" not in str(entry)
