"""Times `--help` and `plan` against their targets. Exits 1 on a miss.

    python benchmarks/plan_speed.py [--model FOLDER] [--gguf FILE] [--beside 'OTHER COMMAND']...

With no --model it writes an NVFP4 MoE of about 147,000 tensors, with holes for weights. The growth test always does.
With no --gguf it writes a GGUF MoE whose header is 10 MB.
"""

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

RUNS = 9
SPARKSERVE = str(Path(sys.executable).with_name("sparkserve"))
BARE_LOADS = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    with path.open("rb") as file:
        json.loads(file.read(int.from_bytes(file.read(8), "little")))
"""
WRITE_MODEL = """
import pathlib, sys
from support import checkpoints
experts = int(sys.argv[2])
changes = dict(num_hidden_layers=48, num_experts=experts, num_experts_per_tok=8)
changes |= dict(moe_intermediate_size=131072 // experts, quantization_config=checkpoints.nvfp4())
tensors = checkpoints.tensors_of(checkpoints.MODELS["dense-8b"][0] | changes, "nvfp4")
checkpoints.write(pathlib.Path(sys.argv[1]), "dense-8b", tensors=tensors, shards=experts // 16, **changes)
"""
WRITE_GGUF = """
import pathlib, sys
from support import gguf_files
gguf_files.write_model(pathlib.Path(sys.argv[1]), "qwen3-30b-a3b", gguf_files.make_tokenizer(151_936, 400_000))
"""
WRITE_CACHE = """
import os, pathlib
from support import checkpoints
for number, name in enumerate(sorted(checkpoints.MODELS.keys() - {"dflash"}) * 2):
    repo = pathlib.Path(os.environ["HF_HUB_CACHE"], f"models--org--{name}-{number}")
    folder = checkpoints.write(repo / "snapshots" / ("a" * 40), name, template="{{ messages }}")
    (folder / "tokenizer.json").write_text("{}")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    print(f"org/{name}-{number}")
"""


def measure(command, before=lambda: None, runs=RUNS):
    """Median seconds and peak MB of a whole process, after one run to cache bytecode."""
    seconds, peak = [], 0
    for _ in range(runs + 1):
        before()
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{shlex.join(map(str, command))} failed")
        seconds.append(time.perf_counter() - start)
        peak = max(peak, usage.ru_maxrss * 1024 / 1e6)
    return statistics.median(seconds[1:]), peak


def written(folder, experts):
    # In another process, since a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, "-c", WRITE_MODEL, folder, str(experts)], cwd=sys.path[0], check=True)
    return folder


def main(scratch):
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--beside", action="append", default=[])
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ |= {f"XDG_{kind}_HOME": str(scratch / kind) for kind in ("CONFIG", "CACHE", "STATE", "DATA")}

    def plan(folder):
        return [SPARKSERVE, "plan", folder, "--hardware", "dgx-spark", "--engine-version", "0.25.1"]

    def forget():
        shutil.rmtree(scratch / "CACHE", ignore_errors=True)

    small, large = written(scratch / "small", 256), written(scratch / "large", 2560)
    model = args.model or small
    python, _ = measure([sys.executable, "-c", "pass"], runs=5 * RUNS)
    loads, _ = measure([sys.executable, "-c", BARE_LOADS, model])
    first, peak = measure(plan(model), forget)
    once, tenfold = measure(plan(small), forget, 3), measure(plan(large), forget, 3)
    if not (gguf := args.gguf):
        gguf = scratch / "moe-Q4_K_M.gguf"
        subprocess.run([sys.executable, "-c", WRITE_GGUF, gguf], cwd=sys.path[0], check=True)
    plan_gguf = [SPARKSERVE, "plan", gguf, "--hardware", "dgx-spark"]
    first_gguf, _ = measure(plan_gguf, lambda: shutil.rmtree(scratch / "CACHE/sparkserve/gguf", ignore_errors=True))
    os.environ["HF_HUB_CACHE"] = str(scratch / "hub")
    cached = subprocess.check_output([sys.executable, "-c", WRITE_CACHE], cwd=sys.path[0], text=True).split()
    table, _ = measure([SPARKSERVE, "plan", *cached[:10], "--hardware", "dgx-spark"])
    rows = [
        ("--help, ms", 1000 * measure([SPARKSERVE, "--help"])[0], 1000 * python, 8),
        ("repeated plan, ms", 1000 * measure(plan(model))[0], 1000 * python, 20),
        ("a table of ten, ms", 1000 * table, 1000, 1),
        ("first plan, ms", 1000 * first, 1000 * loads, 3),
        ("first plan, MB", peak, 250, 1),
        ("first plan of a GGUF, ms", 1000 * first_gguf, 500, 1),
        ("ten times the tensors, ms", 1000 * tenfold[0], 1000 * once[0], 10),
        ("ten times the tensors, MB", tenfold[1], once[1], 10),
    ]
    for name, value, base, limit in rows:
        verdict = "ok" if value <= limit * base else "MISSED"
        print(f"{name:28}{value:8.0f} = {value / base:5.1f} x {base:<6.0f} limit {limit:2} x  {verdict}")
    for line in args.beside:
        print(f"{1000 * measure(shlex.split(line))[0]:.0f} ms  {line}")
    return any(value > limit * base for _, value, base, limit in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
