"""Measures sparkserve's plans side by side with plain `vllm serve`. Exits 1 on a miss or a row that is missing.

    python benchmarks/against_plain.py --out FOLDER --model FOLDER [--hybrid FOLDER] [--rows ROW,...]

  code     --workload code, on copying a page of code, on edits that copy about half, and on prose
  fp8      --quantize fp8, on prose, with its fidelity
  default  no options, on prose and copying
  restart  no options, with warm compile caches and the weights dropped from the page cache
  hybrid   --workload code on --hybrid with dummy weights: the first token of a conversation's second turn

First starts are slow, so those of a stage run at once: each plan's own command and plain vLLM, with the same small KV
pool. They are then measured in turn while the others idle. `default` and `restart` use `up` and the whole GPU. So does
any side that failed or had no room beside the others, at the end, and every side with --apart.

Each figure is written to FOLDER/results.json at once, and the table to FOLDER/table.md, beside the logs. The same
command measures only what is missing; --again forgets a side first. Your own tuned settings are not read.
"""

import argparse
import contextlib
import functools
import json
import os
import shlex
import signal
import sys
import time
import traceback
from pathlib import Path

import against_plain_table as table
import against_plain_work as work
from against_plain_servers import Server, Side, drop_from_page_cache, stop_servers

from sparkserve.bench.trials import Budget, BudgetSpent
from sparkserve.core.errors import SparkserveError
from sparkserve.core.units import GIB

ROWS = ("code", "fp8", "default", "restart", "hybrid")
SHARING_BYTES = 6 * GIB  # what a server with a small pool takes beside its weights
PLAN_SECONDS = 90
WARM, RESTART = "warm", "restart"


class Contest:
    def __init__(self, given):
        self.given, self.began = given, time.monotonic()
        self.path = given.out / "results.json"
        kept = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.results = {key: value for key, value in kept.items() if key.split("/")[1] not in given.again}
        self.sides = {side.name: side for side in list_sides(given)}

    def run(self):
        given = self.given
        shared, whole, hybrid = plan_stages(given)
        self.run_together("shared", shared)
        for name, jobs in whole.items():
            if self.list_missing("whole", name, jobs):
                self.run_alone("shared", name, {WARM: None})  # a restart needs a start before it
                self.run_alone("whole", name, jobs)
        self.run_together("hybrid", hybrid)
        for stage, sides in (("shared", shared), ("hybrid", hybrid)):
            for name, jobs in sides.items():
                self.run_alone(stage, name, jobs)

    def run_together(self, stage, sides):
        commands, taken = {}, 0
        for name in () if self.given.apart else (n for n, jobs in sides.items() if self.list_missing(stage, n, jobs)):
            with self.attempt(f"{stage}/{name}/plan", PLAN_SECONDS):
                memory = self.sides[name].plan().plan.memory
                if taken + memory.weights_bytes + SHARING_BYTES <= memory.free_bytes:
                    commands[name] = self.sides[name].build_command(shares_gpu=True)
                    taken += memory.weights_bytes + SHARING_BYTES
        with self.serve(stage, commands) as running:
            ready = [server for server in running if self.wait(stage, server, shares_gpu=True)]
            stop_servers([server for server in running if server not in ready])
            for server in ready:
                self.measure(stage, server, sides[server.side.name])

    def run_alone(self, stage, name, jobs):
        commands, cached = {}, None
        if missing := self.list_missing(stage, name, jobs):
            with self.attempt(f"{stage}/{name}/plan", PLAN_SECONDS):
                command = self.sides[name].build_command(shares_gpu=False)
                cached = drop_from_page_cache(self.sides[name].model) if RESTART in missing else None
                commands[name] = command
        with self.serve(stage, commands) as running:
            for server in running:
                if start := self.wait(stage, server, shares_gpu=False):
                    if RESTART in missing and f"shared/{name}/{WARM}" in self.results:
                        self.keep(f"{stage}/{name}/{RESTART}", start | {"still_cached": cached})
                    self.measure(stage, server, jobs)

    @contextlib.contextmanager
    def serve(self, stage, commands):
        running = []
        try:
            for name, (argv, env) in commands.items():
                log = self.given.out / f"{time.strftime('%H%M%S')}-{stage}-{name}.log"
                running.append(Server(self.sides[name], argv, env, log))
            yield running
        finally:
            stop_servers(running)

    def wait(self, stage, server, shares_gpu):
        """What is known of its start, unless that failed."""
        key = f"{stage}/{server.side.name}/start"
        # One that is up already must get its answer in, however long the wait for another was.
        with self.attempt(key, max(self.given.start_seconds - (time.monotonic() - server.began), 10)):
            start = {"seconds": server.wait_for_answer(), "checked_seconds": server.wait_for_checks()}
            start |= {"shares_gpu": shares_gpu, "argv": server.argv}
            self.keep(key, start)
            self.keep(f"{stage}/{server.side.name}/{WARM}", True)
            return start
        return None

    def measure(self, stage, server, jobs):
        for name in self.list_missing(stage, server.side.name, jobs):
            if jobs[name] and server.process.poll() is None:
                with self.attempt(key := f"{stage}/{server.side.name}/{name}", self.given.measure_seconds):
                    self.keep(key, jobs[name](server.endpoint))

    def list_missing(self, stage, side, jobs):
        return [name for name in jobs if f"{stage}/{side}/{name}" not in self.results]

    @contextlib.contextmanager
    def attempt(self, key, seconds):
        """A step that fails or takes too long is noted, and the run goes on. The end of its time ends the run."""
        left = self.given.minutes * 60 - (time.monotonic() - self.began)
        self.results.pop(f"{key}/failed", None)
        try:
            with Budget(min(seconds, left)).enforce():
                yield
        except BudgetSpent:
            if left <= seconds:
                raise
            self.keep(f"{key}/failed", "It ran out of time. See --start-seconds and --measure-seconds.")
        except SparkserveError as error:
            self.keep(f"{key}/failed", error.message)
        except Exception:
            self.keep(f"{key}/failed", traceback.format_exc())

    def keep(self, key, value):
        self.results[key] = value
        print(f"{time.monotonic() - self.began:4.0f} s  {key}  {table.summarize(value)}", file=sys.stderr, flush=True)
        self.path.write_text(json.dumps(self.results))
        (self.given.out / "table.md").write_text(table.render_table(self.results, self.given)[0])


