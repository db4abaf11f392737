import click

from sparkserve.cli import output, parameters
from sparkserve.runtime import supervisor


@click.command("down")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Stop every server.")
@parameters.as_json
def command(names: tuple[str, ...], everything: bool) -> None:
    """Stop a server and all of its processes. With one running, NAME may be left out."""
    targets, dead = supervisor.stop_named(names, everything=everything)
    stopped = [server.name for server in targets]
    lines = [*(f"Stopped {name}." for name in stopped), *(f"{name} had died already." for name in dead)]
    output.print_result({"stopped": stopped, "dead": dead}, map(output.sanitize, lines or ["No server is running."]))
