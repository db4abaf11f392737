from typing import Any

import click

from sparkserve.cli import completion, options, output, plan_view, several, update_view
from sparkserve.cli.several import Report
from sparkserve.core.finding import Finding
from sparkserve.resolve import entries, subjects, updates
from sparkserve.resolve.subjects import Subject
from sparkserve.store import pins


@click.command("pin")
@click.argument("models", nargs=-1, metavar="[MODEL[@COMMIT]]...", shell_complete=completion.models)
@click.option("--update", is_flag=True, help="Move pins to what the Hub has now, or to COMMIT.")
@options.force
@options.planning
@options.as_json
def command(models: tuple[str, ...], update: bool, force: bool, **values: Any) -> int:
    """Write the commit and files of each MODEL and its draft to sparkserve.lock. By default, of every entry.

    A pin moves only with --update, which shows what changed and refuses a revision that does not fit.
    """
    locked = pins.movable(pins.lock_path())
    pinned = [] if entries.names() else locked or pins.movable(pins.remembered_path())

    def pin(subject: Subject) -> Report:
        made = updates.moving(subject, values) if update else updates.staying(subject)
        report = update_view.report(made)
        if not (made.is_safe or force):
            message = f"The new revision of {subject.name} does not fit or would not work, so the pin stays."
            fix = "To judge it for another machine, add --hardware. To move it all the same, add --force."
            findings = [Finding("error", "does-not-fit", message, fix), *report.findings]
            return Report(report.fields | {"path": None}, report.lines, findings, plan_view.EXIT_CODES["no"])
        path = updates.save(made, move=update)
        lines = [output.plain(f"Pinned {step.repo} at {step.new.commit[:7]} in {path}.") for step in made.steps]
        return Report(report.fields | {"path": str(path)}, report.lines * update + lines, report.findings)

    return several.run(subjects.chosen(models, values, pinned), pin)
