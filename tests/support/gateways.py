"""A real gateway in a process of its own, over stand-in engines on a GPU that is only described."""

import asyncio
import http.client
import json
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import httpx
import tomlkit

from sparkserve.store import gateway_keys
from support import commands, engines

ANY_SERVER = Path(__file__).with_name("any_server.py")


def make_sleepy_engine(folder):
    engines.environment(folder, version="0.35.0")
    source = Path(__file__).with_name("sleepy_server.py").read_text()
    (folder / "bin" / "vllm").write_text(f"#!{folder}/bin/python\n{source}")
    return folder


def write_config(engine, folder, **entries):
    """Unless an entry says otherwise, it takes over half of the GPU."""
    defaults = {"hardware": "h100", "engine_path": str(engine), "memory": "45GiB"}
    models = {
        name: entry if entry.keys() & {"command", "url"} else {"model": str(folder), **entry}
        for name, entry in entries.items()
    }
    Path("sparkserve.toml").write_text(tomlkit.dumps({"version": 1, "defaults": defaults, "models": models}))


def add_key(name, **limits):
    return gateway_keys.add_key(gateway_keys.Key(name=name, created=time.time(), **limits))


def build_program(label="any", **more):
    return {"command": [sys.executable, str(ANY_SERVER), "{port}", label], **more}


def build_question(model, user="", **more):
    return {"model": model, "user": user, "messages": [{"role": "user", "content": "A private question"}], **more}


@dataclass
class Gateway:
    url: str
    http: httpx.Client

    @classmethod
    def start(cls, *words, **options):
        result = commands.run("serve", "-d", "--json", "--port", engines.free_port(), *words, **options)
        assert result.code == 0, result.err
        return cls.at(result.json["url"])

    @classmethod
    def at(cls, url):
        return cls(url, httpx.Client(base_url=url, trust_env=False, timeout=90))

    def using(self, key):
        """Gives the same gateway as the holder of this key reaches it."""
        other = self.at(self.url)
        other.http.headers["Authorization"] = f"Bearer {key}"
        return other

    def ask(self, model, user="", route="/v1/chat/completions", **more):
        return self.http.post(route, json=build_question(model, user, **more))

    def read_status(self):
        return self.http.get("/status").json()

    def read_states(self):
        return {model["name"]: model["state"] for model in self.read_status()["models"]}


def read_events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


async def open_streams(url, model, count, user):
    """Sends that many streaming requests at once, and counts how each ended: "whole", or the code of its refusal."""

    async def stream(session):
        async with session.post(f"{url}/v1/chat/completions", json=build_question(model, user, stream=True)) as reply:
            text = await reply.text()
        return "whole" if text.endswith("[DONE]\n\n") else json.loads(text.rpartition("data: ")[2])["error"]["code"]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return Counter(await asyncio.gather(*(stream(session) for _ in range(count))))


def send_without_reading(url, model, user):
    """Gives the connection of a streaming request, from which nothing has been read."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=90)
    connection.request("POST", "/v1/chat/completions", json.dumps(build_question(model, user, stream=True)))
    return connection
