"""Each GGUF build of a repo is pinned, fetched, listed and deleted by itself."""

import shutil
import tomllib
from pathlib import Path

import pytest

from sparkserve.checkpoint import cache
from sparkserve.store import pins
from support import checkpoints, gguf_files, repos

REPO = "org/Model-GGUF"
SPLIT = [f"Q8_0/Model-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
SMALL, PROJECTOR = "Model-Q4_K_M.gguf", "mmproj-F16.gguf"
LOCK = Path("sparkserve.lock")


@pytest.fixture
def publish(hub, tmp_path):
    """Publishes four quants and a projector, with their names in their headers so that no two share a blob."""

    def publish(note="first", quants=("Q4_K_M", "UD-Q4_K_M", "F16")):
        shutil.rmtree(folder := tmp_path / "upload", ignore_errors=True)
        for quant in quants:
            gguf_files.write_model(folder / f"Model-{quant}.gguf", keys={"general.name": f"{note} {quant}"})
        gguf_files.write_model(folder / "Q8_0/Model-Q8_0.gguf", keys={"general.name": note * 100}, parts=2)
        gguf_files.write_projector(folder / PROJECTOR)
        return hub.publish(REPO, folder)

    return publish


def list_cached(commit):
    folder = cache.locate_snapshot(REPO, commit)
    return [name for name in cache.list_entries(folder) if (folder / name).exists()]


def read_quant(plan):
    return next(each["value"] for each in plan["decisions"] if each["setting"] == "quant")


def pull(cli, *quants):
    assert cli("pull", *(f"{REPO}:{quant}" for quant in quants)).code == 0


def test_only_the_named_build_is_fetched_and_it_stays_after_main_moves(cli, hub, publish):
    first = publish()
    pull(cli, "q8_0")
    assert {name for name, _, _ in hub.sent} == {*SPLIT, PROJECTOR}
    second = publish("second")
    pull(cli, "Q4_K_M")
    assert list_cached(second) == [SMALL, PROJECTOR]
    hub.requests.clear()
    flags, folder = cli("plan", f"{REPO}:Q8_0", "--offline", "--json").flags, cache.locate_snapshot(REPO, first)
    assert (flags["--model"], flags["--mmproj"], hub.requests) == (str(folder / SPLIT[0]), str(folder / PROJECTOR), [])


def test_a_lock_is_of_the_old_version_until_it_pins_a_build(cli, hub, publish):
    publish()
    repos.publish(hub)
    versions = []
    for command in (("pin", repos.REPO), ("pin", f"{REPO}:F16"), ("rm", f"{REPO}:F16", "--yes")):
        assert cli(*command).code == 0
        versions.append(tomllib.loads(LOCK.read_text())["version"])
    assert versions == [2, 3, 2]


def test_rm_deletes_one_build_and_the_projector_goes_with_the_last(cli, publish):
    commit = publish()
    pull(cli, "Q4_K_M", "Q8_0", "UD-Q4_K_M")
    assert cli("rm", f"{REPO}:Q4_K_M", f"{REPO}:UD-Q4_K_M", "--yes").code == 0
    assert list_cached(commit) == [*SPLIT, PROJECTOR]
    assert [*pins.load(pins.locate_remembered())] == [f"{REPO}:Q8_0"]
    rows = cli("list", "--json").json["models"]
    assert [(row["model"], row["pulled"], row["pin"]) for row in rows] == [(f"{REPO}:Q8_0", "yes", "remembered")]
    assert cli("rm", REPO, "--yes").code == 0
    assert not cache.locate_repo(REPO).exists()


@pytest.mark.parametrize(
    ("user", "kept"),
    [
        (f'model = "{REPO}:Q4_K_M"', [SMALL]),
        (f'model = "org/other"\ndraft = "{REPO}:Q8_0"', SPLIT),
        ('model = "{folder}/' + SPLIT[1] + '"', SPLIT),
        (f'model = "org/other"\nargs = ["-hfd", "{REPO}:q4_k_m"]', [SMALL]),
        (f'model = "{REPO}"', [SMALL, *SPLIT]),  # with no pin, it may mean either
        ('model = "{folder}"', [SMALL, *SPLIT]),
    ],
)
def test_prune_keeps_the_builds_that_an_entry_may_need(cli, publish, user, kept):
    commit = publish()
    pull(cli, "Q4_K_M", "Q8_0")
    pins.locate_remembered().unlink()
    Path("sparkserve.toml").write_text(f"[models.chat]\n{user.format(folder=cache.locate_snapshot(REPO, commit))}\n")
    assert cli("prune", "--yes").code == 0
    assert list_cached(commit) == [*kept, PROJECTOR]


def test_a_build_that_another_tool_fetched_stays_with_its_projector(cli, publish):
    import huggingface_hub

    commit = publish()
    pull(cli, "Q8_0")
    huggingface_hub.hf_hub_download(REPO, SMALL, cache_dir=cache.locate_root())
    assert cli("rm", REPO, "--yes").code == 0
    assert list_cached(commit) == [SMALL, PROJECTOR]
    assert cli("inspect", REPO, "--offline", "--json").json["commit"] == commit


def test_a_chosen_quant_is_explained_and_stays_on_a_smaller_machine_and_at_a_new_commit(cli, publish):
    publish()
    assert f"Chose {REPO}:Q8_0. The largest up to 8 bits that fits" in cli("pin", REPO, "--json").advice
    assert (pins.load(LOCK)[REPO].quant, [*pins.load(LOCK)[REPO].files]) == ("Q8_0", [*SPLIT, PROJECTOR])
    assert read_quant(cli("plan", REPO, "--total-memory", "1MiB", "--json").json) == "Q8_0"
    second = publish("second")
    assert f"{REPO} has moved" in cli("outdated").out
    assert "quant-chosen" not in cli("pin", "--update", "--json").codes
    assert (pins.load(LOCK)[REPO].quant, pins.load(LOCK)[REPO].commit) == ("Q8_0", second)


def test_a_repo_with_both_formats_is_safetensors_unless_gguf_is_asked_for(cli, hub, tmp_path):
    files = hub.commits[repos.REPO, repos.publish(hub)]
    files[SMALL] = gguf_files.write_model(tmp_path / SMALL).read_bytes()
    Path("sparkserve.toml").write_text(
        f'[models.a]\nmodel = "{repos.REPO}"\nengine = "llama.cpp"\n[models.b]\nmodel = "{repos.REPO}"\n'
    )
    assert cli("pull").code == 0
    remembered = pins.load(pins.locate_remembered())
    assert {key: SMALL in pin.files for key, pin in remembered.items()} == {
        repos.REPO: False,
        f"{repos.REPO}:GGUF": True,
    }
    assert cli("rm", "a", "--yes").code == 0
    assert cache.list_entries(repos.cached(hub.heads[repos.REPO])) == sorted(remembered[repos.REPO].files)


def test_two_quants_are_two_entries(cli, publish):
    publish()
    assert cli("add", f"{REPO}:q4_k_m").code == 0
    assert cli("add", f"https://huggingface.co/{REPO}/tree/main/Q8_0").code == 0
    assert cli("pin").code == cli("pull", "Model-GGUF:Q8_0").code == 0
    assert [(row["name"], row["pulled"], row["pin"]) for row in cli("list", "--json").json["models"]] == [
        ("Model-GGUF:Q4_K_M", "no", "locked"),
        ("Model-GGUF:Q8_0", "yes", "locked"),
    ]


def test_a_quant_must_match_exactly(cli, publish):
    publish(quants=("UD-Q4_K_M", "BF16"))
    for quant in ("Q4_K_M", "F16", "Q8"):
        result = cli("pull", f"{REPO}:{quant}", "--json")
        assert (result.code, result.codes) == (2, ["no-such-quant"])
        assert "BF16, UD-Q4_K_M, Q8_0" in result.advice


def test_a_cached_build_does_not_stand_in_for_a_better_one_while_the_hub_answers(cli, publish):
    publish()
    pull(cli, "Q4_K_M")
    for flags, quant in (((), "Q8_0"), (("--offline",), "Q4_K_M")):
        row = cli("plan", REPO, f"{REPO}:Q4_K_M", *flags, "--json").json["models"][0]
        assert read_quant(row) == quant


def test_builds_ranks_a_gguf_repo_under_its_chosen_quant(cli, hub, publish):
    publish()
    config = checkpoints.MODELS["tiny"][0] | {"hidden_size": 256}
    hub.publish("org/Model", checkpoints.write(Path("original"), tensors=checkpoints.tensors_of(config), **config))
    hub.cards[REPO] = {"tags": ["gguf", "base_model:quantized:org/Model"], "downloads": 5}
    for flags, names in (
        ((), {"org/Model", f"{REPO}:Q8_0"}),
        (("--engine", "vllm"), {"org/Model"}),
        (("--engine", "llama.cpp"), {f"{REPO}:Q8_0"}),
    ):
        rows = cli("plan", "org/Model", "--builds", "--hardware", "h100", *flags, "--json").json["models"]
        assert {row["name"] for row in rows} == names
    assert list_cached(hub.heads[REPO]) == []


def test_a_folder_of_quants_can_be_an_entry_with_or_without_one(cli, publish):
    publish()
    Path("sparkserve.toml").write_text('[models.small]\nmodel = "upload:q4_k_m"\n')
    assert cli("add", "upload").code == 0
    rows = cli("list", "--json").json["models"]
    assert [(row["name"], Path(row["model"]).name) for row in rows] == [
        ("small", SMALL),
        ("upload", Path(SPLIT[0]).name),
    ]
