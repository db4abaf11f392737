"""A model stays at its commit until the user moves it."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from sparkserve import disk
from sparkserve.checkpoint import cache
from sparkserve.store import pins
from support import checkpoints
from support.commands import run
from support.engines import free_port
from support.repos import REPO, SPARK, cached, publish, publish_too_large, weight_bytes

LOCK = Path("sparkserve.lock")
DRAFT = "org/draft"


@pytest.fixture
def planned(cli):
    """Gives the commit that a name is served at."""
    return lambda name=REPO, *more: cli("plan", name, *SPARK, "--json", *more).json["commit"]


@pytest.fixture
def serve(child_engine):
    def up(name=REPO):
        result = run("up", name, "-d", "--json", "--engine-path", child_engine, "--port", free_port())
        assert result.code == 0, result.err
        return result

    return up


def forget():
    """As if another tool had filled the cache."""
    pins.locate_remembered().unlink()


def locked():
    return tomllib.loads(LOCK.read_text())["pins"]


def test_up_serves_the_first_commit_after_main_moves(hub, cli, serve, children):
    first = publish(hub)
    assert "Downloading" in serve().err
    cli("down")
    second = publish(hub, width=4096)
    cli("pull", f"{REPO}@{second}")
    (cache.locate_repo(REPO) / "refs/main").write_text(second)  # as another tool's download would
    hub.requests.clear()
    assert serve().json["commit"] == first
    assert hub.requests == []
    assert [str(cached(first)) in child["argv"] for child in children()] == [True, True]
    assert children()[-1]["env"]["HF_HUB_OFFLINE"] == "1"


def test_up_completes_a_cache_that_lacks_the_tokenizer(hub, cli, serve):
    commit = publish(hub)
    cli("pull", REPO)
    forget()
    for path in cached(commit).glob("tokenizer*"):
        path.resolve().unlink()
        path.unlink()
    serve()
    assert (cached(commit) / "tokenizer.json").read_text() == "{}"


def test_the_lock_has_the_model_and_its_draft(hub, cli):
    commits = {REPO: publish(hub), DRAFT: publish(hub, DRAFT, width=64, shards=1)}
    cli("add", REPO, "--draft", DRAFT)
    assert cli("pin").code == 0
    assert {name: pin["commit"] for name, pin in locked().items()} == commits
    for name, data in hub.commits[REPO, commits[REPO]].items():
        assert locked()[REPO]["files"][name]["size"] == len(data)
    assert weight_bytes(hub) == 0

    publish(hub, width=64), publish(hub, DRAFT, width=128)
    assert [repo["commit"] for repo in cli("pull", "--json").json["models"][0]["repos"]] == [*commits.values()]
    hub.requests.clear()
    assert str(cached(commits[DRAFT], DRAFT)) in cli("plan", "model", *SPARK, "--json").flags["--speculative-config"]
    assert cli("verify", "model", "--hash", "--json").codes == []
    assert hub.requests == []


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_draft_in_the_engines_own_flags_is_pinned_too(hub, cli, engine):
    publish(hub)
    commit = publish(hub, DRAFT, width=64)
    flags = {
        "vllm": ["--speculative-config", json.dumps({"method": "eagle", "model": DRAFT, "num_speculative_tokens": 3})],
        "sglang": ["--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", DRAFT],
    }
    cli("add", REPO, "--engine", engine, "--", *flags[engine])
    cli("pin")
    publish(hub, DRAFT, width=128)
    assert " ".join(cli("plan", "model", "--hardware", "h100", "--json").json["argv"]).count(commit) == 1
    publish_too_large(hub, DRAFT)
    assert cli("pin", "--update", "--hardware", "h100").code == 3


def test_an_entry_that_names_a_commit_cannot_be_pinned_at_another(hub, cli):
    first, second = publish(hub), publish(hub, width=64)
    cli("add", f"{REPO}@{first}")
    assert "names its own commit" in cli("pin", "--update", f"model@{second}").err
    assert not LOCK.exists()


def test_a_known_draft_costs_a_pinned_model_no_request(hub, cli):
    laguna = "poolside/Laguna-S-2.1-NVFP4"
    publish(hub, laguna)
    assert "no-draft" in cli("pull", laguna, "--json").codes
    publish(hub, "poolside/Laguna-S-2.1-DFlash-NVFP4", width=64)
    hub.requests.clear()
    assert "no-draft" in cli("plan", laguna, *SPARK, "--json").codes
    assert hub.requests == []
    assert [repo["role"] for repo in cli("pull", laguna, "--json").json["models"][0]["repos"]] == [
        "model",
        "known draft",
    ]


def test_pin_never_moves_a_model_by_itself(hub, cli, planned):
    first = publish(hub)
    cli("pull", REPO)
    second = publish(hub, width=64)
    assert cli("pin", REPO).code == 0
    assert locked()[REPO]["commit"] == planned() == planned(f"{REPO}@main") == first
    assert cli("pin", f"{REPO}@{second}", "--json").codes == ["already-pinned"]
    result = cli("pin", "--update", *SPARK)
    assert f"has moved from {first[:7]} to {second[:7]}" in result.out
    assert locked()[REPO]["commit"] == planned() == second  # the lock outranks what is remembered
    assert cli("pin", "--update", f"{REPO}@{first[:7]}", *SPARK).code == 0
    assert planned() == first


def test_a_remembered_pin_moves_in_place(hub, cli, planned):
    publish(hub)
    cli("pull", REPO)
    second = publish(hub, width=64)
    assert cli("pin", "--update", REPO, *SPARK).code == 0
    assert planned() == second
    assert not LOCK.exists()


def test_update_refuses_what_no_longer_fits(hub, cli, planned):
    first = publish(hub)
    cli("pin", REPO)
    second, before = publish_too_large(hub), LOCK.read_bytes()
    result = cli("pin", "--update", *SPARK, "--json")
    assert (result.code, result.codes[0], LOCK.read_bytes()) == (3, "does-not-fit", before)
    cli("pull", REPO)
    assert cli("pin", "--update", "--force", *SPARK).code == 0
    refused = cli("plan", REPO, *SPARK, "--json")
    assert (refused.code, refused.json["commit"]) == (3, second)
    assert f"sparkserve up {REPO}@{first[:7]}" in refused.json["findings"][0]["fix"]


def test_update_says_what_the_plan_gives_up_and_how_to_go_back(hub, cli):
    first, draft = publish(hub), publish(hub, DRAFT, width=64)
    cli("add", REPO, "--draft", DRAFT)
    cli("pin")
    second = publish(hub, max_position_embeddings=1024)
    publish(hub, DRAFT, width=128)
    for words in (("outdated",), ("pin", "--update", "--yes", f"model@{second}")):
        result = cli(*words, *SPARK, "--json")
        (loss,) = (each for each in result.json["findings"] if each["code"] == "smaller-plan")
        assert "model fits, but its context falls from 2,048 to 1,024 tokens" in loss["message"]
    assert loss["fix"].endswith(f"sparkserve pin --update model@{first[:7]}")
    assert {name: pin["commit"] for name, pin in locked().items()} == {REPO: second, DRAFT: draft}
    assert f"{DRAFT} stays at {draft[:7]}" in cli("pin", "--update", f"model@{first}", *SPARK).out


def test_update_refuses_a_bad_export(hub, cli, tmp_path):
    publish(hub)
    cli("pin", REPO)
    tensors = checkpoints.tensors_of(checkpoints.MODELS["tiny"][0], "nvfp4")
    tensors = {name: kind for name, kind in tensors.items() if "input_global" not in name}
    hub.publish(REPO, checkpoints.write(tmp_path / "m", tensors=tensors, quantization_config=checkpoints.nvfp4()))
    result = cli("pin", "--update", *SPARK, "--json")
    assert (result.code, "no-activation-scales" in result.codes) == (3, True)


def test_update_judges_every_entry_that_shares_the_pin(hub, cli):
    publish(hub)
    cli("add", REPO, "--name", "short", "--context", "512")
    cli("add", REPO, "--name", "long", "--context", "2048")
    cli("pin")
    publish(hub, max_position_embeddings=1024)
    result = cli("pin", "--update", "short", *SPARK)
    assert result.code == 3
    assert "long does not fit" in result.out


def test_outdated_reads_only_headers(hub, cli):
    first = publish(hub)
    cli("add", REPO)
    cli("add", "org/gone")
    cli("pin", "model")
    assert f"up to date at {first[:7]}" in cli("outdated", "model").out
    second, before = publish(hub, width=4096), LOCK.read_bytes()
    result = cli("outdated", *SPARK, "--json")
    assert (result.code, result.codes) == (2, ["no-such-model"])  # one failure does not hide the other model
    model = result.json["models"][0]
    assert (model["verdict"], model["repos"][0]["current"], model["repos"][0]["commit"]) == ("fits", first, second)
    assert model["repos"][0]["diff"]["bytes"] == 2 * 3 * 2048 * 64 * 2
    assert (weight_bytes(hub), LOCK.read_bytes()) == (0, before)
    assert cli("diff", "model", "model@main", "--json").json["new"]["commit"] == second
    assert cli("outdated", "model", "--offline", "--json").codes == ["offline"]


def test_outdated_survives_a_rewritten_history(hub, cli):
    first = publish(hub)
    cli("pin", REPO)
    publish_too_large(hub)
    del hub.commits[REPO, first]
    model = cli("outdated", *SPARK, "--json").json["models"][0]
    assert (model["verdict"], model["repos"][0]["moved"], model["repos"][0]["diff"]) == ("no", True, None)


def test_with_no_pin_the_cache_is_preferred(hub, cli, planned):
    first = publish(hub)
    cli("pull", REPO)
    forget()
    second = publish(hub, width=64)
    result = cli("plan", REPO, *SPARK, "--json")
    assert result.json["commit"] == first
    assert f"moved upstream to {second[:7]}" in result.advice
    shutil.rmtree(disk.locate_cache_folder())
    hub.status = 500
    assert planned() == first


def test_check_does_not_follow_pins(hub, cli):
    publish(hub)
    cli("pin", REPO)
    second = publish(hub, width=64)
    assert cli("check", *SPARK, "--json", "--", "vllm", "serve", REPO).json["commit"] == second


@pytest.mark.parametrize("ref", [None, "{}\n", "f" * 40], ids=["no ref", "newline", "ref to nothing"])
def test_offline_a_cache_is_found_whatever_its_ref(planned, ref):
    commit = "0761412" + "a" * 33
    checkpoints.write(cached(commit))
    if ref:
        disk.write(cache.locate_repo(REPO) / "refs/main", ref.format(commit))
    assert planned() == planned(f"{REPO}@0761") == commit


def test_an_ambiguous_prefix_is_refused(cli):
    for digit in "ab":
        checkpoints.write(cached("0761" + digit * 36))
    assert "Give more digits" in cli("plan", f"{REPO}@0761").err


def test_a_pin_made_offline_is_completed_by_pull(hub, cli):
    commit = publish(hub)
    cli("pull", REPO)
    forget()
    (cached(commit) / "tokenizer.json").unlink()
    assert cli("pin", REPO, "--offline").code == 0
    assert "tokenizer.json" not in locked()[REPO]["files"]
    cli("pull")
    assert "tokenizer.json" in locked()[REPO]["files"]
    assert (cached(commit) / "tokenizer.json").exists()


def test_pull_says_what_the_engine_would_fetch(hub, cli, monkeypatch):
    publish(hub, model_type="gpt_oss")
    advice = cli("pull", REPO, *SPARK, "--json").advice
    assert "download-cubin" in advice
    assert "TIKTOKEN_ENCODINGS_BASE" in advice
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", "vocabulary")
    assert "TIKTOKEN" not in cli("pull", REPO, *SPARK, "--json").advice


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("version = 4\n[later]\n", "newer-format"),
        ("version = 1\n<<<<<<< HEAD\n", "bad-lock"),
        (f'version = 1\n[pins."{REPO}"]\ncommit = "main"\nfiles."config.json" = {{ size = 1 }}\n', "bad-lock"),
        (
            f'version = 1\n[pins.a]\ncommit = "{"a" * 40}"\nfiles = {{ "config.json".size = 1, "../x".size = 1 }}',
            "bad-lock",
        ),
    ],
)
def test_a_lock_that_cannot_be_read_is_named_and_kept(hub, cli, text, code):
    publish(hub)
    LOCK.write_text(text)
    for words in (("plan",), ("up",), ("pull",), ("pin",), ("pin", "--update", "--force")):
        result = cli(*words, REPO, "--json")
        assert (result.code, result.codes) == (2, [code])
        assert LOCK.name in result.advice
    assert LOCK.read_text() == text
