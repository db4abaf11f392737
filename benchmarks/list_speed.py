"""Times `list` with ten cached models of 40 shards each. Exits 1 if it takes over a second.

    python benchmarks/list_speed.py

Five are pinned entries, and five are only in the cache. The time is the whole command's, the median of nine runs.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.hub import Hub
from support.repos import publish

TARGET_SECONDS = 1
RUNS = 9


def run(*words):
    return subprocess.run([sys.executable, "-m", "sparkserve", *words], check=True, capture_output=True).stdout


def measure():
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    run("list")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(scratch):
    os.chdir(scratch)
    for name in ("PYTHONDONTWRITEBYTECODE", "HF_HUB_OFFLINE", "SPARKSERVE_CONFIG"):
        os.environ.pop(name, None)
    os.environ |= {f"XDG_{kind}_HOME": str(scratch / kind) for kind in ("CONFIG", "CACHE", "STATE", "DATA")}
    repos = [f"acme/m{number}" for number in range(10)]
    Path("sparkserve.toml").write_text("".join(f'[models.{repo[5:]}]\nmodel = "{repo}"\n' for repo in repos[:5]))
    with Hub() as hub:
        os.environ |= {"HF_HOME": str(scratch), "HF_HUB_CACHE": str(scratch / "hub")}
        os.environ |= {"HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1"}
        for repo in repos:
            publish(hub, repo, shards=40, width=64, num_hidden_layers=8)
        run("pin")
        run("pull", *repos)
    assert [row["pulled"] for row in json.loads(run("list", "--json"))["models"]] == ["yes"] * 10
    wall, cpu = map(statistics.median, zip(*(measure() for _ in range(RUNS)), strict=True))
    print(f"list: {wall:.2f} s, of which {cpu:.2f} s on the CPU (target: under {TARGET_SECONDS} s)")
    return int(wall > TARGET_SECONDS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
