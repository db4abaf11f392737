"""What holds for several models is said once in the text, and for each in the JSON."""

from pathlib import Path

import pytest
import tomlkit

from support import checkpoints
from support.drafts import write_catalogue

ON_SPARK = ("--hardware", "dgx-spark", "--engine", "vllm", "--engine-version", "0.34.0", "--offline")
COMMANDS = [("plan", "--serve"), ("plan", "--together"), ("emit", "llama-swap")]


@pytest.fixture(autouse=True)
def entries(tmp_path):
    """Two copies of a model whose trained draft is not in the cache, and one that has none."""
    first = write_catalogue("org/Tiny-Chat", "lab/draft")
    first.rename(first.with_name("first.toml"))
    write_catalogue("org/Tiny-Code", "lab/other")
    folders = {"a": "one/Tiny-Chat", "b": "two/Tiny-Chat", "c": "Other"}
    models = {name: {"model": str(checkpoints.write(tmp_path / folder))} for name, folder in folders.items()}
    Path("sparkserve.toml").write_text(tomlkit.dumps({"models": models}))


def test_a_reason_not_to_sleep_is_given_once(cli):
    text = cli("plan", "--serve", *ON_SPARK).out
    assert text.count("On unified memory, level 1") == 1
    assert "For each of a, b, c: On unified memory" in text


@pytest.mark.parametrize("command", COMMANDS)
def test_a_draft_that_two_models_leave_out_is_named_once(cli, command):
    result = cli(*command, *ON_SPARK)
    assert (result.out + result.err).count("note: a, b: The trained draft lab/draft is left out") == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_different_drafts_that_are_left_out_make_one_note(cli, tmp_path, command):
    config = tomlkit.parse(Path("sparkserve.toml").read_text())
    config["models"]["b"]["model"] = str(checkpoints.write(tmp_path / "Tiny-Code"))
    Path("sparkserve.toml").write_text(tomlkit.dumps(config))
    result = cli(*command, *ON_SPARK)
    notes = [line for line in (result.out + result.err).splitlines() if "left out" in line and "note:" in line]
    assert notes == ["note: Trained drafts are left out for a, b."]
    assert cli(*command, *ON_SPARK, "--json").codes.count("no-draft") == 2
