"""Shows a client's settings, as a script for a shell or as the file to paste."""

import shlex
from collections.abc import Iterator, Sequence

from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.clients.agents import NO_KEY, Agent, Setup
from sparkserve.clients.connection import Connection
from sparkserve.core.command import HIDDEN
from sparkserve.core.finding import Finding
from sparkserve.runtime import api_key
from sparkserve.store import gateway_keys


class SetupReport(Struct):
    client: str
    url: str
    served_name: str
    context: int | None
    running: bool
    argv: Sequence[str]
    env: dict[str, str]
    unset: Sequence[str]
    file: object
    findings: Sequence[Finding]


def describe_setup(
    client: Agent, connection: Connection, setup: Setup, findings: Sequence[Finding]
) -> Result[SetupReport]:
    findings = [*findings, *_explain_unstarted(connection)]
    env = {**setup.env, **dict.fromkeys(setup.key_variables, HIDDEN if connection.key else NO_KEY)}
    server = connection.url, connection.model, connection.context, not connection.unstarted
    report = SetupReport(client.name, *server, setup.argv, env, setup.unset, setup.file, findings)
    return Result(report, map(output.sanitize, _format_setup(client, connection, setup)), aside=findings)


def _format_setup(client: Agent, connection: Connection, setup: Setup) -> Iterator[str]:
    yield from (f"# {line}" for line in f"{client.title}, for {connection.name}.\n{client.note}".splitlines())
    if setup.unset:
        yield shlex.join(["unset", *setup.unset])
    yield from (f"export {name}={shlex.quote(value)}" for name, value in setup.env.items())
    key = _spell_key(connection.key)
    yield from (f"export {name}={key}" for name in setup.key_variables)
    if setup.argv:
        yield shlex.join(setup.argv)
    elif setup.file:
        import yaml

        yield yaml.safe_dump(setup.file, sort_keys=False, allow_unicode=True).rstrip()


def _spell_key(key: str | None) -> str:
    """Return the words of a shell that stand for a key, which is never shown."""
    if not key:
        return NO_KEY
    is_derived = key.startswith(gateway_keys.AGENT_PREFIX) and key != api_key.read_from_environment()
    return '"$(sparkserve key agent)"' if is_derived else f'"${api_key.name_variable(key)}"'


def _explain_unstarted(connection: Connection) -> Iterator[Finding]:
    if connection.unstarted:
        model, origin = connection.unstarted
        port = connection.url.rpartition(":")[2]
        words = ["sparkserve", "up", *origin.models, "-d", "--workload", str(model.options.workload), "--port", port]
        message = f"{connection.name} is not running, so these settings are for its plan."
        more = ", and the options that you gave here" if origin.values.keys() - {"workload", "port"} else ""
        yield Finding("note", "not-running", message, f"Start it with: {shlex.join(words)}{more}")
        yield from (finding for finding in model.plan.findings if finding.level == "error")
