"""A program's own interface, forwarded on a port of its own."""

import asyncio
import contextlib

import aiohttp
import httpx

from support.commands import run
from support.engines import free_port, wait_for
from support.gateways import build_program


def open_interface(serve, **more):
    port = free_port()
    gateway = serve("--yes", art=build_program(interface_port=port), **more)
    pages = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def is_open():
        with contextlib.suppress(httpx.ConnectError):
            return pages.get("/", headers={"Origin": "http://elsewhere.example"})

    wait_for(is_open)
    return gateway, pages


def test_it_is_forwarded_whole_for_the_keys_that_may_use_it(serve):
    keys = {
        name: run("key", "add", name, "--json", *words).json["key"]
        for name, words in {"ann": ["--interface", "art"], "bob": []}.items()
    }
    gateway, pages = open_interface(serve)
    assert pages.get("/").status_code == 401
    assert pages.get("/", auth=("", keys["bob"])).status_code == 403
    reply = pages.put("/a%2Fb//c?x=%20", content=b"drawing", auth=("", keys["ann"]), headers={"Cookie": "own=1"})
    assert (reply.json()["path"], reply.json()["body"]) == ("/a%2Fb//c?x=%20", "drawing")
    assert reply.json()["headers"]["Cookie"] == "own=1"
    assert "Authorization" not in reply.json()["headers"]
    assert reply.cookies["session"] == "1"
    as_its_page = {"Origin": str(pages.base_url).rstrip("/")}
    assert gateway.http.get("/v1/models", auth=("", keys["ann"]), headers=as_its_page).status_code == 403


def test_websockets_pass_and_an_open_page_does_not_load_it_again(serve):
    gateway, pages = open_interface(serve, other=build_program(memory="1GiB"))

    async def talk():
        async with (
            aiohttp.ClientSession() as http,
            http.ws_connect(f"{pages.base_url}/ws", protocols=["chat"]) as socket,
        ):
            await socket.send_str("ab")
            await socket.send_bytes(b"\0" * 1_000_000)
            heard = await socket.receive_str(), len(await socket.receive_bytes())
            await socket.send_str("bye")
            return socket.protocol, *heard, (await socket.receive()).data

    assert asyncio.run(talk()) == ("chat", "abab", 2_000_000, 4001)
    gateway.ask("other")
    from_its_page = {"Referer": str(pages.base_url)}
    assert pages.get("/queue", headers=from_its_page).status_code == 503
    assert gateway.read_states() == {"art": "stopped", "other": "ready"}
    assert pages.get("/", headers=from_its_page | {"Accept": "text/html"}).status_code == 200
