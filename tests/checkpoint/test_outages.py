"""The Hub is busy or down for a while, on a clock that does not really wait."""

import email.utils
import time
from types import SimpleNamespace

import pytest

from sparkserve.checkpoint import outages
from support.repos import REPO, SPARK, cached, publish


@pytest.fixture
def pauses(monkeypatch):
    """Each pause that was made."""
    made = []
    monkeypatch.setattr(outages, "time", SimpleNamespace(sleep=made.append, monotonic=lambda: sum(made)))
    monkeypatch.setattr(outages, "_quiet_until", 0)
    return made


def refuse(hub, pauses, stage, seconds, *statuses):
    """The statuses take turns, for that long."""

    def before_reply(path):
        hub.status = statuses[len(pauses) % len(statuses)] if stage in path and sum(pauses) < seconds else None

    hub.before_reply = before_reply


@pytest.mark.parametrize("stage", ["/revision/", "model.safetensors"])
def test_a_pull_outlasts_minutes_of_refusals_and_says_that_it_waits(hub, cli, pauses, stage):
    commit = publish(hub, shards=1)
    refuse(hub, pauses, stage, 300, 429, 503)
    result = cli("pull", REPO, "--json")
    assert result.code == 0
    assert "hub-wait" not in result.codes  # a wait that is over is no part of the result
    assert (cached(commit) / "model.safetensors").read_bytes() == hub.commits[REPO, commit]["model.safetensors"]
    assert 300 <= sum(pauses) < 320
    assert "rate-limiting this address (429). Waiting 0.5 s" in result.err
    assert "(503)" in result.err


@pytest.mark.parametrize("form", ["seconds", "date", "RateLimit"])
def test_it_waits_as_long_as_it_is_asked_to(hub, cli, pauses, form):
    publish(hub, shards=1)
    hub.refusal_headers = {
        "seconds": {"Retry-After": "100"},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 100, usegmt=True)},
        "RateLimit": {"RateLimit": '"resolvers";r=0;t=100'},
    }[form]
    refuse(hub, pauses, "model.safetensors", 1, 429)
    assert cli("pull", REPO).code == 0
    assert pauses == [pytest.approx(100, abs=30 if form == "date" else 0)]


def test_an_outage_that_does_not_end_keeps_what_arrived(hub, cli, pauses):
    publish(hub, shards=1)
    refuse(hub, pauses, "model.safetensors", 10**6, 503)
    result = cli("pull", REPO, "--json")
    assert (result.code, result.codes, sum(pauses)) == (1, ["hub-error"], outages.DOWNLOAD_SECONDS)
    assert "what arrived is kept" in result.advice


def test_a_plan_outlives_a_failed_header_read(hub, cli, pauses):
    publish(hub, shards=1)
    refuse(hub, pauses, "model.safetensors", 1, 503)
    assert (cli("plan", REPO, *SPARK).code, pauses) == (0, [0.5, 1])


def test_a_plan_does_not_sit_out_a_long_limit(hub, cli, pauses):
    publish(hub)
    hub.status, hub.refusal_headers = 429, {"Retry-After": "240"}
    result = cli("plan", REPO, *SPARK, "--json")
    assert (result.codes, pauses) == (["rate-limit"], [])
    assert "240 s" in result.advice
