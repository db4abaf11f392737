"""Measures plain `vllm serve`, `sparkserve up` and the tuned plan side by side. Exits 1 on a miss.

    python benchmarks/against_plain.py --engine-path ENVIRONMENT --out FOLDER --model 'FOLDER [FLAG]...'...

Give a dense model and an FP4 MoE. FLAGs go to every side, as `--load-format dummy` must. What only plain vLLM needs on
this host goes in `--plain 'FLAG... NAME=VALUE...'`. Give that and `--goal` once, or once for each model. No side has a
draft. With dummy weights, the tokenizer must know every token of the model: vLLM detokenizes unknown ones so slowly
that it sets the pace.

A side is started once to fill the compile caches. The sides then take turns to be restarted and measured, and the
medians count. Every step is kept in --out, so the same command goes on after a cut, or adds --turns. Your own tuned
settings are neither read nor changed.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx

from sparkserve.core.units import plural

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.engines import free_port

NEVER_BELOW, TUNED_GOAL, RESTART_GOAL = 0.98, 1.2, 0.8
START_SECONDS = 1800
SPARKSERVE = [sys.executable, "-m", "sparkserve"]


class Contest:
    """Of the three sides, on one model."""

    def __init__(self, given, number):
        self.given, self.port = given, str(free_port())
        self.model, *self.flags = shlex.split(given.model[number])
        self.needs = shlex.split(given.plain[number % len(given.plain)])
        self.goal = given.goal[number % len(given.goal)]
        self.folder = given.out.resolve() / f"{number}-{Path(self.model).name}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.sizes = ["--prompt-tokens", given.prompt_tokens, "--output-tokens", given.output_tokens]
        self.sizes += ["--repeats", given.repeats]

    def run(self):
        """Each side's turns, and tuning's winner. With no winner there is no tuned side."""
        for side in ("up", "plain"):  # up leaves its Triton kernels where a later start of either looks
            self.kept(f"{side}-first", self.serve, side, "first")
        winner = self.kept("tune", self.tune).get("winner")  # its trials have filled the winner's caches
        sides = {side: [] for side in ("plain", "up", "tuned")[: 3 if winner else 2]}
        for turn in range(1, self.given.turns + 1):
            for side, turns in sides.items():
                turns.append(self.kept(f"{side}-{turn}", self.serve, side, turn))
        return sides, winner

    def kept(self, step, do, *arguments):
        path = self.folder / f"{step}.json"
        if not path.exists():
            print(f"{self.folder.name}: {step}", file=sys.stderr, flush=True)
            path.write_text(json.dumps(do(*arguments), indent=2))
        return json.loads(path.read_text())

    def environment(self, side):
        # One config folder for all, since its path is in the key of vLLM's compile cache.
        return os.environ | {"XDG_STATE_HOME": str(self.folder / side), "XDG_CONFIG_HOME": str(self.folder / "config")}

    def ours(self, verb, *words):
        where = ["--engine", "vllm", "--engine-path", self.given.engine_path, "--port", self.port, "--draft", "off"]
        return [*SPARKSERVE, verb, self.model, *where, *words, "--", *self.flags]

    def tune(self):
        words = ["--goal", self.goal, "--budget", self.given.budget, *self.sizes, "--json"]
        if self.goal == "throughput":
            words += ["--streams", self.given.streams.split(",")[-1]]
        return json.loads(subprocess.check_output(self.ours("tune", *words), env=self.environment("tuned")))

    def serve(self, side, turn):
        env, url = self.environment(side), f"http://127.0.0.1:{self.port}"
        argv = self.ours("up", "--no-verify")
        if side == "plain":
            variables = [word for word in self.needs if "=" in word and word.partition("=")[0].isupper()]
            programs = Path(self.given.engine_path, "bin").absolute()
            env |= {"VLLM_NO_USAGE_STATS": "1", "PATH": f"{programs}:{env['PATH']}"}
            env |= dict(word.split("=", 1) for word in variables)
            argv = [str(programs / "vllm"), "serve", self.model, "--host", "127.0.0.1", "--port", self.port]
            argv += [*self.flags, *(word for word in self.needs if word not in variables)]
        with serving(argv, env, url, self.folder / f"{side}-{turn}.log") as seconds:
            bench = [*SPARKSERVE, "bench", "--url", url, "--streams", self.given.streams, *self.sizes, "--json"]
            measured = {} if turn == "first" else json.loads(subprocess.check_output(bench))
            return {"seconds": seconds, "argv": argv} | measured


@contextlib.contextmanager
def serving(argv, env, url, log):
    """Yields the seconds from the command to a first answer."""
    began = time.monotonic()
    with log.open("w") as said, httpx.Client(base_url=url, trust_env=False, timeout=300) as client:
        process = subprocess.Popen(argv, env=env, stdout=said, stderr=said, start_new_session=True)
        try:
            while not answers(client):
                if process.poll() is not None or time.monotonic() - began > START_SECONDS:
                    sys.exit(f"It did not start: see {log}")
                time.sleep(0.1)
            yield time.monotonic() - began
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a worker that outlived it would hold the GPU
            time.sleep(3)


def answers(client):
    with contextlib.suppress(httpx.HTTPError):
        model = client.get("/v1/models").raise_for_status().json()["data"][0]["id"]
        return client.post("/v1/completions", json={"model": model, "prompt": "Hello", "max_tokens": 1}).is_success
    return False


def medians(turns):
    speeds = {
        f"tok/s, {plural(rows[0]['streams'], 'stream')}": statistics.median(row["output_tok_s"] for row in rows)
        for rows in zip(*(turn["results"] for turn in turns), strict=True)
    }
    return speeds | {"warm restart, s": statistics.median(turn["seconds"] for turn in turns)}


def report(name, sides, winner):
    """Prints a table, and returns the ratios to plain: the lowest untuned, the highest tuned, and the restart's."""
    print(f"\n{name}, tuned: {winner['changes'] if winner else 'nothing won'}\n")
    print("| | plain | up | tuned | up / plain | tuned / plain |\n|---|---|---|---|---|---|")
    columns = [medians(sides[side]) for side in ("plain", "up", "tuned" if winner else "up")]
    lines = {title: [column[title] for column in columns] for title in columns[0]}
    for title, (plain, up, tuned) in lines.items():
        print(f"| {title} | {plain:.1f} | {up:.1f} | {tuned:.1f} | {up / plain:.3f} | {tuned / plain:.3f} |")
    for side, turns in sides.items():
        print(*{f"\n{side}: {finding['message']}" for turn in turns for finding in turn["findings"]}, end="")
    *speeds, restarts = lines.values()
    # With no winner the tuned side is the untuned plan, and whatever it gains is not tuning's.
    best = max(tuned / plain for plain, _, tuned in speeds) if winner else 0
    return min(up / plain for plain, up, _ in speeds), best, restarts[1] / restarts[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine-path", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--plain", action="append")
    parser.add_argument("--goal", action="append", choices=("throughput", "latency"), help="default: throughput")
    parser.add_argument("--turns", type=int, default=3, help="default: 3")
    defaults = {"prompt-tokens": "1024", "output-tokens": "512", "streams": "1,16,64", "repeats": "3"}
    for name, default in (defaults | {"budget": "30m"}).items():
        parser.add_argument(f"--{name}", default=default, help=f"default: {default}")
    given = parser.parse_args()
    given.plain, given.goal = given.plain or [""], given.goal or ["throughput"]
    if {len(given.plain), len(given.goal)} - {1, len(given.model)}:
        parser.error("give --plain and --goal once, or once for each --model")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time limit stops the server too
    contests = [Contest(given, number) for number in range(len(given.model))]
    lowest, highest, restarts = zip(*[report(each.folder.name, *each.run()) for each in contests], strict=True)
    verdicts = {
        f"untuned, the lowest cell: {min(lowest):.3f} (at least {NEVER_BELOW})": min(lowest) >= NEVER_BELOW,
        f"tuned, the highest cell: {max(highest):.3f} (at least {TUNED_GOAL})": max(highest) >= TUNED_GOAL,
        f"warm restart, the slowest: {max(restarts):.3f} (at most {RESTART_GOAL})": max(restarts) <= RESTART_GOAL,
    }
    print("", *(f"{'met ' if met else 'MISS'} {text}" for text, met in verdicts.items()), sep="\n")
    return not all(verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
