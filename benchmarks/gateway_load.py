"""Measures the gateway's own speed and memory under load, over stand-in engines. Exits 1 on a miss.

    python benchmarks/gateway_load.py [--beside OTHER/bin/sparkserve]

With --beside, the rate and the first token are measured for both in turn, and this one must be no slower.
"""

import argparse
import asyncio
import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil
from scratch import open_scratch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import checkpoints, engines, gateways

OURS = Path(sys.executable).with_name("sparkserve")
CHAT = "/v1/chat/completions"
ROUNDS, REQUESTS, CLIENTS = 5, 3000, 16
STREAMS, BODIES, BODY_BYTES, ENTRIES = 2000, 100, 60_000_000, 200
MOST_MB, MOST_STATUS_SECONDS, MOST_COMMENT_SECONDS = 600, 0.5, 1


@contextlib.contextmanager
def serve(program, open_files=None):
    """Yields a gateway under the usual soft limit of 1,024 open files, and its process."""
    limit = (1024, open_files or resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    words = [program, "serve", "-d", "--json", "--port", str(engines.free_port())]
    started = subprocess.check_output(words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limit))
    try:
        gateway = gateways.Gateway.at(json.loads(started)["url"])
        gateway.ask("m0").raise_for_status()
        servers = json.loads(subprocess.check_output([program, "ps", "--json"]))["servers"]
        yield gateway, psutil.Process(next(each["pid"] for each in servers if each["is_gateway"]))
    finally:
        subprocess.run([program, "down"], check=True, capture_output=True)


async def measure_speed(url, process):
    """Returns requests a second, the gateway's CPU milliseconds for each, and the milliseconds to a first token."""

    async def keep_asking(count):
        for _ in range(count):
            async with http.post(CHAT, json=gateways.build_question("m0")) as reply:
                await reply.read()

    async def time_first_token():
        began = time.perf_counter()
        async with http.post(CHAT, json=gateways.build_question("m0", stream=True)) as reply:
            await reply.content.readline()
            seconds = time.perf_counter() - began
            await reply.read()
        return seconds

    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        first = statistics.median([await time_first_token() for _ in range(300)])
        began, used = time.perf_counter(), sum(process.cpu_times()[:2])
        await asyncio.gather(*(keep_asking(REQUESTS // CLIENTS) for _ in range(CLIENTS)))
        rate = REQUESTS / (time.perf_counter() - began)
    return rate, 1000 * (sum(process.cpu_times()[:2]) - used) / REQUESTS, 1000 * first


def compare_speed(programs):
    rounds = {program: [] for program in programs}
    for program in programs * ROUNDS:
        with serve(program) as (gateway, process):
            rounds[program].append(asyncio.run(measure_speed(gateway.url, process)))
    medians = [[statistics.median(column) for column in zip(*rows, strict=True)] for rows in rounds.values()]
    for program, (rate, cpu, first) in zip(programs, medians, strict=True):
        print(f"{program}: {rate:,.0f} requests a second, {cpu:.2f} ms of CPU each, first token in {first:.2f} ms")
    return medians[0][0] >= medians[-1][0] and medians[0][2] <= medians[-1][2]


def open_many_streams(open_files):
    with serve(OURS, open_files) as (gateway, _):
        outcomes = asyncio.run(gateways.open_streams(gateway.url, "m0", STREAMS, "slow:5"))
        state = gateway.read_states()["m0"]
        print(f"{STREAMS:,} streams, hard limit {open_files or 'as it is'}: {dict(outcomes)}; the model is {state}")
        return outcomes.keys() <= {"whole", "gateway-busy"} and gateway.ask("m0").is_success


async def offer_bodies(url):
    """Returns how the requests ended, and the longest that /status took meanwhile."""
    piece = b"1000," * 20_000

    async def send_tokens():
        yield b'{"model": "alias", "prompt": ['
        for _ in range(BODY_BYTES // len(piece)):
            yield piece
            await asyncio.sleep(0)
        yield b"1]}"

    async def offer():
        headers = {"Content-Length": str(BODY_BYTES + 33)}
        async with http.post("/v1/completions", data=send_tokens(), headers=headers) as reply:
            return reply.status

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        offers, longest = asyncio.gather(*(offer() for _ in range(BODIES))), 0
        while not offers.done():
            began = time.perf_counter()
            async with http.get("/status") as reply:
                await reply.read()
            longest = max(longest, time.perf_counter() - began)
            await asyncio.sleep(0.02)
        return Counter(await offers), longest


def send_large_bodies():
    with serve(OURS) as (gateway, process):
        statuses, seconds = asyncio.run(offer_bodies(gateway.url))
        peak_mb = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    print(f"{BODIES} bodies of 60 MB: {dict(statuses)}; {peak_mb:.0f} MB at most, and /status within {seconds:.2f} s")
    return peak_mb < MOST_MB and seconds < MOST_STATUS_SECONDS and statuses.keys() <= {200, 503}


def add_a_comment():
    with serve(OURS) as (_, process):
        (log,) = Path(os.environ["XDG_STATE_HOME"]).rglob("gateway*.log")
        began, used = time.perf_counter(), sum(process.cpu_times()[:2])
        with Path("sparkserve.toml").open("a") as file:
            file.write("# a comment\n")
        engines.wait_for(lambda: "is in force" in log.read_text())
        seconds, cpu = time.perf_counter() - began, sum(process.cpu_times()[:2]) - used
    print(f"A comment among {ENTRIES} entries is in force after {seconds:.2f} s, and costs {cpu:.2f} s of CPU")
    return seconds < MOST_COMMENT_SECONDS


def main(folder, beside):
    os.chdir(folder)
    os.environ["CHILD_REPORT"] = str(folder / "children.jsonl")
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    engine, model = gateways.make_sleepy_engine(folder / "engine"), checkpoints.write(folder / "tiny")
    gateways.write_config(engine, model, m0={"aliases": ["alias"]})
    met = [compare_speed([OURS, *beside]), open_many_streams(None), open_many_streams(1024), send_large_bodies()]
    gateways.write_config(engine, model, **{f"m{number}": {} for number in range(ENTRIES)})
    met.append(add_a_comment())
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    return not all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=lambda text: [Path(text).absolute()], default=[])
    arguments = parser.parse_args()
    with open_scratch() as scratch:
        sys.exit(main(scratch, arguments.beside))
