"""The proofs after a start: a prefix hit, and a look-up draft that finds what it should."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sparkserve.resolve import plans
from sparkserve.runtime.log_reader import LogReader
from sparkserve.runtime.probe import fast_path
from sparkserve.runtime.probe.client import Client
from support.projects import make_options


class Handler(BaseHTTPRequestHandler):
    """It caches whole blocks, and goes on with a prompt that repeats itself."""

    def do_GET(self):
        counters = self.server.counters if self.server.has_metrics else {}
        self.reply("".join(f'vllm:{name}_total{{engine="0"}} {count}.0\n' for name, count in counters.items()))

    def do_POST(self):
        server, prompt = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        hit = (len(prompt) - 1) // server.block * server.block if prompt in server.prompts else 0
        server.prompts.append(prompt)
        server.counters["prefix_cache_hits"] += hit
        server.counters["spec_decode_num_drafts"] += server.drafts
        server.counters["spec_decode_num_accepted_tokens"] += server.drafts * 4
        with server.log.open("a") as log:
            log.write(f"Prefill batch, #new-seq: 1, #cached-token: {hit}, token usage: 0.00\n")
        text = server.says or (prompt[prompt.index("\n    with") :][:150] if isinstance(prompt, str) else "a")
        self.reply(json.dumps({"choices": [{"text": text}]}))

    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_path, "_SETTLING_SECONDS", 0.5)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        names = ("prefix_cache_hits", "spec_decode_num_drafts", "spec_decode_num_accepted_tokens")
        vars(made).update(counters=dict.fromkeys(names, 7), prompts=[], has_metrics=True, block=16, drafts=9, says="")
        made.log, made.client = tmp_path / "log", Client(f"http://127.0.0.1:{made.server_port}")
        made.log.write_text("#cached-token: 0\n")
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


@pytest.fixture
def check(server, model):
    def run(name="dense-8b", engine="vllm", **values):
        version = {"vllm": "0.25.1", "sglang": "0.5.23"}[engine]
        options = make_options(**{"hardware": "h100", "engine": engine, "engine_version": version, **values})
        plan = plans.plan_model(str(model(name)), options).plan
        return fast_path.check_prefix_cache(server.client, "m", plan, LogReader(server.log, plan.facts.engine))

    return run


def test_a_hit_is_counted_from_where_the_counter_stood(check):
    assert check() == fast_path.PrefixHit(136, 128)


def test_a_hybrid_is_sent_more_than_its_large_blocks(server, check):
    server.block = 2096  # as vLLM sizes them for this state with FP8 KV
    assert check("hybrid", workload="code").cached_tokens == 2 * 2096


def test_a_cache_that_never_hits_is_reported(server, check):
    server.block = 10**6
    assert [finding.code for finding in check().list_findings()] == ["no-prefix-hit"]


def test_sglangs_hit_is_read_from_its_log(server, check):
    server.has_metrics = False
    assert check(engine="sglang").cached_tokens == 128


def test_nothing_is_sent_where_no_hit_could_be_seen(server, check):
    assert check("hybrid") is None  # this release leaves its prefix cache off
    assert check("hybrid", workload="code", context=2048) is None
    server.has_metrics = False
    assert check() is None
    assert fast_path.check_lookup(server.client, "m") is None
    assert server.prompts == []


def test_a_look_up_is_measured_on_a_copy(server):
    assert fast_path.check_lookup(server.client, "m") == fast_path.Lookup(5)


def test_a_look_up_is_dead_only_if_the_model_did_copy(server):
    server.drafts = 0
    assert [finding.code for finding in fast_path.check_lookup(server.client, "m").list_findings()] == ["dead-draft"]
    server.says = "Sorry, I would rather write a poem about the sea, and the gulls above it."
    assert fast_path.check_lookup(server.client, "m") is None
