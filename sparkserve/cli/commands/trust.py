import click
from msgspec import Struct

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.trust import ask_for_trust
from sparkserve.core.errors import InputError, suggest
from sparkserve.store import config, trust


class TrustReport(Struct):
    trusted: list[str]
    untrusted: list[str]


@click.command("trust")
@parameters.models
@parameters.yes
@parameters.as_json
def command(models: tuple[str, ...], yes: bool) -> Result[TrustReport]:
    """Show each entry with command, url or hosts that is new or has changed, and ask whether to trust it.

    Until then it is not served. A running gateway takes up the answer by itself.
    """
    found = config.load(parameters.find_project())
    if unknown := next((name for name in models if not found.find_entry(name)), None):
        message = f"{found.path} has no entry called {unknown}."
        raise InputError(message, suggest(unknown, found.models), code="no-such-model")
    agreed, named = ask_for_trust(found, models, yes=yes), {found.find_entry(name) for name in models}
    left = [key for key in trust.list_untrusted(found) if key in named or not models]
    lines = [f"Trusted {', '.join(agreed)}."] if agreed else [] if left else ["Nothing waits for a yes."]
    lines += [f"Not trusted: {', '.join(left)}. To agree with no question, add --yes."] if left else []
    return Result(TrustReport(agreed, left), [*map(output.sanitize, lines)], (), int(bool(left)))
