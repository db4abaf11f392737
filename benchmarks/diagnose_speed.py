"""Times `diagnose` on large logs with the cause at the end, and `doctor`. Exits 1 on a miss.

    python benchmarks/diagnose_speed.py [--megabytes 1000] [--engine-path PATH]

The logs are piped in, so they take no disk.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import time
from pathlib import Path

from scratch import open_scratch

SPARKSERVE = str(Path(sys.executable).with_name("sparkserve"))
CAUSE = b"\n(EngineCore pid=7) ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (512).\n"
LIMIT_MB, LIMIT_GROWTH, LIMIT_DOCTOR = 100, 13, 2
chance = random.Random(6)


def write_serving():
    """Lines as a busy server writes them: a few kinds, with ever new numbers and ids."""
    start = f"(APIServer pid=5) INFO 03-04 10:{chance.randrange(60):02}:00"
    return (
        f"{start} [logger.py:49] Received request chatcmpl-{chance.getrandbits(128):032x}\n"
        f"{start} [loggers.py:273] Engine 000: Avg generation throughput: {chance.random() * 900:.1f} tokens/s\n"
        f'(APIServer pid=5) INFO:     10.0.0.7:{chance.randrange(2**16)} - "POST /v1/completions HTTP/1.1" 200 OK\n'
    )


def write_never_alike():
    return f"INFO 03-04 10:00:00 [logger.py:49] prompt: {''.join(chance.choices(string.ascii_letters + '   ', k=90))}\n"


def write_one_line():
    return "x" * 200


def measure_diagnosis(write, megabytes):
    """CPU seconds, which leave out the wait for the pipe, and peak MB."""
    piece = "".join(write() for _ in range(20000)).encode()[: 10**6]
    process = subprocess.Popen([SPARKSERVE, "diagnose", "-", "--json"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with process.stdin, process.stdout:
        for _ in range(megabytes):
            process.stdin.write(piece)
        process.stdin.write(CAUSE)
        process.stdin.close()
        if json.load(process.stdout)["findings"][0]["code"] != "state-too-small":
            sys.exit("The cause was not found.")
    _, process.returncode, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--engine-path")
    args = parser.parse_args()
    missed = False
    for kind, write, megabytes in (
        ("serving", write_serving, args.megabytes),
        ("never alike", write_never_alike, args.megabytes // 20),
        ("one line", write_one_line, args.megabytes // 20),
    ):
        (tenth, _), (seconds, peak) = measure_diagnosis(write, megabytes // 10), measure_diagnosis(write, megabytes)
        print(f"{kind:12}{megabytes:5} MB {seconds:6.1f} s = {seconds / tenth:4.1f} x a tenth; {peak:.0f} MB")
        missed |= peak >= LIMIT_MB or seconds / tenth > LIMIT_GROWTH
    start = time.perf_counter()
    where = ["--engine-path", args.engine_path] if args.engine_path else []
    subprocess.run([SPARKSERVE, "doctor", *where], capture_output=True)
    print(f"doctor      {(seconds := time.perf_counter() - start):15.1f} s")
    return missed or seconds > LIMIT_DOCTOR


if __name__ == "__main__":
    with open_scratch():
        sys.exit(main())
