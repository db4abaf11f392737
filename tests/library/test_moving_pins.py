"""What `pin --update` asks before a move and says after it, and the commands that take every entry."""

from dataclasses import replace
from pathlib import Path

import pytest

from sparkserve.cli import output
from sparkserve.core.finding import Finding
from sparkserve.library.pin_moves import list_losses
from sparkserve.resolve import entries, plans
from sparkserve.store import pins
from support.projects import here, make_options
from support.repos import REPO, SPARK, cached, publish


@pytest.fixture
def commits(hub, cli):
    """The pinned one, and a later one with half the context."""
    first = publish(hub)
    cli("add", REPO, "--alias", "gpt")
    cli("pin")
    return first, publish(hub, max_position_embeddings=1024)


@pytest.mark.parametrize(
    ("answer", "words", "moves"), [(False, (), False), (True, (), True), (False, ("--yes",), True), (None, (), False)]
)
def test_a_loss_needs_a_yes(cli, commits, monkeypatch, answer, words, moves):
    monkeypatch.setattr(output, "can_ask", lambda: answer is not None)
    monkeypatch.setattr(output, "confirm", lambda _: answer)
    result = cli("pin", "--update", "gpt", *words, *SPARK)
    assert pins.load(here().lock)[REPO].commit == commits[1 if moves else 0]
    assert (result.code == 0, "The way back" in result.out) == (moves, moves)
    assert "falls from 2,048 to 1,024" in result.out + result.err


def test_with_nobody_to_ask_a_loss_keeps_every_pin(hub, cli, commits):
    publish(hub, "org/other")
    cli("add", "org/other")
    cli("pin")
    publish(hub, "org/other", width=512)
    before = here().lock.read_bytes()
    result = cli("pin", "--update", *SPARK, "--json")
    assert result.code == 1
    assert "--yes" in result.advice
    assert here().lock.read_bytes() == before


def test_a_tighter_fit_at_the_same_context_is_a_loss(model):
    plan = plans.plan_model(*entries.resolve_model(str(model()), make_options(hardware="h100"))).plan
    tight = replace(plan, findings=(Finding("warning", "tight", "", tight=True),))
    assert list_losses(plan, tight) == ["its verdict goes from fits to tight"]
    assert list_losses(tight, plan) == []


def test_outdated_offers_no_way_back(cli, commits):
    result = cli("outdated", *SPARK, "--json")
    assert "smaller-plan" in result.codes
    assert "way back" not in result.advice


def test_a_move_says_to_pull_and_which_files_to_emit_again(cli, commits):
    cli("emit", "shell", "-o", "start.sh", *SPARK)
    advice = cli("pin", "--update", "--yes", *SPARK, "--json").advice
    assert "sparkserve pull model" in advice
    assert f"{Path('start.sh').resolve()} would serve" in advice


def test_verify_takes_every_entry_or_several(hub, cli, model):
    commit = publish(hub)
    for words in ((REPO,), (model(), "--name", "own"), ("org/absent",)):
        cli("add", *words)
    cli("pull", "model")
    result = cli("verify", "--json")
    assert [(each["name"], each["intact"]) for each in result.json["models"]] == [
        ("model", True),
        ("own", True),
        ("absent", False),
    ]
    assert (result.code, cli("verify", "model", "own").code) == (2, 0)
    next(cached(commit).glob("*.safetensors")).unlink()
    assert (cli("verify", "model", "own").code, cli("verify", "own", "--json").json["intact"]) == (1, True)


@pytest.mark.parametrize("words", [("pull", "--users", 2), ("pin", "--port", 8001), ("outdated", "--name", "a")])
def test_an_option_that_cannot_matter_is_refused(cli, model, words):
    assert cli(*words, model(), "--json").codes == ["usage"]
