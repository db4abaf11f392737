"""Shows the entries that need a yes, and asks for it."""

import json
from collections.abc import Iterator, Sequence

from sparkserve.cli import output
from sparkserve.library.additions import hide_secrets
from sparkserve.store import trust
from sparkserve.store.config import ConfigFile


def ask_for_trust(found: ConfigFile, names: Sequence[str], *, yes: bool) -> list[str]:
    """Show each untrusted entry among the named, or among all. Return the keys of those that get a yes."""
    agreed, named = [], {found.find_entry(name) for name in names}
    for key in (key for key in trust.list_untrusted(found) if key in named or not names):
        output.print_progress(*map(output.sanitize, _format_entry(found, key)))
        if yes or (output.can_ask() and output.confirm(f"Trust {key}?")):
            trust.grant(found.path, {key: found.models[key]})
            agreed.append(key)
    return agreed


def _format_entry(found: ConfigFile, key: str) -> Iterator[str]:
    """Yield an entry in ASCII. A mask could hide what it runs, so keys are masked only where this may reach a log."""
    yield f"{json.dumps(key)} in {found.path} {trust.describe_act(found.models[key])}:"
    for name, value in found.models[key].items():
        yield f"  {name} = {json.dumps(value if output.can_ask() else hide_secrets(name, value))}"
