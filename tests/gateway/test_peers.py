"""Entries with `url`, in a real gateway."""

import contextlib
import http.server
import json
import ssl
import subprocess
import sys
import threading

import httpx
import pytest

from support.commands import run
from support.engines import free_port, wait_for
from support.gateways import ANY_SERVER, Gateway, build_program, read_events


@pytest.fixture
def start_peer():
    def is_up(url):
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(url, trust_env=False).is_success

    def start(label, port=None):
        port = port or free_port()
        process = stack.enter_context(subprocess.Popen([sys.executable, ANY_SERVER, str(port), label]))
        stack.callback(process.kill)
        wait_for(lambda: is_up(f"http://127.0.0.1:{port}"))
        return f"http://127.0.0.1:{port}"

    with contextlib.ExitStack() as stack:
        yield start


def list_names(gateway):
    return [each["id"] for each in gateway.http.get("/v1/models").json()["data"]]


def test_a_peer_gets_its_own_name_and_key_and_never_the_callers(serve, start_peer, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    monkeypatch.setenv("FAR", "theirs")
    url = start_peer("far")
    far = {"url": f"{url}/v1", "remote_name": "one", "key_variable": "FAR"}
    gateway = serve("--yes", far=far, open={"url": url}, unset={"url": url, "key_variable": "NOT_SET"})
    gateway.http.headers.update({"Authorization": "Bearer sesame", "X-Api-Key": "sesame", "Api-Key": "sesame"})
    reply = gateway.ask("far")
    assert json.loads(reply.json()["body"])["model"] == "one"
    assert reply.json()["headers"]["Authorization"] == "Bearer theirs"
    assert "set-cookie" not in reply.headers
    assert "sesame" not in str(gateway.ask("open").json()["headers"])
    assert "NOT_SET holds no key" in gateway.ask("unset").json()["error"]["message"]


def test_a_whole_peer_is_named_while_down_and_comes_back_by_itself(serve, start_peer):
    port = free_port()
    gateway = serve("--yes", box={"url": f"http://127.0.0.1:{port}", "all_models": True}, one={"model": "./missing"})
    reply = gateway.ask("box/one")
    assert reply.status_code == 502
    assert f"box cannot be used: http://127.0.0.1:{port}" in reply.json()["error"]["message"]
    start_peer("box", port)
    wait_for(lambda: list_names(gateway))
    assert list_names(gateway) == ["box/one", "box/org/two", "org/two"]  # `one` is ours, though it is at fault
    assert json.loads(gateway.ask("box/org/two").json()["body"])["model"] == "org/two"
    assert "box answers" in run("logs", "box").out


def test_urls_are_tried_in_order_and_only_before_the_answer_begins(serve, start_peer):
    gateway = serve("--yes", far={"url": [f"http://127.0.0.1:{free_port()}", start_peer("b"), start_peer("c")]})
    assert gateway.ask("far").json()["label"] == "b"
    assert read_events(gateway.ask("far", stream=True).text) == [{"label": "b"}]
    waited = gateway.ask("far", "b fails", stream=True).text
    assert waited.startswith(": b is loading")
    assert read_events(waited) == [{"label": "c"}]
    first, last = read_events(gateway.ask("far", "b dies", stream=True).text)
    assert (first["label"], last["error"]["code"]) == ("b", "peer-down")


def test_an_unknown_server_is_not_trusted_to_stay_connected_after_a_stream(serve, start_peer):
    gateway = serve("--yes", far={"url": start_peer("far")}, near=build_program("near", memory="1GiB"))
    for name in ("far", "near"):
        assert gateway.ask(name, stream=True).headers["X-Told-Connection"] == "close"
        assert "Connection" not in gateway.ask(name).json()["headers"]


def test_a_loop_is_refused(configure):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    configure(a={"url": url, "remote_name": "b"}, b={"url": url, "remote_name": "a"})
    reply = Gateway.start("--yes", "--port", port).ask("a")
    assert (reply.status_code, reply.json()["error"]["code"]) == (508, "peer-loop")


def test_a_certificate_that_nobody_signed_is_refused(serve):
    making = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
    subprocess.run(making.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        reply = serve("--yes", far={"url": f"https://127.0.0.1:{server.server_port}"}).ask("far")
        server.shutdown()
    assert "certificate that is not trusted" in reply.json()["error"]["message"]
