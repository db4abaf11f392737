import csv
import io
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sparkserve.bench import evaluation, load, noise, subjects
from sparkserve.bench.endpoint import Metrics, Timing, _read_lines, _time_stream
from sparkserve.bench.sweep import Cell, Sweep
from support.engines import free_port, is_alive

SMALL = ("--prompt-tokens", 60, "--output-tokens", 10, "--repeats", 2)


def test_figures_follow_from_the_moments_and_counts():
    timings = (Timing(0, 1, 3, 150, 41), Timing(0, 2, 5, 150, 62, first_tokens=2))
    row = load.CellResult(Cell(100, 64, 50, 2), (timings,)).row(ceiling=100)
    assert [row[name] for name in load.FIGURES] == [1.5, 66.6667, 100, 20, 25, 20.6]
    assert row["ceiling_share"] is None  # the ceiling is for one stream
    alone = load.CellResult(Cell(100, 64, 0, 1), ((timings[0],), (timings[0],))).row(ceiling=80)
    assert (alone["ceiling_share"], alone["decode_tok_s_sd"]) == (0.25, 0)


@pytest.mark.parametrize(
    ("seconds", "drafted", "rate", "warned"),
    [
        ([5, 5.2], None, 100, False),
        ([0.1, 0.25], None, 5000, False),  # too short to tell from a hiccup
        ([10, 5], 2.5, 50, False),
        ([10, 5, 4, 4], None, 125, False),
        ([10, 5, 4, 8], None, 125, True),
    ],
)
def test_unsteady_rounds_are_measured_once_more(serve, monkeypatch, seconds, drafted, rate, warned):
    rounds = [(Timing(0, 0.01, each, 60, 500),) for each in seconds]
    monkeypatch.setattr(
        load, "_measure_cell", lambda _, cell, *__: load.CellResult(cell, (rounds.pop(0), rounds.pop(0)), drafted)
    )
    endpoint = subjects.reach_url(serve().url, None).endpoint
    result, *doubts = load.sweep_cells(endpoint, Sweep((60,), (500,), streams=(1,)), print)
    assert (rounds, result.values("output_tok_s")[0]) == ([], rate)
    assert [each.code for each in doubts] == ["unsteady"] * warned


def test_tokens_come_from_usage_and_a_role_is_no_token(cli, serve):
    server = serve(pace=0.01, wait=0.1, drafts=True)
    (row,) = cli("bench", "--url", server.url, *SMALL, "--output-tokens", 31, "--streams", 1, "--json").json["results"]
    assert 60 < row["decode_tok_s"] < 160  # 100; counting chunks would give 37
    assert row["ttft_s"] >= 0.1
    assert (row["counted_output_tokens"], row["draft_acceptance"]) == (31, 2.5)


def test_a_line_may_be_split_over_chunks_or_share_one():
    pieces = iter([b"data: 1\n\nda", b"ta: ", b"2\n\ndata: 3\ndata: 4", b""])
    lines = _read_lines(SimpleNamespace(read1=pieces.__next__))
    assert list(filter(None, lines)) == [b"data: 1", b"data: 2", b"data: 3", b"data: 4"]


def test_a_token_with_no_text_counts():
    chunk = {"choices": [{"delta": {"content": ""}}], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}
    assert _time_stream([b": ping", f"data: {json.dumps(chunk)}".encode()], 0).first_tokens == 2


@pytest.mark.parametrize(
    ("corpus", "tokenizes", "slack"), [("prose", True, 6), ("code", True, 12), ("prose", False, 60)]
)
def test_prompts_have_their_length_and_share_no_prefix(cli, serve, corpus, tokenizes, slack):
    server = serve(tokenizes=tokenizes)
    words = ("--prompt-tokens", 300, "--streams", 3, "--corpus", corpus, "--json")
    (row,) = cli("bench", "--url", server.url, *SMALL, *words).json["results"]
    assert row["counted_prompt_tokens"] == pytest.approx(300, abs=slack)
    assert len({text[:8] for text in server.requests}) == len(server.requests) == 2 + 3 * 3


def test_depth_is_sent_first_and_then_reused(cli, serve):
    server = serve(pool=1000)
    result = cli("bench", "--url", server.url, *SMALL, "--depth", "500,8K", "--streams", 2, "--json")
    histories, later = server.requests[2:4], server.requests[4:]
    assert [sum(text.startswith(history) for text in later) for history in histories] == [3, 3]
    assert [row["depth"] for row in result.json["results"]] == [500]
    assert {"beyond-pool", "beyond-context"} <= set(result.codes)


def test_a_server_with_only_openais_fields(cli, serve):
    result = cli("bench", "--url", serve(strict=True).url + "/v1/", *SMALL, "--streams", 1, "--json")
    assert (result.code, result.json["results"][0]["counted_output_tokens"]) == (0, 4)
    assert "short-answers" in result.codes


def test_a_failure_keeps_the_results_before_it(cli, serve):
    result = cli("bench", "--url", serve(dies_at=7).url, *SMALL, "--output-tokens", "4,7", "--streams", 1, "--json")
    assert (result.code, len(result.json["results"])) == (1, 1)
    assert "the engine is dead" in result.advice


def test_no_usage_is_an_error_and_spares_an_earlier_file(cli, serve):
    Path("old.csv").write_text("kept")
    result = cli("bench", "--url", serve(usage=False).url, *SMALL, "-o", "old.csv", "--json")
    assert (result.code, result.codes, Path("old.csv").read_text()) == (1, ["no-usage"], "kept")


