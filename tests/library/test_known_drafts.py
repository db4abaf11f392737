"""The catalogue of trained drafts: which model gets which, and when a pinned one may gain one."""

import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from sparkserve.catalog import documents, folders, profiles
from support import checkpoints, engines
from support.drafts import FORMATS, publish_draft, write_catalogue, write_draft
from support.engines import free_port
from support.repos import publish, weight_bytes

MODEL, DRAFT, SECOND = "org/Tiny-2.5-Chat", "lab/first", "lab/second"
LOCK = Path("sparkserve.lock")


def on(version="0.34.0", engine="vllm"):
    return "--hardware", "h100", "--engine", engine, "--engine-version", version, "--json"


def name_draft(result):
    """The repo that a plan's command loads as its draft."""
    config = json.loads(result.flags.get("--speculative-config", "{}"))
    path = config.get("model") or result.flags.get("--speculative-draft-model-path")
    return path and Path(path).parents[1].name.removeprefix("models--").replace("--", "/")


@pytest.fixture
def known(hub):
    write_catalogue(MODEL, DRAFT, SECOND)
    publish(hub, MODEL)
    return hub


def test_the_shipped_catalogue_follows_its_schema_and_names_each_model_once():
    for path in profiles.list_paths("drafts"):
        jsonschema.validate(tomllib.loads(path.read_text()), documents.load_schema("drafts"))
    models = [target.model for target in profiles.load_rulebook().draft_targets]
    assert len(models) == len(set(models)) > 30


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("Llama-3.1-8B-Instruct", "no-draft"),
        ("RedHatAI--Meta-Llama-3.1-8B-Instruct-quantized.w4a16", "no-draft"),
        ("llama-3.1-8b-instruct_FP8-dynamic@main", "no-draft"),
        ("Meta-Llama-3.1-8B-Instruct-AWQ-INT4", "no-draft"),
        ("Llama-3.1-8B", "related-draft"),
        ("Llama-3.1-8B-Instruct-abliterated", "related-draft"),
        ("DeepSeek-R1-Distill-Llama-8B", "related-draft"),
        ("model", "related-draft"),
    ],
)
def test_a_folder_is_told_of_its_draft_offline(cli, tmp_path, name, code):
    result = cli("plan", checkpoints.write(tmp_path / name, "dense-8b"), *on())
    assert code in result.codes
    assert "--draft RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3" in result.advice


def test_a_draft_for_another_engine_is_named_as_such(cli, tmp_path):
    result = cli("plan", checkpoints.write(tmp_path / "Llama-3.1-8B-Instruct", "dense-8b"), *on("0.5.23", "sglang"))
    assert "speculator.eagle3 is left out. It is for the engine vllm." in result.advice


@pytest.mark.parametrize("more", [("--draft", "off"), ("--workload", "batch"), ("--users", "32")])
def test_nothing_is_said_where_no_draft_is_wanted(cli, model, more):
    assert "speculator" not in cli("plan", model("dense-8b"), *on(), *more).out


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_checked_announced_and_not_yet_fetched(cli, known, kind):
    publish_draft(known, DRAFT, kind)
    result = cli("plan", MODEL, *on())
    method = {"dflash2": "dflash", "assistant": "mtp"}.get(kind, kind.removeprefix("speculators-"))
    config = json.loads(result.flags["--speculative-config"])
    tokens = {"speculators-dflash": 3, "assistant": 4}.get(kind, 3 if "eagle" in kind else 7)
    assert (name_draft(result), config["method"], config["num_speculative_tokens"]) == (DRAFT, method, tokens)
    assert "draft-download" in result.codes
    assert "--trust-remote-code" not in result.flags
    assert weight_bytes(known) == 0


def test_another_training_is_not_given_the_draft(cli, known):
    publish_draft(known, DRAFT)
    publish(known, "org/Tiny-2.5-Base")
    result = cli("plan", "org/Tiny-2.5-Base", *on())
    assert not name_draft(result)
    assert f"--draft {DRAFT}" in result.advice
    assert not [path for path in known.requests if DRAFT in path]


