"""What a plan says must be true of it, and what it advises must help."""

from pathlib import Path

import httpx

from sparkserve.core.units import GIB
from support.engines import free_port
from support.entries import write_entries

SPARK = ("--hardware", "dgx-spark", "--engine", "vllm", "--json")


def test_an_embedder_gets_room_for_one_request_and_a_batch(cli, model):
    """A token takes 128 KiB, so four requests of 32K would take 16 GiB."""
    alone, several = (
        cli("plan", model("dense-8b"), "--task", "embed", "--context", "32K", *SPARK, *users).json["memory"]["kv_bytes"]
        for users in ((), ("--users", 4))
    )
    assert 5 * GIB < alone < 12 * GIB < 16 * GIB < several


def test_users_that_share_a_pool_are_told_how_much_each_has(cli, model):
    result = cli("plan", model("dense-8b"), "--context", "128K", "--users", 64, *SPARK)
    assert (result.json["verdict"], "fewer-users" in result.codes) == ("fits", True)
    assert "tokens each" in result.advice


def test_too_little_memory_is_answered_with_the_option_to_leave_out(cli, model):
    assert (
        "What would fit: the same without --memory" in cli("plan", model("dense-8b"), "--memory", "5G", *SPARK).advice
    )


def test_no_way_out_is_offered_twice(cli, model):
    assert cli("plan", model("dense-8b"), "--context", "4M", *SPARK).advice.count("--context 131072") == 1


def test_of_models_together_a_finding_names_its_own_and_blames_no_share(cli, model):
    Path("sparkserve.toml").write_text(
        f'[models.a]\nmodel = "{model("dense-8b")}"\ncontext = "128K"\nusers = 64\n[models.b]\nmodel = "{model()}"\n'
    )
    advice = cli("plan", "--together", *SPARK).advice
    assert "a: Of 64 users" in advice
    assert "the same without" not in advice


def test_a_server_answers_to_its_aliases(cli, model, child_engine):
    write_entries(child_engine, model(), tiny={"aliases": ["gpt"]})
    url = cli("up", "gpt", "-d", "--json", "--port", free_port()).json["url"].removesuffix("/v1")
    request = {"model": "gpt", "prompt": "Hello", "max_tokens": 1}
    assert httpx.post(f"{url}/v1/completions", json=request, trust_env=False).status_code == 200
    assert "sparkserve restart tiny" in cli("add", "gpt", "--context", "1K", "--json").advice
    assert cli("down", "gpt", "--json").json["stopped"] == ["tiny"]
