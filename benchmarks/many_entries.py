"""Times the commands that take every entry, with 30 entries and with 300. Exits 1 if one takes over 12 times as long.

    python benchmarks/many_entries.py

The times are CPU seconds of the whole command, the least of three runs. Each entry has its own cached repo.
"""

import os
import resource
import subprocess
import sys
from pathlib import Path

from scratch import open_scratch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import checkpoints

TARGET = 12
RUNS = 3
COMMIT = "ab" * 20
MERGE = ("emit", "llama-swap", "--hardware", "h100", "--merge", "merged.yaml")
# Each with the file that it writes, and what that holds before.
STEPS = {
    "import": (("import", "config.yaml"), "sparkserve.toml", "version = 1\n"),
    "pin": (("pin",), "sparkserve.lock", "version = 1\n"),
    "--merge": (MERGE, "merged.yaml", "models:\n  mine:\n    cmd: llama-server\n"),
    "--merge again": (MERGE, "merged.yaml", None),
    "plan --serve": (("plan", "--serve", "--hardware", "h100"), None, None),
}


def measure_command(words, folder):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "sparkserve", *words], cwd=folder, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time_steps(count, folder):
    folder.mkdir()
    entries = (f"  m{n}:\n    cmd: vllm serve acme/m{n} --port ${{PORT}} --seed {n}\n" for n in range(count))
    (folder / "config.yaml").write_text("models:\n" + "".join(entries))
    for words, name, text in STEPS.values():
        times = []
        for _ in range(RUNS):
            if text:
                (folder / name).write_text(text)
            times.append(measure_command(words, folder))
        yield min(times)


def main(scratch):
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(scratch / "hub")}
    for number in range(300):
        repo = scratch / "hub" / f"models--acme--m{number}"
        checkpoints.write(repo / "snapshots" / COMMIT)
        (repo / "refs").mkdir()
        (repo / "refs/main").write_text(COMMIT)
    few, many = list(time_steps(30, scratch / "few")), list(time_steps(300, scratch / "many"))
    for step, short, long in zip(STEPS, few, many, strict=True):
        print(f"{step:14} {short:5.2f} s {long:6.2f} s  {long / short:4.1f} times (target: at most {TARGET})")
    return int(any(long > TARGET * short for short, long in zip(few, many, strict=True)))


if __name__ == "__main__":
    with open_scratch() as folder:
        sys.exit(main(folder))