def test_the_key_is_sent_and_never_shown(cli, serve, monkeypatch):
    words = ("bench", "--url", serve(key="right-key").url, *SMALL, "--streams", 1, "--json")
    monkeypatch.setenv("SPARKSERVE_API_KEY", "wrong-key")
    refused = cli(*words)
    assert "SPARKSERVE_API_KEY" in refused.advice
    assert "wrong-key" not in refused.out + refused.err
    monkeypatch.setenv("SPARKSERVE_API_KEY", "right-key")
    assert cli(*words).code == 0


def test_every_format_keeps_a_name_as_text(cli, serve):
    name = '=a|b,"c" <script>'
    files = [word for suffix in ("csv", "md", "html", "json") for word in ("-o", f"out/r.{suffix}")]
    result = cli("bench", "--url", serve().url, "--name", name, *SMALL, "--streams", "1,2", "--format", "csv", *files)
    rows = list(csv.DictReader(io.StringIO(result.out)))
    assert [(row["model"], row["streams"]) for row in rows] == [(f"'{name}", "1"), (f"'{name}", "2")]
    assert Path("out/r.csv").read_text() == result.out
    assert json.loads(Path("out/r.json").read_text())["results"][0]["decode_tok_s"] == float(rows[0]["decode_tok_s"])
    assert r"a\|b" in Path("out/r.md").read_text()
    page = Path("out/r.html").read_text()
    assert page.count("<rect") == 8
    assert not [text for text in ("<script", "http", "src=") if text in page]


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("m", "--url", "127.0.0.1:1"),
        ("--url", "ftp://127.0.0.1"),
        ("--url", "http://me:pw@127.0.0.1:1"),
        ("m", "--streams", "0"),
        ("m", "--streams", "1,,2"),
        ("m", "--streams", "100000"),
        ("m", "--prompt-tokens", "1,024"),
        ("m", "--depth", "-1"),
        ("m", "-o", "out.pdf"),
        ("m", "--eval", ","),
        ("m", "--eval-args", "--limit 1"),
    ],
)
def test_bad_input(cli, words):
    result = cli("bench", *words, "--json")
    assert (result.code, result.codes[0] in ("usage", "bad-input")) == (2, True)


def test_models_start_in_turn_and_one_failure_spares_the_rest(cli, model, engine, children, monkeypatch):
    entries = (f'[models.{name}]\nmodel = "{model()}"\n' for name in ("slow", "broken", "quick"))
    Path("sparkserve.toml").write_text("version = 1\n" + "".join(entries))
    monkeypatch.setenv("PACED_SECONDS", json.dumps({"name slow": 0.03}))
    monkeypatch.setenv("PACED_CRASH", "name broken")
    where = ("--engine-path", engine, "--port", free_port())
    result = cli("bench", "slow", "broken", "quick", *where, *SMALL, "--repeats", 4, "--streams", 1, "-o", "r.json")
    slow, quick = json.loads(Path("r.json").read_text())["results"]
    assert (result.code, slow["speedup"], quick["tie"]) == (1, None, False)
    assert f"({quick['speedup']:.2f}x)" in result.out
    assert "no such kernel" in result.out
    assert [is_alive(child["pid"]) for child in children()] == [False] * 3


def test_a_model_that_is_up_is_measured_as_it_runs(cli, model, engine, children):
    assert cli("up", model(), "-d", "--name", "mine", "--engine-path", engine, "--port", free_port()).code == 0
    result = cli("bench", "mine", *SMALL, "--streams", 1, "--users", 4, "--json")
    assert result.json["models"][0]["size_bytes"] > 0
    assert "options-ignored" in result.codes
    assert [is_alive(child["pid"]) for child in children()] == [True]


def test_a_model_that_does_not_fit_is_refused_before_any_start(cli, model, engine, children):
    result = cli("bench", model(), model("dense-8b"), "--engine-path", engine, "--total-memory", "12GiB")
    assert (result.code, children()) == (3, [])


def test_eval_without_the_harness(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert "sparkserve[eval]" in cli("bench", "m", "--eval", "gsm8k", "--json").advice


def test_a_scored_group_stands_for_its_members():
    figures = {"alias": "x", "exact_match,strict": 0.5, "exact_match_stderr,strict": "N/A"}
    report = {"results": {"all": figures, "part": figures, "bare": {"alias": "y"}, "own": figures}}
    report["group_subtasks"] = {"all": ["part"], "bare": ["own"]}
    expected = [evaluation.Score(task, "exact_match (strict)", 0.5, None) for task in ("all", "own")]
    assert list(evaluation.read_scores(report)) == expected


def test_noise():
    assert noise.beats([110, 221, 165], [100, 200, 150])  # pairs had the same prompts
    assert noise.ties([102, 102, 102], [100, 100, 100])  # steady, but less than starts differ by
    assert noise.ties([150, 90, 120], [100, 100, 100])
    assert noise.ties([200], [100])
    assert noise.scores_tie(0.02, 0.01, 0.01)
    assert not noise.scores_tie(0.03, 0.01, 0.01)


def test_sglangs_metrics():
    metrics = Metrics('sglang:max_total_num_tokens{tp_rank="0"} 5000.0\nsglang:spec_accept_length{tp_rank="0"} 2.5\n')
    assert (metrics.pool_tokens, metrics.measure_acceptance(Metrics(""))) == (5000, 2.5)
