"""Makes a model into each format of `quantize`, serves each build, and compares it with its source. Exits 1 on a miss.

    python benchmarks/quantized_builds.py --out FOLDER --model MODEL [--formats fp8,nvfp4a16] [-- OPTIONS OF up]

A build must come within 2% of the dry run's size, and name the capital of France. `bench --fidelity` then gives its
speed and its loss. On a GPU, nvfp4a16 must decode one stream 1.5 times as fast as the source, so give it a model of
several billion parameters. Figures are written to FOLDER/results.json as they come; a second run resumes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from against_plain_servers import free_port

from sparkserve.engines.installed import compressor

SIZE_ERROR, SPEED_GOAL = 0.02, 1.5
QUESTION, ANSWER = "What is the capital of France?", "Paris"


def run(command, *words):
    """Return a command's JSON. One that failed has only its findings."""
    words = [sys.executable, "-m", "sparkserve", command, "--json", *map(str, words)]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE).stdout)


def make_build(given, name):
    words = (given.model, "--format", name, "-o", given.out / name, "--tool-path", given.tool_path)
    expected, began = run("quantize", *words, "--dry-run"), time.monotonic()
    if not (written := run("quantize", *words).get("written_bytes")):
        sys.exit(f"The {name} build failed.")
    return {"expected": expected["build"]["bytes"], "written": written, "seconds": round(time.monotonic() - began)}


def ask(given, name):
    """Return a build's answer, or None if the engine does not serve it."""
    try:
        if not (url := run("up", given.out / name, "-d", "--port", free_port(), *given.options).get("url")):
            return None
        words = [sys.executable, "-m", "sparkserve", "chat", "--url", url, "--max-tokens", "16"]
        return subprocess.run(words, input=QUESTION, stdout=subprocess.PIPE, text=True).stdout.strip()
    finally:
        run("down", "--all")


def compare(given, names):
    load = ("--streams", 1, "--prompt-tokens", given.tokens, "--output-tokens", given.tokens, "--port", free_port())
    return run("bench", given.model, *(given.out / name for name in names), "--fidelity", *load, *given.options)


def index_losses(results):
    """Return the rows of `bench --fidelity` by format, which is the name of a build's folder."""
    rows = results.get("bench", {}).get("fidelity", ())
    return {Path(row["model"]).name: row for row in rows if row["kind"] == "variant"}


def judge(results, names):
    """Yield each claim with whether it holds."""
    bench = results.get("bench", {})
    rates = {row["model"]: row["decode_tok_s"] for row in bench.get("results", ())}
    losses = index_losses(results)
    for name in names:
        made, answer = results[f"{name}/build"], results[f"{name}/answer"]
        error = made["written"] / made["expected"] - 1
        yield f"{name}: its size is {error:+.2%} from the dry run's", abs(error) <= SIZE_ERROR
        yield f"{name}: it answers {answer!r}" if answer else f"{name}: it was not served", ANSWER in (answer or "")
        if name in losses:
            source, loss = bench["models"][0], losses[name]
            ratio = rates[loss["model"]] / rates[source["model"]]
            goal = SPEED_GOAL if name == "nvfp4a16" and source["hardware"] != "CPU" else 0
            yield f"{name}: it decodes {ratio:.2f} times as fast as the source", ratio >= goal
            agreement, change = loss["top_agreement"], loss["perplexity_change"]
            yield f"{name}: {agreement:.1%} of its top tokens agree, and its perplexity is {change:+.1%}", True
        elif answer:
            yield f"{name}: it was not measured", False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, usual = parser.add_argument, "default: %(default)s"
    add("--out", type=lambda text: Path(text).absolute(), required=True)
    add("--model", required=True, help="a chat model with real 16-bit weights")
    add("--tool-path", default=compressor.locate_own(), help="default: sparkserve's own install")
    add("--formats", type=lambda text: text.split(","), default="nvfp4a16,nvfp4,fp8,fp8-block", help=usual)
    add("--tokens", type=int, default=256, help=f"of each prompt and answer; {usual}")
    add("options", nargs="*", help="for `up` and `bench`, such as --engine-path, --env, and flags after another --")
    given = parser.parse_args()
    os.environ |= {"XDG_STATE_HOME": str(given.out / "state"), "XDG_CONFIG_HOME": str(given.out / "config")}
    given.out.mkdir(parents=True, exist_ok=True)
    path = given.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}

    def record(key, measure, *inputs):
        if not results.get(key):
            results[key] = measure(given, *inputs)
            path.write_text(json.dumps(results, indent=1))

    for name in given.formats:
        record(f"{name}/build", make_build, name)
        record(f"{name}/answer", ask, name)
    if served := [name for name in given.formats if results[f"{name}/answer"]]:
        if not index_losses(results).keys() >= set(served):
            results.pop("bench", None)
        record("bench", compare, served)
    claims = list(judge(results, given.formats))
    print("\n".join(f"{'ok  ' if holds else 'MISS'}  {claim}" for claim, holds in claims))
    return not all(holds for _, holds in claims)


if __name__ == "__main__":
    sys.exit(main())
