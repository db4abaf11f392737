"""A client's settings, as a script for a shell or as the file to paste."""

import shlex
from collections.abc import Iterator, Sequence

from sparkserve.cli import output
from sparkserve.clients.agents import NO_KEY, Agent, Setup
from sparkserve.clients.connection import Connection
from sparkserve.core.command import HIDDEN
from sparkserve.core.finding import Finding
from sparkserve.runtime import api_key


def show_setup(client: Agent, connection: Connection, setup: Setup, findings: Sequence[Finding]) -> None:
    """Findings go to standard error, so that the text can be run or saved as it is."""
    findings = [*findings, *_explain_unstarted(connection)]
    if not output.wants_json():
        output.print_progress(*output.format_findings(findings))
    fields = {
        "client": client.name,
        "url": connection.url,
        "served_name": connection.model,
        "context": connection.context,
        "running": not connection.unstarted,
        "argv": setup.argv,
        "env": {**setup.env, **dict.fromkeys(setup.key_variables, HIDDEN if connection.key else NO_KEY)},
        "unset": setup.unset,
        "file": setup.file,
        "findings": [finding.as_json() for finding in findings],
    }
    output.print_result(fields, map(output.sanitize, _format_setup(client, connection, setup)))


def _format_setup(client: Agent, connection: Connection, setup: Setup) -> Iterator[str]:
    yield from (f"# {line}" for line in f"{client.title}, for {connection.name}.\n{client.note}".splitlines())
    if setup.unset:
        yield shlex.join(["unset", *setup.unset])
    yield from (f"export {name}={shlex.quote(value)}" for name, value in setup.env.items())
    key = f'"${api_key.name_variable(connection.key)}"' if connection.key else NO_KEY
    yield from (f"export {name}={key}" for name in setup.key_variables)
    if setup.argv:
        yield shlex.join(setup.argv)
    elif setup.file:
        import yaml

        yield yaml.safe_dump(setup.file, sort_keys=False, allow_unicode=True).rstrip()


def _explain_unstarted(connection: Connection) -> Iterator[Finding]:
    if connection.unstarted:
        model, origin = connection.unstarted
        port = connection.url.rpartition(":")[2]
        words = ["sparkserve", "up", *origin.models, "-d", "--workload", str(model.options.workload), "--port", port]
        message = f"{connection.name} is not running, so these settings are for its plan."
        more = ", and the options that you gave here" if origin.values.keys() - {"workload", "port"} else ""
        yield Finding("note", "not-running", message, f"Start it with: {shlex.join(words)}{more}")
        yield from (finding for finding in model.plan.findings if finding.level == "error")
