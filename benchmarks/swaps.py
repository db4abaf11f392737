"""Measures `sparkserve serve` on a GPU: how long a swap takes, and what the gateway adds. Exits 1 on a miss.

    python benchmarks/swaps.py --out FOLDER --model FIRST --model SECOND [-- SERVE OPTION...]

The two chat models are planned so that only one fits awake. A swap is timed from the request to its first token, once
both have slept before. Each level's figures are kept in --out as soon as they are known.

At level 0 a swap is a stop and a start, with the checks. It is set beside plain `vllm serve` of FIRST, from the command
to its first answer, with warm caches. So is the longest gap between two answers during `sparkserve restart`.
"""

import argparse
import contextlib
import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import httpx
import psutil
import tomlkit
from against_plain_servers import Server, Side, stop_servers

from sparkserve.core.command import split_socket_url
from sparkserve.hardware import detect
from sparkserve.runtime import launch
from sparkserve.runtime.api_key import KEY_VARIABLE, build_headers
from sparkserve.store import servers
from sparkserve.store.config_search import find_current_project

SWAP_GOALS = {1: 1.5, 2: 4.0}
STOPPED_SWAP_GOAL, SILENCE_GOAL = 0.35, 0.4  # of plain's start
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


def write_config(level, given, **more):
    entries = {name: {"model": model} for name, model in zip(("first", "second"), given.model, strict=True)}
    defaults = {"memory": given.memory, "sleep_level": level, "env": dict(given.env), "args": given.flags, **more}
    Path("sparkserve.toml").write_text(tomlkit.dumps({"defaults": defaults, "models": entries}))


def time_plain_start(given):
    # Without this variable, plain vLLM's second start would compile Triton's kernels again.
    env = {"TRITON_CACHE_DIR": str(launch.locate_triton_cache(os.environ)), **dict(given.env)}
    side = Side("plain", given.model[0], None, given.flags, [], env, None)
    server = Server(side, *side.build_command(shares_gpu=False), Path("plain.log"))
    try:
        return server.wait_for_answer()
    finally:
        stop_servers([server])


def time_stopped_swaps(given, count, pause, **more):
    """Each model serves for `pause` seconds before the other is asked for."""
    write_config(0, given, **more)
    served = run_sparkserve("serve", "-d", *given.options)
    try:
        url, http = served["url"], httpx.Client(trust_env=False, timeout=1800)
        found = {"planned_s": served["models"][0]["swap_seconds"], "first_start_s": ask(http, url, "first")[0]}
        swaps = []
        for name in itertools.islice(itertools.cycle(["second", "first"]), count):
            time.sleep(pause)
            swaps.append(ask(http, url, name))
            print(f"a swap to {name}: {swaps[-1]}", flush=True)
        found |= {"swap_s": [seconds for seconds, _ in swaps], "right": sum(right for _, right in swaps)}
        return found | {"median_s": statistics.median(found["swap_s"])}
    finally:
        run_sparkserve("down")


def time_restart(given):
    """The longest gap between two answers."""
    write_config(0, given)
    url, http = run_sparkserve("up", "first", "-d")["url"], httpx.Client(trust_env=False, timeout=1800)
    body, answers = {"model": "first", "prompt": "Hello", "max_tokens": 1}, [time.perf_counter()]
    try:
        with subprocess.Popen([sys.executable, "-m", "sparkserve", "restart"], stdout=subprocess.DEVNULL) as restart:
            while restart.poll() is None:
                with contextlib.suppress(httpx.HTTPError):
                    http.post(f"{url}/v1/completions", json=body).raise_for_status()
                    answers.append(time.perf_counter())
                time.sleep(0.05)
        if restart.returncode:
            sys.exit("sparkserve restart failed")
        return max(after - before for before, after in itertools.pairwise([*answers, time.perf_counter()]))
    finally:
        run_sparkserve("down")


def measure_stops(given):
    """Level 0 and `restart`, beside plain vLLM. Returns the targets that were missed."""
    found = {}

    def keep(**figures):
        found.update(figures)
        Path("level-0.json").write_text(json.dumps(found, indent=2))
        print("level 0:", json.dumps(figures), flush=True)

    if not given.warm:
        time_plain_start(given)
    keep(plain_s=[time_plain_start(given) for _ in range(given.plain_starts)])
    keep(here=time_stopped_swaps(given, given.stops, given.pause))
    keep(silent_s=time_restart(given))
    if given.also_as:
        # Kernels that are compiled at run time must still be for this GPU.
        env = dict(given.env) | {"CUTE_DSL_ARCH": f"sm_{detect.detect_machine(None).sm}a"}
        keep(as_other=time_stopped_swaps(given, 1, 15, hardware=given.also_as, env=env))
    plain, rounds = statistics.median(found["plain_s"]), [name for name in ("here", "as_other") if name in found]
    keep(ratios={name: found[name]["median_s"] / plain for name in rounds} | {"restart": found["silent_s"] / plain})
    goals = dict.fromkeys(rounds, STOPPED_SWAP_GOAL) | {"restart": SILENCE_GOAL}
    misses = [f"level 0: {name}" for name, ratio in found["ratios"].items() if ratio > goals[name]]
    wrong = [name for name in rounds if found[name]["right"] < len(found[name]["swap_s"])]
    return misses + [f"level 0: {name}: every answer right" for name in wrong]


def measure_level(level, given):
    write_config(level, given)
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
        found["warm_up_s"] = [ask(http, url, name)[0] for name in ["first", *turns, *turns]]
        swaps = [ask(http, url, name) for name in turns * given.swaps]
        found |= {"swap_s": [seconds for seconds, _ in swaps], "right": sum(right for _, right in swaps)}
        found["median_s"] = statistics.median(found["swap_s"])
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
        "the swap": found["median_s"] <= SWAP_GOALS[level],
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
    parser.add_argument("--env", action="append", default=[], type=lambda text: text.split("=", 1), help="NAME=VALUE")
    parser.add_argument("--flags", default=[], type=shlex.split, help="for every engine")
    parser.add_argument("--stops", type=int, default=5, help="the swaps at level 0")
    parser.add_argument("--pause", type=float, default=15, help="seconds between those")
    parser.add_argument("--plain-starts", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="plain vLLM has filled its caches already")
    parser.add_argument("--also-as", metavar="HARDWARE", help="swap once more at level 0, with that machine's plan")
    parser.add_argument("options", nargs="*")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    os.chdir(given.out)
    os.environ["XDG_STATE_HOME"] = str(Path("state").resolve())  # so that `down` meets only these servers
    misses = []
    for level in given.levels:
        if not level:
            misses += measure_stops(given)
            continue
        found = measure_level(level, given)
        Path(f"level-{level}.json").write_text(json.dumps(found, indent=2))
        print(
            f"level {level}:", json.dumps({key: value for key, value in found.items() if key != "swap_s"}), flush=True
        )
        misses += list_misses(level, found)
    sys.exit(f"Missed: {'; '.join(misses)}" if misses else 0)


if __name__ == "__main__":
    main()
