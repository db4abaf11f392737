"""Measures on a GPU what kept KV gains and costs, and checks that its answers are right. Exits 1 on a miss.

    python benchmarks/kept_kv.py --out FOLDER --model FOLDER [--env NAME=VALUE] [--flags='--a 1']

Three gateways serve the model side by side, with small pools: by the default plan, keeping KV in RAM, and keeping it
on disk. Their rates are taken in turn with that of plain `vllm serve`, on fresh pages of code to copy. Each is then
given long first turns, is unloaded and woken, and is timed on the second turns. The one on disk is also restarted, and
then has its weights changed, after which no block may be reused.

The model is linked into FOLDER with a config that allows the turns' length, so its text may be poor. Figures are
written to FOLDER/results.json as they come.
"""

import argparse
import json
import os
import random
import shlex
import shutil
import statistics
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import tomlkit
from against_plain_servers import Server, Side, free_port, stop_servers
from against_plain_work import deal_functions, write_copy

from sparkserve.bench import load, traffic
from sparkserve.bench.endpoint import Endpoint
from sparkserve.bench.sweep import Cell
from sparkserve.engines import routes
from sparkserve.library.cleanup.items import measure_folder

SOONER_GOAL, RATE_GOAL = 10, 0.98
DISK_BYTES = 20 * 2**30
ENTRIES = {
    "default": {"sleep_level": 2},
    "ram": {"sleep_level": 1, "workload": "chat", "draft": "off"},
    "disk": {"sleep_level": 2, "keep_kv": DISK_BYTES},
}
ANSWER_TOKENS = 24


def link_model(source, folder, context):
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    config["max_position_embeddings"] = max(config["max_position_embeddings"], context)
    (folder / "config.json").write_text(json.dumps(config))
    for path in source.iterdir():
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path)
    return str(folder)


def change_weights(folder):
    """Zero the attention's values in the smallest shard that has any. Its name and size stay as they were."""
    for path in sorted(Path(folder).glob("*.safetensors"), key=lambda each: each.stat().st_size):
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            spans = [each["data_offsets"] for name, each in json.loads(file.read(length)).items() if "v_proj" in name]
        if spans:
            break
    source = path.resolve()
    path.unlink()
    with Path(shutil.copyfile(source, path)).open("r+b") as file:
        for start, end in spans:
            file.seek(8 + length + start)
            file.write(bytes(end - start))


