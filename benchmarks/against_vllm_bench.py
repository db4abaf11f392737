"""Holds `sparkserve bench` against `vllm bench serve` on one running server. Exits 1 if they differ by over 5%.

    python benchmarks/against_vllm_bench.py --url URL --tokenizer FOLDER [--vllm EXECUTABLE]

The two take turns, so that a drift in the machine's speed falls on both. Each sends rounds of as many requests as
there are streams. Serve without a draft, since `vllm bench serve` sends random tokens.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def run_our_bench(given, streams):
    words = ["bench", "--url", given.url, "--streams", streams, "--repeats", "1", "--json"]
    words += ["--prompt-tokens", given.prompt_tokens, "--output-tokens", given.output_tokens]
    said = subprocess.run([sys.executable, "-m", "sparkserve", *words], stdout=subprocess.PIPE, check=True).stdout
    (row,) = json.loads(said)["results"]
    return row["decode_tok_s"], row["output_tok_s"]


def run_vllm_bench(given, streams):
    with tempfile.TemporaryDirectory() as folder:
        words = ["bench", "serve", "--base-url", given.url, "--tokenizer", given.tokenizer, "--dataset-name", "random"]
        words += ["--random-input-len", given.prompt_tokens, "--random-output-len", given.output_tokens]
        words += ["--num-prompts", streams, "--ignore-eos", "--temperature", "0"]
        words += ["--seed", str(random.randrange(2**31))]  # or its prompts would be in the prefix cache
        words += ["--save-result", "--result-dir", folder, "--result-filename", "result.json"]
        subprocess.run([given.vllm, *words], stdout=sys.stderr, check=True)
        result = json.loads(Path(folder, "result.json").read_text())
    return 1000 / result["mean_tpot_ms"], result["output_throughput"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", required=True)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--prompt-tokens", default="1024")
    parser.add_argument("--output-tokens", default="512")
    parser.add_argument("--streams", default="1,16")
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    missed = False
    for streams in given.streams.split(","):
        turns = [(run_our_bench(given, streams), run_vllm_bench(given, streams)) for _ in range(given.turns)]
        for position, name in enumerate(("decode", "output")):
            mine, other = ([turn[side][position] for turn in turns] for side in (0, 1))
            ratio = statistics.median(mine) / statistics.median(other)
            missed |= abs(ratio - 1) > 0.05
            each = [" ".join(f"{value:.1f}" for value in values) for values in (mine, other)]
            print(f"{streams:>3} streams, {name} tok/s: {each[0]} against {each[1]}; medians {ratio:.3f}", flush=True)
    print(f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    return missed


if __name__ == "__main__":
    sys.exit(main())
