"""Measures sparkserve's plan for a GGUF file against plain llama-server and vLLM. Exits 1 on a miss.

    python benchmarks/llama_cpp.py --out FOLDER --model FILE.gguf [--safetensors FOLDER] [--streams 1,8]

  planned    the plan's own command
  plain      llama-server with only the model and an address
  offloaded  the plan with --memory for about half of the weights, so that the CPU runs the rest; only on a GPU
  vllm       the plan for --safetensors, a build of the same model; twice, since its first start compiles

The goals: at each number of streams, `planned` has 0.98 of the tok/s of `plain`; and on a GPU, the memory that each
llama.cpp plan takes after its load is within 1 GiB of the estimate. A CPU maps its memory lazily, so has no such goal.

One server runs at a time, on an idle machine. The first two run twice, in mirrored order, so that a drift hits both.
Each figure is written to FOLDER/results.json at once, beside the logs. Your own tuned settings are not read.
"""

import argparse
import json
import os
import shlex
import socket
import statistics
import sys
from pathlib import Path

import against_plain_work as work
import psutil
from against_plain_servers import Server, Side, stop_servers
from scratch import open_scratch

from sparkserve.core.errors import SparkserveError
from sparkserve.core.units import GIB
from sparkserve.hardware import detect

LEAST_RATIO, MOST_ERROR_BYTES = 0.98, GIB


def list_runs(given):
    """Each run's side, command, variables and plan, in the order to run them. `plain` has no plan."""

    def make_side(name, **options):
        return Side(name, given.model, {"engine": "llama.cpp", **options}, given.flags, [], {}, given.llama_path)

    def prepare(side):
        return side, *side.build_command(shares_gpu=True), side.plan().plan

    planned, side = prepare(make_side("planned")), make_side("plain")
    with socket.create_server(("127.0.0.1", 0)) as unused:  # b7700 cannot take a port that is held in TIME_WAIT
        side.port = unused.getsockname()[1]
    plan, address = planned[-1], ["--host", "127.0.0.1", "--port", str(side.port)]
    if not plan.facts.release.install:
        raise SparkserveError("llama-server was not found.", "Give --llama-path.")
    program, model = plan.facts.release.install.executable, plan.facts.checkpoint.snapshot.path
    plain = side, [str(program), "--model", str(model), *address, *given.flags], planned[2], None
    runs = [planned, plain, plain, planned]
    if not plan.facts.machine.shares_host_memory:
        small = make_side("offloaded", context=4096, users=1).plan().plan.memory
        memory = small.weights_bytes // 2 + small.overhead_bytes + small.request_bytes
        runs.append(prepare(make_side("offloaded", context=4096, memory=memory)))
    if given.safetensors:
        runs += 2 * [prepare(Side("vllm", given.safetensors, {}, [], [], {}, given.vllm_path))]
    return runs


def measure_free_bytes():
    """Of the GPUs together. A container may not see which process holds what, so the difference is taken."""
    return sum(gpu.free_bytes for gpu in detect.detect_machine(None).gpus)


def measure_run(side, argv, env, plan, given):
    free, running = measure_free_bytes(), []
    try:
        running.append(server := Server(side, argv, env, given.out / f"{side.name}.log"))
        found = {"side": side.name, "start_s": server.wait_for_answer(), "rates": {}}
        is_slow = side.name == "offloaded"  # it is there for its memory
        for streams in given.streams[:1] if is_slow else given.streams:
            tokens, repeats = (min(given.tokens, 32), 1) if is_slow else (given.tokens, given.repeats)
            found["rates"][streams] = work.measure_cell(server.endpoint, "prose", streams, repeats, tokens)["rates"]
        family = [first := psutil.Process(server.process.pid), *first.children(recursive=True)]
        found["host_bytes"] = sum(process.memory_full_info().pss for process in family)
        found["gpu_bytes"] = free - measure_free_bytes() if free else None
    finally:
        stop_servers(running)
    if plan:
        found["planned_bytes"] = plan.memory.used_bytes * plan.settings.gpus
        found["offloaded_bytes"] = plan.memory.offloaded_bytes
    return found


def average_rate(results, side, streams):
    return statistics.fmean(rate for each in results if each["side"] == side for rate in each["rates"][streams])


def print_table(results):
    print("| Side | Start | Tok/s by streams | Planned | GPU | Host |\n|---|---|---|---|---|---|")
    for each in results:
        rates = ", ".join(f"{streams}: {statistics.fmean(rates):,.1f}" for streams, rates in each["rates"].items())
        sizes = (each.get(f"{kind}_bytes") for kind in ("planned", "gpu", "host"))
        memory = " | ".join(f"{size / GIB:.2f} GiB" if size else "-" for size in sizes)
        print(f"| {each['side']} | {each['start_s']:.1f} s | {rates} | {memory} |")


def judge(results, given):
    """Yield each goal in words, and whether it is met."""
    for streams in given.streams:
        ratio = average_rate(results, "planned", streams) / average_rate(results, "plain", streams)
        yield f"Streams {streams}: the plan has {ratio:.3f} of plain llama-server's tok/s.", ratio >= LEAST_RATIO
    for each in results:
        if each["side"] in ("planned", "offloaded") and each["gpu_bytes"] is not None:
            error = each["gpu_bytes"] - each["planned_bytes"]
            yield f"{each['side']} took {error / GIB:+.2f} GiB beside its plan.", abs(error) <= MOST_ERROR_BYTES
        if each["side"] == "offloaded":
            yield f"offloaded has {each['offloaded_bytes'] / GIB:.2f} GiB on the host.", each["offloaded_bytes"] > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", type=os.path.abspath, required=True)
    parser.add_argument("--safetensors", type=os.path.abspath)
    parser.add_argument("--llama-path", help="llama-server, if it is not on PATH")
    parser.add_argument("--vllm-path", help="vLLM's executable or environment, likewise")
    parser.add_argument("--flags", type=shlex.split, default=[], help="for every llama-server, as --flags='-t 4'")
    parser.add_argument("--streams", type=lambda text: [int(each) for each in text.split(",")], default=[1, 8])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    given, results = parser.parse_args(), []
    given.out.mkdir(parents=True, exist_ok=True)
    with open_scratch():
        for run in list_runs(given):
            results.append(measure_run(*run, given))
            (given.out / "results.json").write_text(json.dumps(results, indent=1))
    print_table(results)
    goals = list(judge(results, given))
    print("", *(f"{'met ' if is_met else 'MISS'} {text}" for text, is_met in goals), sep="\n")
    return not all(is_met for _, is_met in goals)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SparkserveError as error:
        sys.exit(f"{error.message} {error.fix}")