class Gateway:
    """A gateway with one entry. It has its own state, so that several start at once."""

    def __init__(self, name, given, flags, env):
        self.name, self.folder, self.port = name, given.out / name, free_port()
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, timeout=given.start_seconds)
        self.model = link_model(given.model, self.folder / "model", given.context)
        engine = {"engine_path": given.engine_path} if given.engine_path else {"engine": "vllm"}
        entry = {"model": self.model, "env": env, "args": flags} | engine | ENTRIES[name]
        (self.folder / "sparkserve.toml").write_text(tomlkit.dumps({"version": 1, "models": {name: entry}}))

    def run(self, *words):
        env = os.environ | {"XDG_STATE_HOME": str(self.folder / "state")}
        subprocess.run([sys.executable, "-m", "sparkserve", *words], cwd=self.folder, env=env, stdout=sys.stderr)

    def start(self):
        self.run("serve", "-d", "--port", str(self.port))
        self.ask("Hello", 1)

    def swap(self, order):
        """Unload or restart the engine, and return once it answers again."""
        self.http.post(f"/{order}", json={"model": self.name}).raise_for_status()
        self.ask("Hello", 1)

    def write_turns(self, seed, length):
        """A conversation's two prompts, as tokens. The second goes on from the first."""
        text = "\n\n".join(random.Random(seed).choices(list(traffic.list_functions()), k=length // 40))
        reply = self.http.post("/tokenize", json={"model": self.name, "prompt": f"# {seed}\n{text}"[: 2 * length]})
        tokens = reply.raise_for_status().json()["tokens"]
        tokens *= length // len(tokens) + 2
        return tokens[:length], tokens[: length + 48]

    def ask(self, prompt, tokens=ANSWER_TOKENS):
        body = {"model": self.name, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "logprobs": 1}
        request = self.http.build_request("POST", routes.COMPLETIONS, json=body)
        began, first, text, logprob, usage = time.perf_counter(), None, "", 0, {}
        for line in self.http.send(request, stream=True).raise_for_status().iter_lines():
            event = json.loads(line[6:]) if line.startswith("data: {") else {}
            usage = event.get("usage") or usage
            for choice in event.get("choices", ()):
                first, text = first or time.perf_counter() - began, text + choice["text"]
                logprob += sum((choice.get("logprobs") or {}).get("token_logprobs", ()))
        reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return {"seconds": round(first, 3), "reused": reused, "text": text, "logprob": round(logprob, 4)}

    def measure_sleep(self, first, second):
        """The answer to the second turn after a sleep, and before it, from the GPU's own cache."""
        self.ask(first, 1)
        before = self.ask(second)
        self.swap("unload")
        return self.ask(second) | {"tokens": len(second), "before": before}


def measure_rates(endpoints, streams, given):
    """The sides take turns, so that a drift in the machine's speed falls on all. The first round only warms up."""
    rates, functions = {name: [] for name in endpoints}, deal_functions("copy", streams)
    for repeat in range(1 + given.repeats):
        chance, tokens = random.Random(f"{streams} {repeat}"), given.output_tokens if repeat else 16
        sessions = [write_copy(chance, functions, given.output_tokens).shorten(tokens) for _ in range(streams)]
        for name, endpoint in endpoints.items():
            result = load.measure_rounds(endpoint, Cell(0, tokens, 0, streams), [sessions])
            rates[name] += [round(rate, 1) for rate in result.values("output_tok_s") if repeat]
    return rates


def measure_all(given, gateways, plain):
    """Yield each figure with its name."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(Gateway.start, gateways.values()))
    plain.wait_for_answer()
    urls = {"plain": plain.endpoint.url} | {name: f"http://127.0.0.1:{each.port}" for name, each in gateways.items()}
    endpoints = {name: Endpoint(url, name, route=routes.COMPLETIONS) for name, url in urls.items()}
    yield "ready", True
    for streams in given.streams:
        yield f"rates/{streams}", measure_rates(endpoints, streams, given)
    disk = gateways["disk"]
    conversations = [disk.write_turns(seed, length) for seed, length in enumerate(given.turns)]
    for name in reversed(gateways):
        yield f"sleep/{name}", [gateways[name].measure_sleep(*turns) for turns in conversations]
    yield "disk bytes", measure_folder(given.out / "cache" / "sparkserve" / "kv")[0]
    disk.swap("restart")
    yield "restart", disk.ask(conversations[-1][1])
    change_weights(disk.model)
    disk.swap("restart")
    yield "changed", disk.ask(conversations[-1][1])


def judge(results):
    """Yield each claim with whether it holds."""
    for key, rates in ((key, value) for key, value in results.items() if key.startswith("rates/")):
        for name in ENTRIES:
            ratio = statistics.median(rates[name]) / statistics.median(rates["plain"])
            yield f"{name}: {ratio:.3f} of plain's rate at {key[6:]} streams", ratio >= RATE_GOAL
    for name in ("ram", "disk"):
        for kept, computed in zip(results[f"sleep/{name}"], results["sleep/default"], strict=True):
            sooner = computed["seconds"] / kept["seconds"]
            yield f"{name}: a turn of {kept['tokens']:,} tokens begins {sooner:.1f} times sooner", sooner >= SOONER_GOAL
            yield f"{name}: it has the same text after a sleep", kept["text"] == kept["before"]["text"]
    restart, before = results["restart"], results["sleep/disk"][-1]["before"]
    yield "disk: it is held to its size", 0 < results["disk bytes"] <= DISK_BYTES
    yield "disk: blocks are reused after a restart", restart["reused"] > 0
    yield "disk: the same text after a restart", restart["text"] == before["text"]
    yield "disk: no block is reused with other weights", results["changed"]["reused"] == 0


def parse_arguments():
    def parse_counts(text):
        return [*map(int, text.split(","))]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, usual = parser.add_argument, "default: %(default)s"
    add("--out", type=lambda text: Path(text).absolute(), required=True)
    add("--model", type=lambda text: Path(text).absolute(), required=True, help="a dense model with real weights")
    add("--engine-path", help="default: the vLLM that sparkserve finds")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="for every side")
    add("--flags", type=shlex.split, default=[], help="for every side")
    add("--streams", type=parse_counts, default="1,16,64", help=usual)
    add("--turns", type=parse_counts, default="32768,32768,65536", help=f"the tokens of each conversation; {usual}")
    for name, default in {"pool-gib": 13, "repeats": 3, "output-tokens": 160, "start-seconds": 360}.items():
        add(f"--{name}", type=int, default=default, help=usual)
    given = parser.parse_args()
    given.context = max(given.turns) + 1024
    return given


def main():
    given, results, began = parse_arguments(), {}, time.monotonic()
    os.environ |= {"XDG_STATE_HOME": str(given.out / "state"), "XDG_CACHE_HOME": str(given.out / "cache")}
    env = dict(word.split("=", 1) for word in given.env)
    flags = [*given.flags, "--max-model-len", str(given.context), "--max-num-seqs", str(max(given.streams))]
    flags += ["--kv-cache-memory-bytes", str(given.pool_gib << 30), "--gpu-memory-utilization", "0.1"]
    flags += ["--enable-prompt-tokens-details"]
    gateways = {name: Gateway(name, given, flags, env) for name in ENTRIES}
    side = Side("plain", gateways["default"].model, None, flags, [], env, given.engine_path)
    plain = Server(side, *side.build_command(shares_gpu=False), given.out / "plain.log")
    try:
        for name, value in measure_all(given, gateways, plain):
            results[name] = value
            print(f"{time.monotonic() - began:4.0f} s  {name}  {value}", file=sys.stderr, flush=True)
            (given.out / "results.json").write_text(json.dumps(results, indent=1))
    finally:
        stop_servers([plain])
        for gateway in gateways.values():
            gateway.run("down", "--all")
        gateways["disk"].run("rm", "disk")
    claims = list(judge(results))
    print("\n".join(f"{'ok  ' if holds else 'MISS'}  {claim}" for claim, holds in claims))
    return not all(holds for _, holds in claims)


if __name__ == "__main__":
    sys.exit(main())
