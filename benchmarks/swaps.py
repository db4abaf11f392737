"""Measures `sparkserve serve` on a GPU: how long a swap takes, and what the gateway adds. Exits 1 on a miss.

    python benchmarks/swaps.py --out FOLDER --model FIRST --model SECOND [-- SERVE OPTION...]

The two chat models are planned so that only one fits awake. A swap is timed from the request to its first token, once
both have slept before. Level 0 is a whole restart. Each level's figures are kept in --out as soon as they are known.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import httpx
import psutil
import tomlkit

from sparkserve.core.command import split_socket_url
from sparkserve.hardware import detect
from sparkserve.runtime.api_key import KEY_VARIABLE, build_headers
from sparkserve.store import servers
from sparkserve.store.config_search import find_current_project

SWAP_GOALS = {1: 1.5, 2: 4.0}
RATE_GOAL, ADDED_MS_GOAL, GATEWAY_MB_GOAL = 0.98, 5, 150
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def run_sparkserve(command, *words):
    argv = [sys.executable, "-m", "sparkserve", command, "--json", *map(str, words)]
    done = subprocess.run(argv, stdout=subprocess.PIPE)
    answer = json.loads(done.stdout)
    if done.returncode:
        sys.exit(f"sparkserve {command} failed: {answer['findings']}")
    return answer


def ask(http, url, name, tokens=12):
    """The seconds to the first token, and whether the right model gave the right answer."""
    body = {"model": name, "messages": QUESTION, "max_tokens": tokens, "temperature": 0, "stream": True}
    began, first, text, models = time.perf_counter(), None, "", set()
    with http.stream("POST", f"{url}/v1/chat/completions", json=body) as reply:
        if reply.is_error:
            sys.exit(reply.read().decode())
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[6:])
                models.add(event["model"])
                if piece := event["choices"][0]["delta"].get("content"):
                    first, text = first or time.perf_counter() - began, text + piece
    return first, "Paris" in text and models == {name}


def measure_overhead(http, gateway, record, given):
    """The sides take turns, so that a drift in the machine's speed falls on both."""
    engine, (base, path) = record.url, split_socket_url(record.url)
    direct = httpx.Client(transport=httpx.HTTPTransport(uds=path), headers=build_headers(record.secret), timeout=1800)
    sides = {gateway: (http, gateway), engine: (direct, base)}
    waits = {gateway: [], engine: []}
    for _ in range(200):
        for url, found in waits.items():
            found.append(ask(*sides[url], "first", tokens=2)[0])
    rates = {gateway: {}, engine: {}}
    sizes = ["--streams", given.streams, "--prompt-tokens", 256, "--output-tokens", given.output_tokens, "--repeats", 2]
    for url in (engine, gateway, gateway, engine):
        with mock.patch.dict(os.environ, {KEY_VARIABLE: record.secret or ""}):
            rows = run_sparkserve("bench", "--url", url, "--name", "first", *sizes)["results"]
        for row in rows:
            rates[url].setdefault(row["streams"], []).append(row["output_tok_s"])
    means = [{streams: statistics.mean(found) for streams, found in rates[url].items()} for url in (engine, gateway)]
    alone, through = (1000 * statistics.median(waits[url]) for url in (engine, gateway))
    return {
        "first_token_ms": {"engine": alone, "gateway": through, "added": through - alone},
        "tok_s": {"engine": rates[engine], "gateway": rates[gateway]},
        "ratios": {streams: means[1][streams] / means[0][streams] for streams in means[0]},
    }


def measure_level(level, given):
    entries = {name: {"model": model} for name, model in zip(("first", "second"), given.model, strict=True)}
    defaults = {"memory": given.memory, "sleep_level": level}
    Path("sparkserve.toml").write_text(tomlkit.dumps({"defaults": defaults, "models": entries}))
    before = detect.detect_machine(find_current_project().visible_gpus)
    served = run_sparkserve("serve", "-d", *given.options)
    try:
        url, http = served["url"], httpx.Client(trust_env=False, timeout=1800)
        found = {
            "planned": [
                {key: seat[key] for key in ("sleep_level", "beside", "swap_seconds", "asleep_bytes")}
                for seat in served["models"]
            ]
        }
        turns = ["second", "first"]
        found["warm_up_s"] = [ask(http, url, name)[0] for name in ["first", *turns, *turns][: 5 if level else 1]]
        swaps = [ask(http, url, name) for name in turns * (given.swaps if level else 1)]
        found |= {"swap_s": [seconds for seconds, _ in swaps], "right": sum(right for _, right in swaps)}
        found["median_s"] = statistics.median(found["swap_s"] if level else found["swap_s"][1:])
        running = {server["name"]: server for server in run_sparkserve("ps")["servers"]}
        if level == given.levels[0] and given.streams:
            found |= measure_overhead(http, url, servers.require_running("first"), given)
        found["gateway_mb"] = psutil.Process(running["gateway"]["pid"]).memory_info().rss / 1e6
        http.post(f"{url}/unload", json={"model": "first"})
        after = detect.detect_machine(find_current_project().visible_gpus)
        found["both_asleep_gib"] = {
            "gpu": (before.free_bytes - after.free_bytes) / 2**30,
            "host": (before.host_free_bytes - after.host_free_bytes) / 2**30,
        }
        found["failures"] = [model["last_failure"] for model in http.get(f"{url}/status").json()["models"]]
        return found
    finally:
        run_sparkserve("down")


def list_misses(level, found):
    checks = {
        "every answer right": found["right"] == len(found["swap_s"]),
        "the swap": found["median_s"] <= SWAP_GOALS.get(level, float("inf")),
        "tok/s": all(ratio >= RATE_GOAL for ratio in found.get("ratios", {}).values()),
        "the first token": found.get("first_token_ms", {}).get("added", 0) < ADDED_MS_GOAL,
        "the gateway's memory": found["gateway_mb"] < GATEWAY_MB_GOAL,
    }
    return [f"level {level}: {name}" for name, is_met in checks.items() if not is_met]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", action="append", required=True, type=lambda path: str(Path(path).resolve()))
    parser.add_argument("--memory", default="max", help="each model's")
    parser.add_argument("--levels", type=int, nargs="+", default=[1, 2, 0])
    parser.add_argument("--swaps", type=int, default=20, help="each way")
    parser.add_argument("--streams", default="1,16,64", help="empty to leave out the comparison with the engine's port")
    parser.add_argument("--output-tokens", type=int, default=512)
    parser.add_argument("options", nargs="*")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    os.chdir(given.out)
    os.environ["XDG_STATE_HOME"] = str(Path("state").resolve())  # so that `down` meets only these servers
    misses = []
    for level in given.levels:
        found = measure_level(level, given)
        Path(f"level-{level}.json").write_text(json.dumps(found, indent=2))
        print(
            f"level {level}:", json.dumps({key: value for key, value in found.items() if key != "swap_s"}), flush=True
        )
        misses += list_misses(level, found)
    sys.exit(f"Missed: {'; '.join(misses)}" if misses else 0)


if __name__ == "__main__":
    main()
