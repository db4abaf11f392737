import random
from pathlib import Path

import pytest

from sparkserve.bench import traffic
from sparkserve.reporting import speeds
from sparkserve.resolve import plans
from support.engines import free_port
from support.projects import make_options

SMALL = ("--prompt-tokens", 80, "--output-tokens", 10, "--repeats", 2, "--warmup", 0)
CALIBRATION = 2  # requests


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


@pytest.mark.parametrize("workload", ["chat", "code"])
def test_a_conversation_grows_from_a_prefix_that_all_streams_share(cli, serve, workload):
    server = serve()
    result = cli("bench", "--url", server.url, "--workload", workload, *SMALL, "--depth", 200, "--streams", 2, "--json")
    prefix, *requests = server.requests[CALIBRATION:]
    assert len(prefix.split()) == pytest.approx(210, abs=15)
    assert [text.startswith(prefix) for text in requests] == [True] * 12
    extended = sorted(sum(text.startswith(f"{other}\nword ") for other in requests) for text in requests)
    assert extended == [0] * 4 + [1] * 4 + [2] * 4
    (row,) = result.json["results"]
    assert (row["workload"], row["turns"], row["copied_share"], result.codes) == (workload, 3, 0, [])
    assert row["later_ttft_s"] > 0
    assert ("```python" in requests[0]) == (workload == "code")


def test_a_batch_has_separate_requests_of_mixed_lengths(cli, serve):
    server = serve()
    result = cli("bench", "--url", server.url, "--workload", "batch", *SMALL, "--streams", 1, "--json")
    assert [len(text.split()) for text in server.requests[CALIBRATION:]] == pytest.approx([80, 40, 120] * 2, abs=12)
    assert result.json["results"][0]["later_ttft_s"] is None


def test_no_code_is_sent_twice_in_a_run_or_by_the_next(cli, serve):
    server = serve()
    for _ in range(2):
        cli("bench", "--url", server.url, "--workload", "code", *SMALL, "--depth", 0, "--turns", 1, "--streams", "1,4")
    files = [text.split("\n\n", 1)[1] for text in server.requests if "```" in text]
    assert len(set(files)) == len(files) == 20
    deck, count = traffic.Deck("code", 1), len(traffic.list_functions())
    assert len({deck.draw() for _ in range(count)}) == count > 1000


def test_the_copied_share_counts_runs_and_not_single_words():
    assert traffic.measure_copied_share([("a = b + c", "a = b + c then five quite new words")]) == 0.5
    assert traffic.measure_copied_share([("one two three four", "four three two one")]) == 0
    assert traffic.measure_copied_share([("text", "")]) is None


def test_without_a_workload_a_row_has_the_same_columns(cli, serve):
    words = ("bench", "--url", serve().url, *SMALL, "--streams", 1, "--format", "csv")
    header = cli(*words).out.splitlines()[0]
    assert header.startswith("model,prompt_tokens,output_tokens,depth,streams,workload,turns,ttft_s,")
    assert header.endswith(",counted_prompt_tokens,counted_output_tokens,later_ttft_s,copied_share,speedup,tie")
    assert cli(*words, "--workload", "code", "--corpus", "prose").out.splitlines()[0] == header
    assert cli(*words, "--turns", 2).code == cli(*words, "--workload", "poems").code == 2


def test_the_one_server_that_is_up_gets_its_entrys_traffic(cli, model, engine):
    Path("sparkserve.toml").write_text(f'version = 1\n[models.mine]\nmodel = "{model()}"\nworkload = "chat"\n')
    assert "No server is running" in cli("bench", "--json").advice
    assert cli("up", "mine", "-d", "--engine-path", engine, "--port", free_port()).code == 0
    (row,) = cli("bench", *SMALL, "--streams", 1, "--json").json["results"]
    assert (row["model"], row["workload"]) == ("mine", "chat")
    assert cli("up", model(), "-d", "--name", "other", "--engine-path", engine, "--port", free_port()).code == 0
    assert "mine, other" in cli("bench", "--json").advice


@pytest.mark.parametrize(("route", "task"), [("/v1/embeddings", "embed"), ("/v1/rerank", "rerank")])
def test_a_healthy_server_that_writes_no_text_is_named_for_what_it_does(cli, serve, route, task):
    result = cli("bench", "--url", serve(route=route).url, "--json")
    assert (result.code, f"is made to {task}" in result.advice, "context" in result.advice) == (2, True, False)


def test_one_streams_rate_is_kept_for_the_plan_that_ran(cli, model, engine):
    def recall(*flags):
        return speeds.recall_rate(plans.plan_model(str(model()), make_options(engine_path=engine, args=flags)).plan)

    result = cli("bench", model(), "--engine-path", engine, "--port", free_port(), *SMALL, "--streams", "2,1", "--json")
    assert recall().tok_s == pytest.approx(result.json["results"][1]["decode_tok_s"])
    assert recall("--dtype", "float32") is None