@pytest.mark.parametrize(
    ("kind", "changes", "place", "reason"),
    [
        ("dflash", {"hidden_size": 128}, on(), "hidden size"),
        ("dflash", {"vocab_size": 512}, on(), "512 words"),
        ("dflash", {"num_target_layers": 36}, on(), "36 layers"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 1, 30]}}, on(), "layer 30"),
        ("dflash", {"tensors": checkpoints.linear("fc", 64, 320)}, on(), "320 wide"),
        ("dflash", {"model_type": "novel", "auto_map": {"AutoConfig": "x.C"}}, on(), "own code"),
        ("dflash", {}, (*on(), "--trust-remote-code"), "code of its own"),
        ("dflash", {}, on("0.5.9", "sglang"), "no dflash"),
        ("dflash2", {}, on("0.25.1"), "does not list DFlash2DraftModel"),
        ("dspark", {}, on("0.25.1"), "DeepSeek"),
        ("assistant", {}, on("0.20.2"), "assistants"),
        ("speculators-eagle3", {}, on("1.0.1", "sglang"), "speculators library"),
    ],
)  # fmt: skip
def test_a_draft_that_fails_a_check_gives_way_to_the_next(cli, known, kind, changes, place, reason):
    publish_draft(known, DRAFT, kind, **changes)
    alone = cli("plan", MODEL, *place)
    assert (alone.json["verdict"], name_draft(alone)) == ("fits", None)
    assert reason in alone.advice
    publish_draft(known, "lab/third", "eagle3")
    write_catalogue(MODEL, DRAFT, "lab/third")
    assert name_draft(cli("plan", MODEL, *place)) == "lab/third"


def test_code_falls_back_on_a_look_up(cli, known):
    publish_draft(known, DRAFT, hidden_size=128)
    assert '"suffix"' in cli("plan", MODEL, *on("0.35.0"), "--workload", "code").flags["--speculative-config"]


def test_a_hub_that_is_down_does_not_stop_a_folders_plan(cli, known, tmp_path):
    known.status = 503
    result = cli("plan", checkpoints.write(tmp_path / "Tiny-2.5-Chat"), *on())
    assert (result.json["verdict"], result.codes) == ("fits", ["no-draft"])


def test_a_pulled_draft_serves_offline_and_serves_a_copy(cli, known, tmp_path):
    publish_draft(known, DRAFT)
    assert [repo["role"] for repo in cli("pull", MODEL, *on()).json["models"][0]["repos"]] == ["model", "known draft"]
    known.requests.clear()
    for name in (MODEL, checkpoints.write(tmp_path / "Tiny-2.5-Chat-FP8")):
        result = cli("plan", name, *on(), "--offline")
        assert name_draft(result) == DRAFT
        assert "draft-download" not in result.codes
    assert name_draft(cli("plan", MODEL, *on())) == DRAFT
    assert known.requests == []


def test_a_pinned_model_gains_no_draft_until_it_is_updated(cli, known):
    assert cli("pin", MODEL, "--draft", "off", *on()).code == 0
    assert "draft" not in LOCK.read_text()  # so it is a lock as the first release wrote them
    publish_draft(known, DRAFT)
    publish(known, f"{MODEL}-FP8")
    cli("pin", f"{MODEL}-FP8", *on())  # the draft is now in the same lock, for another model
    for command in ("pin", "pull"):
        cli(command, MODEL, *on())
        result = cli("plan", MODEL, *on())
        assert not name_draft(result)
    assert f"sparkserve pin --update {MODEL}" in result.advice
    assert cli("pin", "--update", MODEL, *on()).code == 0
    result = cli("plan", MODEL, *on())
    assert name_draft(result) == DRAFT
    assert "draft-download" in result.codes


