"""Measures plain `vllm serve`, `sparkserve up` and the tuned plan side by side. Exits 1 on a miss.

    python benchmarks/against_plain.py --engine-path ENVIRONMENT --out FOLDER --model 'FOLDER [FLAG]...'...

Give a dense model and an FP4 MoE. FLAGs go to every side, as `--load-format dummy` must. What only plain vLLM needs on
this host goes in `--plain 'FLAG... NAME=VALUE...'`, once for each model. No side has a draft.

A side is started once to fill the compile caches, and is then timed and measured on a restart. Every step is kept in
--out, so the same command goes on after a cut. Your own tuned settings are neither read nor changed.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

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
        self.needs = shlex.split(given.plain[number]) if given.plain else []
        self.folder = given.out.resolve() / f"{number}-{Path(self.model).name}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.sizes = ["--prompt-tokens", given.prompt_tokens, "--output-tokens", given.output_tokens]
        self.sizes += ["--repeats", given.repeats]

    def run(self):
        sides = {}
        for side in ("plain", "up"):
            self.kept(f"{side}-first", lambda side=side: self.serve(side, measure=False))
            sides[side] = self.kept(side, lambda side=side: self.serve(side, measure=True))
        # The winner's trials have filled its caches. With no winner, the tuned plan is the untuned one.
        has_won = self.kept("tune", self.tune).get("winner")
        sides["tuned"] = self.kept("tuned", lambda: self.serve("tuned", measure=True)) if has_won else sides["up"]
        return sides

    def kept(self, step, do):
        path = self.folder / f"{step}.json"
        if not path.exists():
            print(f"{self.folder.name}: {step}", file=sys.stderr, flush=True)
            path.write_text(json.dumps(do(), indent=2))
        return json.loads(path.read_text())

    def environment(self):
        return os.environ | {f"XDG_{kind}_HOME": str(self.folder / kind.lower()) for kind in ("STATE", "CONFIG")}

    def ours(self, verb, *words):
        where = ["--engine", "vllm", "--engine-path", self.given.engine_path, "--port", self.port, "--draft", "off"]
        return [*SPARKSERVE, verb, self.model, *where, *words, "--", *self.flags]

    def tune(self):
        words = ["--goal", self.given.goal, "--budget", self.given.budget, *self.sizes, "--json"]
        if self.given.goal == "throughput":
            words += ["--streams", self.given.streams.split(",")[-1]]
        return json.loads(subprocess.check_output(self.ours("tune", *words), env=self.environment()))

    def serve(self, side, measure):
        env, url = self.environment(), f"http://127.0.0.1:{self.port}"
        argv = self.ours("up", "--no-verify")
        if side == "plain":
            variables = [word for word in self.needs if "=" in word and word.partition("=")[0].isupper()]
            programs = Path(self.given.engine_path, "bin").absolute()
            env |= {"VLLM_NO_USAGE_STATS": "1", "PATH": f"{programs}:{env['PATH']}"}
            env |= dict(word.split("=", 1) for word in variables)
            argv = [str(programs / "vllm"), "serve", self.model, "--host", "127.0.0.1", "--port", self.port]
            argv += [*self.flags, *(word for word in self.needs if word not in variables)]
        with serving(argv, env, url, self.folder / f"{side}{'' if measure else '-first'}.log") as seconds:
            bench = [*SPARKSERVE, "bench", "--url", url, "--streams", self.given.streams, *self.sizes, "--json"]
            return {"seconds": seconds, "argv": argv} | (json.loads(subprocess.check_output(bench)) if measure else {})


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


def report(contest, sides):
    """Prints a table, and returns the ratios to plain: the lowest untuned, the highest tuned, and the restart's."""
    winner = contest.kept("tune", contest.tune).get("winner")
    print(f"\n{contest.folder.name}, tuned: {winner['changes'] if winner else 'nothing won'}\n")
    print("| | plain | up | tuned | up / plain | tuned / plain |\n|---|---|---|---|---|---|")
    lines = {
        f"tok/s, {rows[0]['streams']} streams": [row["output_tok_s"] for row in rows]
        for rows in zip(*(side["results"] for side in sides.values()), strict=True)
    }
    speeds, restarts = list(lines.values()), [side["seconds"] for side in sides.values()]
    for title, (plain, up, tuned) in (lines | {"warm restart, s": restarts}).items():
        print(f"| {title} | {plain:.1f} | {up:.1f} | {tuned:.1f} | {up / plain:.3f} | {tuned / plain:.3f} |")
    for name, side in sides.items():
        print(*(f"\n{name}: {finding['message']}" for finding in side["findings"]), end="")
    best = max(tuned / plain for plain, _, tuned in speeds) if winner else 0
    return min(up / plain for plain, up, _ in speeds), best, restarts[1] / restarts[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine-path", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--plain", action="append")
    defaults = {"prompt-tokens": "1024", "output-tokens": "512", "streams": "1,16,64", "repeats": "3"}
    for name, default in (defaults | {"goal": "throughput", "budget": "30m"}).items():
        parser.add_argument(f"--{name}", default=default, help=f"default: {default}")
    given = parser.parse_args()
    if given.plain and len(given.plain) != len(given.model):
        parser.error("give --plain once for each --model, or not at all")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time limit stops the server too
    contests = [Contest(given, number) for number in range(len(given.model))]
    lowest, highest, restarts = zip(*[report(contest, contest.run()) for contest in contests], strict=True)
    verdicts = {
        f"untuned, the lowest cell: {min(lowest):.3f} (at least {NEVER_BELOW})": min(lowest) >= NEVER_BELOW,
        f"tuned, the highest cell: {max(highest):.3f} (at least {TUNED_GOAL})": max(highest) >= TUNED_GOAL,
        f"warm restart, the slowest: {max(restarts):.3f} (at most {RESTART_GOAL})": max(restarts) <= RESTART_GOAL,
    }
    print("", *(f"{'met ' if met else 'MISS'} {text}" for text, met in verdicts.items()), sep="\n")
    return not all(verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
