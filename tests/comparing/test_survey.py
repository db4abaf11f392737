"""`plan A B C` and `plan MODEL --builds`."""

from pathlib import Path

import huggingface_hub
import pytest

from sparkserve.checkpoint import builds
from sparkserve.checkpoint.reference import Repo
from support import checkpoints, repos

H100 = ("--hardware", "h100", "--engine-version", "0.25.1")
MADE_FROM = "base_model:quantized:org/Model"


def test_each_row_is_the_plan_of_that_model_alone(cli, model):
    folders = [model("dense-8b"), model("hybrid"), model("dense-105b-nvfp4")]
    rows = cli("plan", *folders, *H100, "--context", "128K", "--json").json["models"]
    for folder, row in zip(folders, rows, strict=True):
        assert row == {"name": str(folder)} | cli("plan", folder, *H100, "--context", "128K", "--json").json
    assert [row["verdict"] for row in rows] == ["fits", "fits", "no"]


def test_the_table_has_a_line_for_each_entry_and_says_why_one_is_refused(cli, model):
    Path("sparkserve.toml").write_text(
        f'[models.chat]\nmodel = "{model("dense-8b")}"\ncontext = "32K"\nusers = 4\n'
        f'[models.big]\nmodel = "{model("dense-105b-nvfp4")}"\ncontext = "128K"\n'
    )
    result = cli("plan", *H100)
    header, chat, big = (line.split() for line in result.out.splitlines()[2:5])
    assert header == ["MODEL", "VERDICT", "SIZE", "FORMAT", "CONTEXT", "USERS", "TOK/S"]
    assert chat[:-1] == ["chat", "fits", "15.0", "GiB", "bf16", "32,768", "4"] and chat[-1].startswith("~")
    assert big[:2] == ["big", "no"] and "error: big: " in result.out
    assert result.code == 3


def test_a_model_that_cannot_be_read_does_not_hide_the_others(cli, model):
    result = cli("plan", "./missing", model(), *H100, "--json")
    assert [row["verdict"] for row in result.json["models"]] == [None, "fits"]
    assert result.code == 2 and "./missing" in result.advice


def test_a_fault_in_the_options_is_said_once(cli, model):
    result = cli("plan", model(), model("dense-8b"), "--hardware", "dgx-sprak", "--json")
    assert result.code == 2 and len(result.codes) == 1 and "dgx-spark" in result.advice


def test_with_no_model_and_no_config_it_asks_for_one(cli):
    assert cli("plan", "--json").codes == ["no-models"]


@pytest.fixture
def family(hub, tmp_path):
    """A model, and what the Hub lists around it."""
    wide = checkpoints.MODELS["tiny"][0] | {"intermediate_size": 2048}

    def publish(repo, *tags, downloads=1, scheme="bf16", **changes):
        config = wide | changes | ({"quantization_config": checkpoints.nvfp4()} if scheme == "nvfp4" else {})
        folder = checkpoints.write(
            tmp_path / "published" / repo, tensors=checkpoints.tensors_of(config, scheme), **config
        )
        hub.publish(repo, folder)
        hub.cards[repo] = {"tags": list(tags), "downloads": downloads}

    publish("org/Model")
    publish("a/Model-NVFP4", MADE_FROM, downloads=50, scheme="nvfp4")
    publish("b/model-nvfp4", downloads=900, scheme="nvfp4")
    publish("c/Model-short", MADE_FROM, downloads=9000, scheme="nvfp4", max_position_embeddings=512)
    publish("d/Model-MLX", MADE_FROM, "mlx")
    publish("e/Model-draft", MADE_FROM, num_hidden_layers=1)
    publish("f/Model-Instruct-NVFP4", scheme="nvfp4")
    publish("g/Model-FP8", "base_model:finetune:other/Model")
    publish("h/Model-AWQ", MADE_FROM)
    hub.gated.add("h/Model-AWQ")
    return hub


@pytest.mark.parametrize("asked", ["org/Model", "a/Model-NVFP4"])
def test_builds_are_ranked_from_their_headers(cli, family, asked):
    result = cli("plan", asked, "--builds", "--hardware", "rtx-pro-6000", "--json")
    ranked = ["b/model-nvfp4", "a/Model-NVFP4", "org/Model", "c/Model-short", "h/Model-AWQ"]
    assert [row["name"] for row in result.json["models"]] == ranked
    assert (result.code, result.json["original"], result.json["verdict"]) == (0, "org/Model", "fits")
    assert "1 repo made for other programs" in result.advice and "(e/Model-draft)" in result.advice
    assert "declare no parent: b/model-nvfp4." in result.advice and "h/Model-AWQ is gated" in result.advice
    assert not repos.weight_bytes(family)


def test_a_mirror_with_no_search_is_not_taken_for_a_missing_model(cli, family):
    family.searches = None
    assert "refused the search for builds of org/Model" in cli("plan", "org/Model", "--builds", *H100).err


def test_a_fine_tune_that_is_tagged_as_quantized_has_its_own_builds_ranked(cli, family):
    repos.publish(family, "org/Model-Instruct")
    family.cards["org/Model-Instruct"] = {"tags": [MADE_FROM], "downloads": 1}
    assert cli("plan", "org/Model-Instruct", "--builds", *H100, "--json").json["original"] == "org/Model-Instruct"


def test_an_original_that_is_gone_is_not_taken_for_a_typo(cli, family):
    family.cards["a/Model-NVFP4"]["tags"] = ["base_model:quantized:gone/Model"]
    advice = cli("plan", "a/Model-NVFP4", "--builds", *H100, "--json").advice
    assert "spelling" not in advice
    assert "a/Model-NVFP4 is itself a build of gone/Model" in advice
    assert "does not show you (gone/Model)" in advice


def test_an_entry_lends_its_options_to_the_builds(cli, family):
    Path("sparkserve.toml").write_text('[models.chat]\nmodel = "org/Model"\ncontext = 256\naliases = ["c"]\n')
    rows = cli("plan", "chat", "--builds", *H100, "--json").json["models"]
    assert {row["context"] for row in rows if row["verdict"]} == {256}


def test_the_search_is_the_one_that_huggingface_hub_sends(family):
    builds.list_builds(Repo("org/Model"))
    api = huggingface_hub.HfApi(endpoint=family.url)
    list(api.list_models(filter=MADE_FROM, sort="downloads", limit=500))
    list(api.list_models(search="Model", sort="downloads", limit=500))
    assert family.searches[:2] == family.searches[2:]


def test_a_model_with_no_builds_is_told_of_quantizing_where_that_can_be_had(cli, hub):
    repos.publish(hub)
    assert "--quantize fp8" in cli("plan", repos.REPO, "--builds", *H100, "--json").advice
    without_gpu = cli("plan", repos.REPO, "--builds", "--json")
    assert "no-builds" in without_gpu.codes and "--quantize" not in without_gpu.advice


def test_builds_need_the_hub(cli, model, hub):
    assert "is on this machine" in cli("plan", model(), "--builds", "--json").advice
    assert cli("plan", "org/Model", "--builds", "--offline", "--json").codes == ["offline"]
    assert cli("plan", "org/Model", "--builds", "--json").codes == ["no-such-model"]


def test_pickled_weights_get_a_row(cli, model, tmp_path):
    folder = checkpoints.write(tmp_path / "old")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert cli("plan", "old", model(), *H100).out.splitlines()[3].split()[:2] == ["old", "fits"]
