"""What is recorded of each request, and what the client gets meanwhile."""

import csv
import io
import json
import sqlite3
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sparkserve.core.errors import SparkserveError
from sparkserve.engines import token_counts
from sparkserve.gateway.usage.meter import RequestMeter
from sparkserve.gateway.usage.rates import Throughput
from sparkserve.gateway.usage.recorder import Recorder
from sparkserve.store import usage
from sparkserve.store.usage import RequestRow
from support.engines import wait_for
from support.gateways import add_key, read_events

CHAT = "/v1/chat/completions"
OPENAI = {"prompt_tokens": 10, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
RESPONSES = {"input_tokens": 10, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 4}}
ANTHROPIC = {"input_tokens": 5, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 1, "output_tokens": 1}


def read_counts(pieces, is_stream):
    meter = RequestMeter("ann", CHAT)
    assert [meter.take_piece(piece, is_stream) for piece in pieces] == pieces
    return meter.row.input_tokens, meter.row.cached_tokens, meter.row.output_tokens


@pytest.mark.parametrize(
    "events",
    [
        [{"choices": [{"delta": {"content": '"usage":{"prompt_tokens":99}'}}], "usage": None}, {"usage": OPENAI}],
        [{"response": {"tools": [{"usage": {"type": "string"}}]}}, {"response": {"usage": RESPONSES}}],
        [{"message": {"usage": ANTHROPIC}}, {"usage": {"output_tokens": 3}}],
    ],
)
def test_each_apis_counts_are_read_from_a_stream(events):
    assert read_counts([f"data: {json.dumps(each)}\n\n".encode() for each in events], True) == (10, 4, 3)


def test_counts_are_read_wherever_a_long_answer_is_cut():
    answer = json.dumps({"data": [0.5] * 9, "usage": OPENAI, "more": "x"}).encode()
    assert {read_counts([answer[:cut], answer[cut:]], False) for cut in range(len(answer))} == {(10, 4, 3)}


def test_an_embedders_figures_are_its_tokens_in(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 100)
    meter, recorder = RequestMeter("ann", "/v1/embeddings"), Recorder(print)
    meter.end_wait()
    monkeypatch.setattr(time, "monotonic", lambda: 102)
    meter.take_piece(b'{"data":[],"usage":{"prompt_tokens":50,"total_tokens":50,"completion_tokens":0}}', False)
    recorder.record(row := meter.finish())
    assert (row.prefill_rate, row.decode_rate, recorder.throughputs[row.model].measure(False)) == (25, None, 25)


def test_the_rate_of_a_busy_engine_comes_from_its_own_counter(monkeypatch):
    throughput = Throughput()
    for now, count in ((100, "1.0e+06"), (102, "1000015.0")):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        throughput.add_sample(token_counts.read_generated(f'vllm:generation_tokens_total{{engine="0"}} {count}\n'))
    assert throughput.measure(is_busy=True) == 7.5


def test_the_rate_of_ended_requests_is_spread_over_their_time(monkeypatch):
    throughput, rates = Throughput(), []
    for now, tokens, seconds in ((50, 7, 0.01), (100, 300, 40), (100, 100, 40), (120, 0, 0)):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        if tokens:
            throughput.add(tokens, seconds)
        rates.append(throughput.measure(is_busy=False))
    assert rates[1:] == [7.5, 10, 0]


def test_requests_are_counted_by_key_and_a_client_gets_only_what_it_asked_for(serve, cli):
    gateway = serve(a={"aliases": ["gpt-4"]})
    ann, bob, root = (gateway.using(add_key(name, admin=name == "root")) for name in ("ann", "bob", "root"))
    plain = ann.ask("gpt-4", stream=True).text
    assert "usage" not in plain and "\n\n\n" not in plain
    asked = ann.ask("a", stream=True, stream_options={"include_usage": True}).text
    assert read_events(asked)[-1]["usage"]["completion_tokens"] == 7
    assert [bob.ask(*words).status_code for words in (("nothing",), ("a", "refuse"), ("a", "slow:1"))] == [
        404,
        400,
        200,
    ]

    own = bob.http.get("/usage").json()
    assert [(row["key"], row["status"]) for row in own["recent"]] == [("bob", 200), ("bob", 400), ("bob", 404)]
    assert own["recent"][0]["decode_rate"] == pytest.approx(7 / own["recent"][0]["seconds"])
    assert root.read_status()["models"][0]["tokens_per_second"] == pytest.approx(
        own["recent"][0]["decode_rate"], abs=0.1
    )
    assert [each["key"] for each in own["keys"]] == ["bob"]
    families = text_string_to_metric_families(root.http.get("/metrics").text)
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["sparkserve_output_tokens_total", "ann", "a"] == 14
    assert samples["sparkserve_request_first_token_seconds_count", "a"] == 2

    ann.ask("a")
    assert cli("down").code == 0
    sums = [tuple(each.values()) for each in cli("usage", "--json").json["usage"]]
    assert sums == [("ann", 3, 0, 15, 0, 21), ("bob", 3, 2, 5, 0, 7)]
    assert b"private question" not in usage.locate_file().read_bytes()


def test_a_damaged_or_unwritable_file_fails_no_request_and_loses_no_row(serve, cli):
    gateway, path = serve(a={}), usage.locate_file()
    path.write_text("not a database, " * 99)
    assert "cannot be used" in cli("usage").err
    assert gateway.ask("a").is_success
    assert len(gateway.http.get("/usage").json()["recent"]) == 1
    assert next(path.parent.glob("usage-damaged-*")).read_text().startswith("not a database")
    path.unlink()
    path.mkdir()
    assert gateway.ask("a").is_success
    wait_for(lambda: "wait in memory" in cli("logs", "gateway").out)
    path.rmdir()
    assert len(gateway.http.get("/usage").json()["recent"]) == 1


def test_old_rows_go_and_their_sums_stay(monkeypatch, cli):
    monkeypatch.setattr(usage, "KEPT_ROWS", 3)
    usage.append_rows([RequestRow(time.time() - 86400 * 9 * (n < 2), "ann", "a", CHAT, 200, 1) for n in range(600)])
    assert len(usage.list_recent(99)) == 3
    assert [each["input_tokens"] for each in cli("usage", "--by", "day", "--json").json["usage"]] == [2, 598]
    assert cli("usage", "--since", "7d", "--json").json["usage"][0]["requests"] == 598


def test_a_later_releases_file_is_left_alone():
    usage.append_rows([])
    sqlite3.connect(usage.locate_file()).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(SparkserveError, match="format version 99"):
        usage.append_rows([RequestRow(0, "ann", "a", CHAT)])


def test_a_name_stays_text_in_csv(cli):
    usage.append_rows([RequestRow(0, "ann", name, CHAT) for name in ("=1+1", "@x", 'a,"b', "\t-2")])
    rows = csv.DictReader(io.StringIO(cli("usage", "--by", "model", "--csv").out))
    assert {row["model"] for row in rows} == {"'=1+1", "'@x", 'a,"b', "'\t-2"}
