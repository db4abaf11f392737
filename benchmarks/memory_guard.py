"""Times the memory guard against a real child that fills memory as fast as it can. Exits 1 on a miss.

    python benchmarks/memory_guard.py [--runs 20]

The floor is 2 GiB under what is available, and the child stops by itself at 5 GiB. It notes the time and reads the
host's memory after every 8 MiB, so the result is from the last moment that it saw memory above the floor to the last
moment that it ran. That can only overstate the delay, but for the last 8 MiB. A run is void, and is repeated, if other
programs move so much memory that the floor is reached before the child begins, or never.
"""

import argparse
import contextlib
import itertools
import json
import mmap
import os
import statistics
import struct
import sys
import time
from pathlib import Path

import psutil
from scratch import open_scratch

from sparkserve.store import servers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from sparkserve.core.units import GIB, MIB
from sparkserve.runtime.keeper import memory_guard
from support import checkpoints, engines
from support.commands import run

LIMIT_MS, LIMIT_CPU = 100, 0.01
ROOM, MOST, STEP = 2 * GIB, 5 * GIB, 8 * MIB
NOTES = struct.Struct("ddd?")  # when it began, was last above the floor, and last ran; and whether it is below


def fill_memory(notes_path, floor):
    with notes_path.open("r+b") as file, mmap.mmap(file.fileno(), NOTES.size) as notes:
        began = above = time.monotonic()
        held = []
        while True:
            if len(held) < MOST // STEP:
                held.append(mmap.mmap(-1, STEP, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE))
            else:  # it lives on, so that a guard that is late is seen to be
                time.sleep(0.001)
            now, is_below = time.monotonic(), memory_guard.measure_memory()[0] <= floor
            above = above if is_below else now
            NOTES.pack_into(notes, 0, began, above, time.monotonic(), is_below)


def start_server(scratch, floor, **variables):
    words = ("-d", "--json", "--engine-path", scratch / "vllm", "--port", engines.free_port(), "--min-free", floor)
    result = run("up", scratch / "tiny", *words, env=os.environ | variables)
    if result.code:
        sys.exit(result.err)
    return result.json


def measure_delay(scratch):
    """Milliseconds from the floor to the child's last moment, and the GiB a second that it filled."""
    notes, go = scratch / "notes", scratch / "go"
    notes.write_bytes(bytes(NOTES.size))
    go.unlink(missing_ok=True)
    floor = memory_guard.measure_memory()[0] - ROOM
    hog = [sys.executable, __file__, "--hog", str(notes), str(floor)]
    server = start_server(scratch, floor, CHILD_WORKER=json.dumps(hog))
    try:
        time.sleep(1)  # the guard is at its calmest
        go.touch()
        with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            psutil.Process(server["pid"]).wait(10)
    finally:
        run("down")
    began, above, last, is_below = NOTES.unpack(notes.read_bytes())
    ending = json.loads(servers.locate_ending(Path(server["log"])).read_text())
    if above == began or not (is_below or ending["ended"] == "guard"):
        return None
    return 1000 * (last - above), ROOM / GIB / (above - began)


def measure_idle_share(scratch, room, seconds=15):
    keeper = psutil.Process(start_server(scratch, memory_guard.measure_memory()[0] - room)["pid"]).parent()

    def read_nanoseconds():
        return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{keeper.pid}/task").glob("*/schedstat"))

    try:
        before = read_nanoseconds()
        time.sleep(seconds)
        return (read_nanoseconds() - before) / 1e9 / seconds
    finally:
        run("down")


def main(scratch, runs):
    if memory_guard.measure_memory()[0] < MOST + 3 * GIB:
        sys.exit("This needs 8 GiB of available memory.")
    os.environ |= {"CHILD_REPORT": os.devnull, "CUDA_VISIBLE_DEVICES": ""}
    checkpoints.write(scratch / "tiny")
    engines.environment(scratch / "vllm")
    tries = ((number, measure_delay(scratch)) for number in range(1, 2 * runs + 1))
    valid = list(itertools.islice(((number, *result) for number, result in tries if result), runs))
    if len(valid) < runs:
        sys.exit("Other programs move too much memory for this to be measured.")
    numbers, delays, rates = zip(*valid, strict=True)
    print(f"the child filled {statistics.median(rates):.1f} GiB/s; {numbers[-1] - runs} runs were void")
    print(f"stopped after {statistics.median(delays):.0f} ms in the median, and {max(delays):.0f} ms at worst")
    print(f"{sum(each <= LIMIT_MS for each in delays)} of {runs} within {LIMIT_MS} ms")
    share = measure_idle_share(scratch, 3 * GIB)
    print(f"3 GiB above the floor, where it looks most often, the keeper takes {share:.2%} of a core")
    return max(delays) > LIMIT_MS or share >= LIMIT_CPU


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--hog", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.hog:
        engines.wait_for(Path(args.hog[0]).with_name("go").exists)
        fill_memory(Path(args.hog[0]), int(args.hog[1]))
    with open_scratch() as folder:
        sys.exit(main(folder, args.runs))
