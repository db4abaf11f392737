import click

from sparkserve.cli import parameters
from sparkserve.cli.views.servers import show_servers
from sparkserve.runtime import checkup


@click.command("ps")
@parameters.as_json
def command() -> None:
    """List the servers that sparkserve is running, and say which have died or have settings that are out of date."""
    checked, findings = checkup.check_servers()
    outdated = {}
    if checked:
        from sparkserve.resolve import origins  # with no server, the planner need not load

        outdated = {each.server.name: found for each in checked if (found := origins.check_server(each.server))}
    show_servers(checked, outdated, findings)
