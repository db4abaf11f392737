from typing import Any

import click

from sparkserve.cli import output, parameters
from sparkserve.cli.terminal import TerminalReporter
from sparkserve.cli.views import engine_upgrade as upgrade_view
from sparkserve.cli.views.plan import EXIT_CODES
from sparkserve.cli.views.removal import confirm_deletions, show_removal
from sparkserve.core.events import report_steps
from sparkserve.core.finding import Finding
from sparkserve.core.release import Install
from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from sparkserve.hardware import detect
from sparkserve.library import engine_upgrade
from sparkserve.library.cleanup import engines, removal
from sparkserve.resolve import pinned_engines

_REQUIREMENT = "vllm|sglang[==VERSION]"


@click.group("engine")
def command() -> None:
    """List, install, upgrade or remove engines."""


@command.command("list")
@parameters.as_json
def list_engines() -> None:
    """List the engines that were found. Plans get the pinned one, or else the first of its kind."""
    found = engines.list_installs()
    encoded = [_encode_install(each) | {"pin": pinned_engines.find_pin_kind(each)} for each in found]
    rows = ([value or "-" for value in each.values()] for each in encoded)
    table = output.format_table(("ENGINE", "VERSION", "PATH", "FOUND THROUGH", "PIN"), rows)
    none = ["No engine was found. Install one with: sparkserve engine install vllm"]
    output.print_result({"engines": encoded}, table if found else none)


@command.command("install")
@click.argument("requirement", metavar=_REQUIREMENT)
@parameters.as_json
def install_engine(requirement: str) -> None:
    """Build an environment for an engine. By default it gets the newest known release that runs on this driver.

    Plans stay on the engine that they had. To move them, use `engine upgrade`.
    """
    name, version = _split_requirement(requirement)
    engine, machine = registry.find_engine(name), detect.detect_machine()
    with report_steps(TerminalReporter()) as say:
        built = pinned_engines.install_beside(engine, version, machine, say)
    line = f"{engine.title} {built.version} is installed: {built.executable}"
    unrunnable = releases.check_driver(engine, releases.describe_build(engine, built), machine, "warning")
    output.print_result(_encode_install(built), [line], [*unrunnable, *pinned_engines.explain_unused(engine, built)])


@command.command("upgrade")
@click.argument("requirement", metavar=f"[{_REQUIREMENT}]", default="")
@click.option("--undo", is_flag=True, help="Go back to the release that was pinned before.")
@parameters.yes
@parameters.force
@parameters.machine
@parameters.as_json
def upgrade_engine(requirement: str, undo: bool, yes: bool, force: bool, **values: Any) -> int:
    """Install a release beside the pinned one, show what it changes in each entry's plan, and move the pin.

    By default it is the newest known release that runs on this driver. The pin stays if an entry would no longer fit,
    and a worse verdict or context needs a yes.
    """
    name, version = _split_requirement(requirement)
    if undo and version:
        raise click.UsageError("--undo takes no version.")
    if undo and (dropped := engine_upgrade.drop_unused_pin(name, values)):
        engine, path = dropped
        line = output.sanitize(f"Removed the pin of {engine.title} from {path}. No model followed it.")
        output.print_result({"engine": engine.name, "engine_version": None, "models": [], "path": str(path)}, [line])
        return 0
    with report_steps(TerminalReporter()) as say:
        upgrade = engine_upgrade.prepare_upgrade(name, version, values, say, undo=undo, force=force)
    fields, label = upgrade_view.encode_upgrade(upgrade), f"{upgrade.engine.title} {upgrade.new}"
    if upgrade.new == upgrade.old:
        output.print_result(fields | {"path": None}, [f"Plans have {label} already."])
        return 0
    findings = upgrade_view.list_findings(upgrade)
    if upgrade.changes and not output.wants_json():  # before any question
        output.print_result({}, upgrade_view.format_changes(upgrade), findings)
        findings = []
    if (broken := [each.name for each in upgrade.changes if each.breaks]) and not (force or undo):
        message = f"With {label}, {', '.join(broken)} would not fit or would not work, so the pin stays."
        fix = "To move it all the same, add --force. An entry with engine_version keeps to that release."
        output.print_result(fields | {"path": None}, [], [Finding("error", "does-not-fit", message, fix), *findings])
        return EXIT_CODES["no"]
    worse = [each.name for each in upgrade.changes if each.is_worse]
    if worse and not (yes or force or undo or output.can_ask()):
        message = f"With {label}, the plan of {', '.join(worse)} would be worse, so the pin stays."
        refusal = Finding("error", "needs-yes", message, "To accept that, add --yes.")
        output.print_result(fields | {"path": None}, [], [refusal, *findings])
        return 1
    if not yes and output.can_ask() and not output.confirm(f"Move the pin to {label}?"):
        output.print_result({}, ["The pin stays."])
        return 1
    path = engine_upgrade.move_pin(upgrade)
    back = f" To go back to {upgrade.old}, run: sparkserve engine upgrade {upgrade.engine.name} --undo"
    line = output.sanitize(f"Pinned {label} in {path}.{back if upgrade.old else ''}")
    output.print_result(fields | {"path": str(path)}, [line], [*findings, *engine_upgrade.list_next_steps(upgrade)])
    return 0


@command.command("rm")
@click.argument("requirement", metavar=_REQUIREMENT)
@parameters.yes
@click.option("--force", is_flag=True, help="Remove it even if an entry, a lock or an emitted file names it.")
@parameters.as_json
def remove_engine(requirement: str, yes: bool, force: bool) -> int:
    """Delete an engine that sparkserve installed, and what it compiled. One that is running always stays.

    Its pin goes with it, unless an entry follows that.
    """
    planned = removal.plan_engine_removal(*_split_requirement(requirement), force=force)
    done = removal.delete_items(planned) if confirm_deletions(planned, yes=yes) else None
    show_removal(planned, done)
    return 0 if done and done.deletions else 1


def _split_requirement(requirement: str) -> tuple[str, str | None]:
    name, _, version = requirement.partition("==")
    return name.strip(), version.strip() or None


def _encode_install(found: Install) -> dict[str, Any]:
    return {
        "engine": found.engine,
        "engine_version": found.version,
        "path": str(found.executable),
        "found_by": found.found_by,
    }
