from collections.abc import Sequence
from typing import Any

import click
from msgspec import UNSET, Struct, UnsetType, structs

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.cli.suggestions import SuggestingGroup
from sparkserve.cli.views import engine_upgrade as upgrade_view
from sparkserve.cli.views.plan import EXIT_CODES
from sparkserve.cli.views.removal import confirm_deletions, describe_removal
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.core.events import report_steps
from sparkserve.core.finding import Finding
from sparkserve.core.release import Install
from sparkserve.engines import registry
from sparkserve.engines.installed import compressor, find, releases
from sparkserve.hardware import detect
from sparkserve.library import engine_upgrade
from sparkserve.library.cleanup import engines, removal
from sparkserve.resolve import pinned_engines
from sparkserve.startup import origins
from sparkserve.store import servers

_REQUIREMENT = "ENGINE[==VERSION]"


class _Install(Struct):
    engine: str
    engine_version: str
    path: str
    found_by: str
    pin: str | UnsetType | None


class _Installs(Struct):
    engines: list[_Install]


@click.group("engine", cls=SuggestingGroup)
def command() -> None:
    """List, install, upgrade or remove engines."""


@command.command("list")
@parameters.as_json
def list_engines() -> Result[object]:
    """List the engines that were found. Plans get the pinned one, or else the first of its kind."""
    project = parameters.find_project()
    found = engines.list_installs(project)
    installs = [_report_install(each, pinned_engines.find_pin_kind(each, project)) for each in found]
    installs += [_report_tool(tool, "sparkserve")] if (tool := compressor.find_own()) else []
    rows = ([value or "-" for value in structs.astuple(each)] for each in installs)
    table = output.format_table(("ENGINE", "VERSION", "PATH", "FOUND THROUGH", "PIN"), rows)
    none = ["No engine was found. Install one with: sparkserve engine install vllm"]
    return Result(_Installs(installs), [*(table if installs else ()), *(() if found else none)])


@command.command("install")
@click.argument("requirement", metavar=_REQUIREMENT)
@parameters.as_json
def install_engine(requirement: str) -> Result[object]:
    """Install vllm, sglang or llama.cpp. By default it takes the newest known release that runs on this driver.

    Plans stay on the engine that they had. To move them, use `engine upgrade`.
    It also installs llm-compressor, which `quantize` runs.
    """
    name, version = _split_requirement(requirement)
    project = parameters.find_project()
    if compressor.is_named(name):
        compressor.require_version(version)
        with report_steps(TerminalReporter()) as say:
            tool = compressor.install_own(detect.detect_machine(project.visible_gpus), say)
        return Result(_report_tool(tool), [f"{compressor.LABEL} is installed: {compressor.locate_own()}"])
    engine, machine = registry.find_engine(name), detect.detect_machine(project.visible_gpus)
    with report_steps(TerminalReporter()) as say:
        built = pinned_engines.install_beside(engine, version, machine, say)
    line = f"{engine.title} {built.version} is installed: {built.executable}"
    unrunnable = releases.check_driver(engine, releases.describe_build(engine, built), machine, "warning")
    findings = [*unrunnable, *(engine.packaging.check(built) if engine.packaging else ())]
    return Result(_report_install(built), [line], [*findings, *pinned_engines.explain_unused(engine, built, project)])


@command.command("upgrade")
@click.argument("requirement", metavar=f"[{_REQUIREMENT}]", default="")
@click.option("--undo", is_flag=True, help="Go back to the release that was pinned before.")
@parameters.yes
@parameters.force
@parameters.machine
@parameters.as_json
def upgrade_engine(requirement: str, undo: bool, yes: bool, force: bool, **values: Any) -> Result[object]:
    """Install a release beside the pinned one, show what it changes in each entry's plan, and move the pin.

    By default it is the newest known release that runs on this driver. The pin stays if an entry would no longer fit,
    and a worse verdict or context needs a yes.
    """
    name, version = _split_requirement(requirement)
    if undo and version:
        raise click.UsageError("--undo takes no version.")
    overrides = parameters.parse_options(values)
    if undo and (dropped := engine_upgrade.drop_unused_pin(name, overrides)):
        engine, path = dropped
        line = output.sanitize(f"Removed the pin of {engine.title} from {path}. No model followed it.")
        return Result(upgrade_view.UpgradeReport(engine.name, UNSET, None, [], path), [line])
    with report_steps(TerminalReporter()) as say:
        upgrade = engine_upgrade.prepare_upgrade(name, version, overrides, say, undo=undo, force=force)
    unmoved, label = upgrade_view.report_upgrade(upgrade), f"{upgrade.engine.title} {upgrade.new}"
    if upgrade.new == upgrade.old:
        return Result(unmoved, [f"Plans have {label} already."])
    findings: Sequence[Finding] = upgrade_view.list_findings(upgrade)
    if upgrade.changes:
        findings = output.print_preview(upgrade_view.format_changes(upgrade), findings)
    if (broken := [each.name for each in upgrade.changes if each.breaks]) and not (force or undo):
        message = f"With {label}, {', '.join(broken)} would not fit or would not work, so the pin stays."
        fix = "To move it all the same, add --force. An entry with engine_version keeps to that release."
        return Result(unmoved, [], [Finding("error", "does-not-fit", message, fix), *findings], EXIT_CODES["no"])
    worse = [each.name for each in upgrade.changes if each.is_worse]
    if worse and not (yes or force or undo or output.can_ask()):
        message = f"With {label}, the plan of {', '.join(worse)} would be worse, so the pin stays."
        refusal = Finding("error", "needs-yes", message, "To accept that, add --yes.")
        return Result(unmoved, [], [refusal, *findings], 1)
    if not yes and output.can_ask() and not output.confirm(f"Move the pin to {label}?"):
        return Result(unmoved, ["The pin stays."], exit_code=1)
    path = engine_upgrade.move_pin(upgrade, overrides.project)
    outdated = filter(None, map(origins.check_server, servers.list_running()))
    back = f" To go back to {upgrade.old}, run: sparkserve engine upgrade {upgrade.engine.name} --undo"
    line = output.sanitize(f"Pinned {label} in {path}.{back if upgrade.old else ''}")
    next_steps = engine_upgrade.list_next_steps(upgrade)
    return Result(upgrade_view.report_upgrade(upgrade, path), [line], [*findings, *next_steps, *outdated])


@command.command("rm")
@click.argument("requirement", metavar=_REQUIREMENT)
@parameters.yes
@click.option("--force", is_flag=True, help="Remove it even if an entry, a lock or an emitted file names it.")
@parameters.as_json
def remove_engine(requirement: str, yes: bool, force: bool) -> Result[object]:
    """Delete an engine that sparkserve installed, and what it compiled. One that is running always stays.

    Its pin goes with it, unless an entry follows that.
    """
    planned = removal.plan_engine_removal(*_split_requirement(requirement), parameters.find_project(), force=force)
    done = removal.delete_items(planned) if confirm_deletions(planned, yes=yes) else None
    return describe_removal(planned, done, 0 if done and done.deletions else 1)


def _split_requirement(requirement: str) -> tuple[str, str | None]:
    name, _, version = requirement.partition("==")
    return name.strip(), version.strip() or None


def _report_tool(tool: compressor.Compressor, pin: str | UnsetType = UNSET) -> _Install:
    return _Install(compressor.TITLE, tool.version, str(tool.python), find.OWN, pin)


def _report_install(found: Install, pin: str | UnsetType | None = UNSET) -> _Install:
    return _Install(found.engine, found.version, str(found.executable), found.found_by, pin)
