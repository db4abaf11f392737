"""Measures what keys and usage cost the gateway, `usage` over a million rows, and a request beside a flood.

    python benchmarks/team.py [--rounds N]

The engines are stand-ins. The gateway is compared with itself with no key and no recording. Exits 1 on a miss.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import psutil
from scratch import open_scratch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from sparkserve.store import gateway_keys, servers, usage
from support import checkpoints, engines, gateways

OURS = [Path(sys.executable).with_name("sparkserve")]
# No option turns the recording off, so it is taken out here.
UNRECORDED = [
    sys.executable,
    "-c",
    "from sparkserve import cli\n"
    "from sparkserve.gateway.usage import meter, recorder\n"
    "meter.RequestMeter.ask_for_usage = meter.RequestMeter.take_piece = lambda self, given, _: given\n"
    "meter.RequestMeter.finish = recorder.Recorder.record = lambda *_: None\n"
    "cli.main()",
]
CHAT = "/v1/chat/completions"
REQUESTS, CLIENTS, ROWS, FLOOD, SEATS = 3200, 16, 1_000_000, 200, 4
MOST_COST, MOST_USAGE_SECONDS = 0.1, 1


@contextlib.contextmanager
def serve(program, key=None):
    """Yields a gateway whose model is loaded, as the holder of the key reaches it."""
    port = engines.free_port()
    subprocess.run([*program, "serve", "-d", "--port", str(port)], check=True, capture_output=True)
    try:
        gateway = gateways.Gateway.at(f"http://127.0.0.1:{port}").using(key or "none")
        gateway.ask("m").raise_for_status()
        yield gateway
    finally:
        subprocess.run([*OURS, "down"], check=True, capture_output=True)


def open_session(url, key):
    headers, connector = {"Authorization": f"Bearer {key}"}, aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(url, headers=headers, connector=connector, raise_for_status=True)


async def ask(http, user="", **more):
    async with http.post(CHAT, json=gateways.build_question("m", user, **more)) as reply:
        await reply.read()


async def measure_speed(url, key):
    """Returns requests a second, half of them streams, and the gateway's CPU milliseconds for each."""

    async def keep_asking(stream):
        for _ in range(REQUESTS // CLIENTS):
            await ask(http, stream=stream)

    process = psutil.Process(servers.find_gateway().pid)
    async with open_session(url, key) as http:
        began, used = time.perf_counter(), sum(process.cpu_times()[:2])
        await asyncio.gather(*(keep_asking(bool(number % 2)) for number in range(CLIENTS)))
        return REQUESTS / (time.perf_counter() - began), 1000 * (sum(process.cpu_times()[:2]) - used) / REQUESTS


def compare_speed(count):
    rounds = {"without keys and usage": [], "with them": []}
    for _ in range(count):
        for rows, program in zip(rounds.values(), (UNRECORDED, OURS), strict=True):
            key = gateways.add_key("ann") if program is OURS else None
            with serve(program, key) as gateway:
                rows.append(asyncio.run(measure_speed(gateway.url, key)))
        gateway_keys.locate_file().unlink()
    medians = [[statistics.median(column) for column in zip(*rows, strict=True)] for rows in rounds.values()]
    for name, (rate, cpu) in zip(rounds, medians, strict=True):
        print(f"{name}: {rate:,.0f} requests a second, {cpu:.2f} ms of the gateway's CPU each")
    print(f"Keys and usage cost {(cost := 1 - medians[1][0] / medians[0][0]):.1%} of the requests a second")
    return cost <= MOST_COST


async def ask_beside_flood(url, keys):
    """Returns how many of a flood's requests waited, and how many of them were admitted before another key's."""

    async def count_waiting():
        async with watcher.get("/status") as reply:
            return (await reply.json())["models"][0]["queued"]

    async with open_session(url, keys[0]) as one, open_session(url, keys[1]) as watcher:
        flood = [asyncio.create_task(ask(one, f"slow:{3 + number % SEATS}")) for number in range(FLOOD + SEATS)]
        async with asyncio.timeout(10):
            while (before := await count_waiting()) < FLOOD:
                await asyncio.sleep(0.01)
        await ask(watcher, "slow:0.2")
        for task in flood:
            task.cancel()
        await asyncio.sleep(1)
    rows = usage.list_recent(FLOOD + SEATS + 1)
    own = next(row for row in rows if row.key == "other")
    admitted = [row.time + row.wait_seconds for row in rows if row.key == "flood" and row.seconds is not None]
    return before, sum(own.time < at < own.time + own.wait_seconds for at in admitted)


def overtake_flood():
    keys = gateways.add_key("flood"), gateways.add_key("other", admin=True)
    with serve(OURS, keys[0]) as gateway:
        waiting, ahead = asyncio.run(ask_beside_flood(gateway.url, keys))
    print(f"With {waiting} requests of one key waiting, {ahead} of them went before another key's")
    return ahead == 0


def time_usage():
    """Times each grouping over a year of 20 keys and 10 models, in which every key uses every model every day."""
    usage.locate_file().unlink()
    start, step = time.time() - 365 * 86400, 365 * 86400 / ROWS
    for first in range(0, ROWS, 50_000):
        usage.append_rows(
            [
                usage.RequestRow(
                    start + n * step, f"key{n % 20}", f"m{n // 20 % 10}", CHAT, 200, 900, 9, 99, *[0.5] * 5
                )
                for n in range(first, first + 50_000)
            ]
        )
    seconds = {}
    for by in ("key", "model", "day"):
        began = time.perf_counter()
        subprocess.run([*OURS, "usage", "--by", by], check=True, capture_output=True)
        seconds[by] = round(time.perf_counter() - began, 2)
    print(f"usage over {ROWS:,} rows ({usage.locate_file().stat().st_size / 1e6:.0f} MB), in seconds: {seconds}")
    return max(seconds.values()) < MOST_USAGE_SECONDS


def main(folder, rounds):
    os.chdir(folder)
    os.environ["CHILD_REPORT"] = str(folder / "children.jsonl")
    engine, model = gateways.make_sleepy_engine(folder / "engine"), checkpoints.write(folder / "tiny")
    gateways.write_config(engine, model, m={})
    met = [compare_speed(rounds)]
    gateways.write_config(engine, model, m={"args": ["--max-num-seqs", str(SEATS)]})
    met += [overtake_flood(), time_usage()]
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    return not all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with open_scratch() as scratch:
        sys.exit(main(scratch, arguments.rounds))