@pytest.mark.parametrize("command", ["pin", "pull"])
@pytest.mark.parametrize("order", [1, -1])
def test_entries_that_share_a_pin_keep_its_draft(cli, known, command, order):
    publish_draft(known, DRAFT)
    for name, more in [("fast", ()), ("plain", ("--draft", "off"))][::order]:
        cli("add", MODEL, "--name", name, *more)
    assert cli(command, *on()).code == 0
    assert [name_draft(cli("plan", name, *on())) for name in ("fast", "plain")] == [DRAFT, None]


def test_a_pinned_model_keeps_its_draft_when_a_better_one_appears(cli, known):
    commit = publish_draft(known, SECOND, "eagle3")
    write_catalogue(MODEL, SECOND)
    cli("pin", MODEL, *on())
    publish_draft(known, SECOND, "eagle3", rms_norm_eps=1)
    publish_draft(known, DRAFT)
    write_catalogue(MODEL, DRAFT, SECOND)
    assert commit in cli("plan", MODEL, *on()).flags["--speculative-config"]


def test_the_drafts_table_of_a_family_file_still_works_and_old_pins_keep_its_draft(cli, hub):
    path = folders.locate_user_folder("profiles") / "families" / "mine.toml"
    path.parent.mkdir(parents=True)
    path.write_text(f'[drafts]\n"{MODEL}" = "{DRAFT}"\n')
    publish(hub, MODEL)
    publish_draft(hub, DRAFT)
    cli("pin", MODEL)
    LOCK.write_text(LOCK.read_text().replace(f'draft = "{DRAFT}"\n', ""))
    assert name_draft(cli("plan", MODEL, *on())) == DRAFT


def test_an_entry_may_name_a_folder(cli, tmp_path):
    draft = write_draft(tmp_path / "mine")
    write_catalogue(MODEL, draft)
    assert str(draft) in cli("plan", checkpoints.write(tmp_path / "Tiny-2.5-Chat"), *on()).flags["--speculative-config"]


def test_a_draft_that_does_not_fit_is_left_out(cli, tmp_path):
    write_catalogue(MODEL, write_draft(tmp_path / "huge", tensors=checkpoints.linear("layers.0.more", 2**18, 2**18)))
    result = cli("plan", checkpoints.write(tmp_path / "Tiny-2.5-Chat"), *on())
    assert (result.json["verdict"], name_draft(result)) == ("fits", None)
    assert "no room" in result.advice


def test_a_misspelt_entry_is_named(cli, model):
    path = write_catalogue(MODEL, DRAFT)
    path.write_text(path.read_text().replace("hidden", "hiden"))
    result = cli("plan", model(), *on())
    assert result.code == 2
    assert "target[0].shape.hiden" in result.advice


def test_a_start_pins_the_draft_and_goes_on_without_one_that_fails(cli, known, children, tmp_path, monkeypatch):
    publish_draft(known, DRAFT)
    (tmp_path / "crash").write_text("OSError: [Errno 28] No space left on device")
    monkeypatch.setenv("CHILD_CRASH", str(tmp_path / "crash"))
    monkeypatch.setenv("CHILD_CURE", "--max-num-seqs 256")
    engine = engines.environment(tmp_path / "gpu-vllm", version="0.32.0", packages=["flashinfer_python-0.6.1"])
    result = cli("up", MODEL, "-d", "--json", "--port", free_port(), "--engine-path", engine, "--hardware", "h100")
    assert result.code == 0, result.out
    assert ["--speculative-config" in child["argv"] for child in children()] == [True, False]
    assert "without the draft that sparkserve chose" in result.advice
    assert name_draft(cli("plan", MODEL, *on(), "--offline")) == DRAFT


def test_a_drafts_copy_of_the_models_embedding_takes_no_memory(cli, model, tmp_path):
    def plan_weights(name, tensors):
        draft = write_draft(tmp_path / name, "eagle3", tensors=tensors)
        return cli("plan", model(), "--draft", draft, *on()).json["memory"]["weights_bytes"]

    without = plan_weights("without", {})
    assert plan_weights("copy", {"embed_tokens.weight": ("BF16", (256, 64))}) == without
    assert plan_weights("own", {"embed_tokens.weight": ("BF16", (256, 32))}) == without + 256 * 32 * 2