def list_sides(given):
    env = dict(word.split("=", 1) for word in given.env)
    side = functools.partial(Side, env=env, engine_path=given.engine_path)
    # Neither of these is in the key of vLLM's compile cache, so a later start with the whole GPU finds it warm.
    blocks = ["--gpu-memory-utilization", "0.05", "--num-gpu-blocks-override", str(given.pool_blocks)]
    plans = {"plain": None, "default": {}, "code": {"workload": "code"}, "fp8": {"quantize": "fp8"}}
    plans["code"] |= dict(word.split("=", 1) for word in given.code_option)
    for name, options in plans.items():
        yield side(name, given.model, options, given.flags, blocks)
    # The size of a hybrid's block depends on the plan, so its pool is given in bytes.
    pool = ["--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", str(given.hybrid_pool_gib * GIB)]
    flags = ["--load-format", "dummy", "--max-model-len", str(2 * given.turn_tokens), "--max-num-seqs", "8"]
    for name in ("plain", "code"):
        yield side(f"hybrid-{name}", given.hybrid, plans[name], [*flags, *given.flags, *given.hybrid_flags], pool)


def plan_stages(given):
    """For each stage, the sides and what to measure on each, by name. A job of None is done by the start itself."""

    def list_cells(kinds, counts):
        measure = functools.partial(work.measure_cell, repeats=given.repeats, tokens=given.output_tokens)
        return {f"{k} {n}": functools.partial(measure, kind=k, streams=n) for k in kinds for n in counts}

    few, fidelity = given.streams[:2], {"readings": work.read_passages}
    variants = {"code": list_cells(("copy", "edit", "prose"), few), "fp8": list_cells(["prose"], few) | fidelity}
    shared = {"plain": {}} | {name: jobs for name, jobs in variants.items() if name in given.rows}
    shared["plain"] = {name: job for jobs in shared.values() for name, job in jobs.items()}
    jobs = list_cells(("prose", "copy"), given.streams) if "default" in given.rows else {}
    jobs |= {RESTART: None} if "restart" in given.rows else {}
    if jobs:
        shared["plain"] |= {WARM: None}
        shared["default"] = {WARM: None}
    whole = {"plain": jobs | (fidelity if jobs and "fp8" in given.rows else {}), "default": jobs}
    turns = {"turns": functools.partial(work.measure_turns, repeats=given.repeats, tokens=given.turn_tokens)}
    return shared, whole, {"hybrid-plain": turns, "hybrid-code": turns} if "hybrid" in given.rows else {}


def parse_arguments():
    def parse_list(text):
        return text.split(",")

    def parse_folder(text):
        return str(Path(text).absolute())

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, usual = parser.add_argument, "default: %(default)s"
    add("--out", type=lambda text: Path(text).absolute(), required=True)
    add("--model", type=parse_folder, required=True, help="a dense model with real weights")
    add("--hybrid", type=parse_folder, help="its weights are not read")
    add("--engine-path", help="default: the vLLM that sparkserve finds")
    add("--rows", type=parse_list, help="default: all that the models allow")
    add("--again", type=parse_list, default=[], metavar="SIDE,...", help="such as code or hybrid-code")
    add("--apart", action="store_true", help="start one server at a time")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="for every side")
    add("--flags", type=shlex.split, default=[], help="for every side, as --flags='--a 1 --b'")
    add("--hybrid-flags", type=shlex.split, default=[], help="for both sides of the hybrid")
    add("--code-option", action="append", default=[], metavar="NAME=VALUE", help="beside --workload, as draft=off")
    add("--streams", type=lambda text: [*map(int, parse_list(text))], default="1,16,64", help=usual)
    add("--minutes", type=float, default=30, help=f"for the whole run, and 15 s to stop; {usual}")
    numbers = {"repeats": 3, "output-tokens": 320, "turn-tokens": 16384, "pool-blocks": 1280, "hybrid-pool-gib": 4}
    for name, default in (numbers | {"start-seconds": 360, "measure-seconds": 90}).items():
        add(f"--{name}", type=int, default=default, help=usual)
    given = parser.parse_args()
    possible = ROWS if given.hybrid else ROWS[:-1]
    given.rows = given.rows or possible
    if unknown := set(given.rows) - set(possible):
        parser.error(f"--rows takes {', '.join(ROWS)}, the last with --hybrid, and not {', '.join(unknown)}")
    if not all("=" in word for word in (*given.env, *given.code_option)):
        parser.error("--env and --code-option take NAME=VALUE")
    return given


def main():
    given = parse_arguments()
    given.out.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_STATE_HOME"] = str(given.out / "state")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time limit stops the servers too
    contest = Contest(given)
    try:
        contest.run()
    except (BudgetSpent, KeyboardInterrupt):
        print("Cut short. The same command goes on from here.", file=sys.stderr)
    text, is_met = table.render_table(contest.results, given)
    print(text)
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
