"""Emits a Compose file."""

import re

from sparkserve.catalog import templates
from sparkserve.emit import quoting
from sparkserve.emit.job import Job, Server, Variable
from sparkserve.engines import routes

CONTAINER = "docker"
GUARD = False

# Not every image with Python has curl. The certificate is for another name, and no proxy is wanted.
_CURL_HEALTH = ("curl", "-fsSk", "--noproxy", "*")
_PYTHON_HEALTH = (
    "import ssl, sys, urllib.request as r; "
    "r.build_opener(r.ProxyHandler({}), r.HTTPSHandler(context=ssl._create_unverified_context())).open(sys.argv[1])"
)


def emit(job: Job) -> dict[str, str]:
    filters = {"quoted": _quote_value, "comment": quoting.format_comment}
    health = {server.name: _build_health_check(server) for server in job.servers}
    commands = {
        server.name: quoting.lay_out_rows(server.container.command, lambda word: f"{_quote_value(word)},")
        for server in job.servers
        if server.container
    }
    return {"compose.yaml": templates.render("compose.yaml", filters, job=job, health=health, commands=commands)}


def _build_health_check(server: Server) -> list[str]:
    """Return the health check's command.

    It runs inside the container, so it asks loopback whatever the published address is.
    """
    url = re.sub(r"//.*:(\d+)$", rf"//127.0.0.1:\1{routes.HEALTH}", server.url)
    assert server.container
    return ["CMD", *(("python3", "-c", _PYTHON_HEALTH) if server.container.has_python else _CURL_HEALTH), url]


def _quote_value(text: str) -> str:
    """Quote a value for YAML and escape its $, since Compose expands variables in every value."""
    return quoting.quote_for_yaml(text.replace("}", ":?}") if isinstance(text, Variable) else text.replace("$", "$$"))
