"""Reaching the gateway from elsewhere: by its URL, over TLS, and from another site's page."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from sparkserve.gateway.listener import is_own_address
from support import commands
from support.gateways import Gateway, add_key, build_question

CHAT = "/v1/chat/completions"
SITE = "https://chat.example.com"


def add_serve_table(**values):
    with Path("sparkserve.toml").open("a") as file:
        file.write("\n[serve]\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items()))


@pytest.fixture
def agent(tmp_path, monkeypatch):
    """Puts a `claude` on PATH that prints its variables."""
    (program := tmp_path / "bin" / "claude").parent.mkdir(exist_ok=True)
    program.write_text(f"#!{sys.executable}\nimport json, os; print(json.dumps(dict(os.environ)))")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    return lambda *words: json.loads(commands.run("launch", "claude", *words).out)


def ask_who(gateway, variables):
    caller = Gateway.at(gateway.url.replace("https", "http")).using(variables["ANTHROPIC_AUTH_TOKEN"])
    who = caller.http.get("/whoami").json()
    return who["name"], who["admin"]


def test_an_agent_never_gets_an_admins_key(serve, agent, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    gateway = serve(a={})
    local, remote = agent("a"), agent("--url", gateway.url)
    assert "sesame" not in json.dumps([local, remote])
    assert [ask_who(gateway, each) for each in (local, remote)] == [("owner", False), ("SPARKSERVE_API_KEY", False)]
    assert '"$(sparkserve key agent)"' in commands.run("launch", "claude", "a", "--print").out


def test_the_owner_and_a_teammate_over_tls(configure, agent, tmp_path, monkeypatch, cli):
    secret, trusted = add_key("ann"), Path("spark.crt").absolute()
    making = "openssl req -x509 -newkey rsa:2048 -nodes -keyout spark.key -out spark.crt -subj /CN=localhost"
    subprocess.run([*making.split(), "-addext", "subjectAltName=DNS:localhost"], check=True, capture_output=True)
    configure(a={"aliases": ["gpt-4"]})
    add_serve_table(tls_certificate="spark.crt", tls_key="spark.key")
    gateway = Gateway.start()
    assert gateway.url.startswith("https://")
    port = httpx.URL(gateway.url).port
    with socket.create_connection(("127.0.0.1", port)) as silent:
        silent.send(b"\x16")  # a handshake that never ends holds up nobody
        assert cli("restart", "a").code == 0
    variables = agent("a")
    assert (variables["ANTHROPIC_BASE_URL"], ask_who(gateway, variables)) == (
        f"http://127.0.0.1:{port}",
        ("owner", False),
    )

    (laptop := tmp_path / "laptop").mkdir()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(laptop)
        elsewhere.setenv("XDG_STATE_HOME", str(laptop))
        words = "chat", "--url", f"https://localhost:{port}/v1", "Say hello"
        assert "SSL_CERT_FILE" in commands.run(*words).err
        elsewhere.setenv("SSL_CERT_FILE", str(trusted))
        assert "needs a valid key" in commands.run(*words).err
        elsewhere.setenv("SPARKSERVE_API_KEY", secret)
        assert "Paris" in commands.run(*words).out


def test_only_this_machine_may_do_without_tls():
    own = ("192.0.2.1", 8000)
    assert [is_own_address((peer, 1), own) for peer in ("192.0.2.1", "::1", "192.0.2.2")] == [True, True, False]


@pytest.mark.parametrize("table", [{"tls_certificate": "none.pem"}, {"tls_key": "a.pem"}, {"origins": ["*"]}])
def test_a_bad_serve_table_opens_no_port(configure, cli, table):
    configure(a={})
    add_serve_table(**table)
    assert cli("serve").code == 2


def test_a_listed_sites_page_may_use_the_models_but_not_manage(configure):
    configure(a={})
    add_serve_table(origins=[SITE])
    gateway, asking = Gateway.start(), {"Access-Control-Request-Headers": "authorization"}
    for is_closed in (False, True):
        caller = gateway.using(add_key("ann")) if is_closed else gateway
        allowed = gateway.http.options(CHAT, headers=asking | {"Origin": SITE}).headers
        assert (allowed["Access-Control-Allow-Origin"], allowed["Access-Control-Allow-Headers"]) == (
            SITE,
            "authorization",
        )
        assert gateway.http.options(CHAT, headers=asking | {"Origin": "https://other.example"}).status_code == 403
        stream = caller.http.post(CHAT, json=build_question("a", stream=True), headers={"Origin": SITE})
        assert (stream.status_code, stream.headers["Access-Control-Allow-Origin"]) == (200, SITE)
        assert caller.http.post("/unload", json={"model": "a"}, headers={"Origin": SITE}).status_code == 403
