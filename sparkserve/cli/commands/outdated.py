from typing import Any

import click

from sparkserve.cli import options, several, update_view
from sparkserve.resolve import subjects, updates
from sparkserve.store import pins


@click.command("outdated")
@options.models
@options.planning
@options.as_json
def command(models: tuple[str, ...], **values: Any) -> int:
    """Say whether each MODEL has moved upstream, by how much, and whether it would still fit.

    By default, every entry and every pin. Only headers are fetched, and nothing is changed.
    """
    chosen = subjects.chosen(models, values, pins.movable(pins.lock_path()) + pins.movable(pins.remembered_path()))
    return several.run(chosen, lambda subject: update_view.report(updates.moving(subject, values)))
