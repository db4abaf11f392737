"""Measures what `up` adds to a bare start, and the most that `bench` can read. Exits 1 on a miss.

    python benchmarks/overheads.py

The engine is a stand-in that starts at once, since a real one's start varies by more than all that `up` adds.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from scratch import open_scratch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from sparkserve.runtime.probe.client import Client
from support import checkpoints, commands, engines, tuning

RUNS = 7
MOST_ADDED_SECONDS = 1


def start_bare(engine, model, port):
    """Returns the seconds until it is healthy, and the process."""
    client, began = Client(f"http://127.0.0.1:{port}"), time.perf_counter()
    process = subprocess.Popen([engine / "bin" / "vllm", "serve", model, "--port", str(port)])
    engines.wait_for(lambda: client.is_healthy(1))
    return time.perf_counter() - began, process


def measure_added_seconds(engine, model):
    alone, process = start_bare(engine, model, engines.free_port())
    process.kill()
    process.wait()
    began = time.perf_counter()
    result = commands.run("up", model, "-d", "--no-verify", "--engine-path", engine, "--port", engines.free_port())
    seconds = time.perf_counter() - began
    assert (result.code, commands.run("down").code) == (0, 0), result.err
    return seconds - alone


def measure_chunk_rate(engine, model):
    os.environ["PACED_SECONDS"] = json.dumps({"serve": 0})
    _, process = start_bare(engine, model, port := engines.free_port())
    try:
        words = ("--streams", 64, "--prompt-tokens", 50, "--output-tokens", 3000, "--json")
        (row,) = commands.run("bench", "--url", f"127.0.0.1:{port}", *words).json["results"]
    finally:
        process.kill()
        process.wait()
    return row["output_tok_s"] / 3  # the stand-in's chunks hold three tokens


def main():
    with open_scratch() as folder:
        os.environ["CHILD_REPORT"] = str(folder / "children.jsonl")
        engine, model = tuning.paced_engine(folder / "engine"), checkpoints.write(folder / "tiny", "tiny")
        seconds = statistics.median([measure_added_seconds(engine, model) for _ in range(RUNS + 1)][1:])
        print(f"up adds {seconds:.2f} s to the time to ready (under {MOST_ADDED_SECONDS})")
        print(f"bench reads at least {measure_chunk_rate(engine, model):,.0f} chunks a second from 64 streams")
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    return seconds >= MOST_ADDED_SECONDS


if __name__ == "__main__":
    sys.exit(main())
