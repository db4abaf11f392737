"""Feeds damaged launch files to `import`'s readers and to --merge. Exits 1 on a traceback, or past a cap.

    nice python benchmarks/fuzz_readers.py [SECONDS [SEED]]

It starts from the files of the quick tests, and cuts, splices and repeats them. Nothing that it makes is ever run. Each
input has 10 s of CPU time, and the process 1.5 GB. Inputs that fail are saved in the current folder.
"""

import random
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

from scratch import open_scratch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests/launchfiles"))

import test_formats
import test_scripts
from test_against_bash import Writer

from sparkserve.core.errors import InputError
from sparkserve.emit.llama_swap_merge import merge_config
from sparkserve.launchfiles import import_entry, reading
from sparkserve.launchfiles.shell import caveats

MOST_SECONDS = 10
MOST_BYTES = 1500 * 10**6
OURS = 'healthCheckTimeout: 900\nmodels:\n  "chat":\n    cmd: x\n    env:\n      - "A=1"\n'
SWAP = "macros: {a: &x '${b}', b: vllm}\nmodels:\n  chat:\n    cmd: ${a} serve m\n    env:\n    - B=1\n  b: {cmd: *x}\n"
PIECES = [
    *"'\"`$(){}[]<>|&;#\\\n\t =:-*!%~@?,\0\r\u00a0\u201c\u2013\ufdd0\u2028\u00b2\u0663",
    *("${", "$(", "$((", "<<E\n", "\\\n"),
    *("9" * 30, "- ", ": ", "&a ", "*a", "<<: ", "!!int ", "---\n", "```\n"),
    *(" if ", " eval ", " bash -c ", " null "),
]


class TooSlow(BaseException):
    pass


def list_samples():
    tests = (test for module in (test_scripts, test_formats) for test in vars(module).values())
    rows = (
        row for test in tests if callable(test) for mark in vars(test).get("pytestmark", ()) for row in mark.args[1]
    )
    texts = (text for row in rows for text in (row[:1] if isinstance(row, tuple) else [row]) if isinstance(text, str))
    scripts = [Writer(seed).script() for seed in range(30)]
    return [text for text in texts if 20 < len(text) < 2000] + scripts + [*test_formats.FILES.values(), SWAP] * 12


def damage_text(text, samples, draw):
    for _ in range(draw.choice((1, 1, 2, 4, 10))):
        start = draw.randrange(len(text) + 1)
        end = min(start + draw.choice((0, 1, 3, 10, 60)), len(text))
        other = draw.choice(samples)
        cut = draw.randrange(len(other))
        new = draw.choice(("", draw.choice(PIECES), draw.choice(PIECES), other[cut : cut + 40], text[start:end]))
        text = text[:start] + new * draw.choices((1, 3, 100, 20_000), (90, 6, 3, 1))[0] + text[end:]
    return text.encode(draw.choices(("utf-8", "utf-16", "cp1252"), (96, 2, 2))[0], errors="replace")


def import_file(path):
    file = reading.read_file(path, {"HOME": str(path.parent)}, path.parent)
    for source in file.sources[:20]:
        made = import_entry.build_entry(source, file.reading)
        [*map(file.redact_finding, caveats.list_findings(made.caveats)), *map(file.redact, made.lost)]


def merge_into_file(path):
    merge_config(path.read_text(errors="replace")[: 2**20], OURS, path)


def give_up(*_):
    raise TooSlow


def main(scratch, seconds=600, seed=0):
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, give_up)
    draw, samples, deadline = random.Random(seed), list_samples(), time.monotonic() + seconds
    count, refused, slowest, faults = 0, 0, 0.0, set()
    while time.monotonic() < deadline:
        path, data = scratch / draw.choice(("a.sh", "a.yaml", "a")), damage_text(draw.choice(samples), samples, draw)
        path.write_bytes(data)
        count += 1
        for work in (import_file, merge_into_file):
            started = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            try:
                work(path)
            except InputError:
                if work is import_file:
                    refused += 1
            except (Exception, TooSlow) as error:
                where = traceback.extract_tb(error.__traceback__)[-2 if isinstance(error, TooSlow) else -1]
                if (fault := f"{type(error).__name__} at {where.filename}:{where.lineno}") not in faults:
                    faults.add(fault)
                    Path(f"fuzz-{seed}-{count}").write_bytes(data)
                    print(f"fuzz-{seed}-{count}: {fault}", flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
            slowest = max(slowest, time.process_time() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"{count:,} inputs in {time.process_time():.0f} s of CPU time, {refused:,} refused, {len(faults)} faults")
    print(f"the slowest took {slowest:.1f} s, and the process at most {peak:.0f} MB")
    return int(bool(faults))


if __name__ == "__main__":
    with open_scratch() as folder:
        sys.exit(main(folder, *map(int, sys.argv[1:])))
