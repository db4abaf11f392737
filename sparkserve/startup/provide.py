"""Gets what a plan needs onto this machine: the engine or its image, and the checkpoints."""

from collections.abc import Sequence
from dataclasses import replace

from sparkserve.checkpoint import read
from sparkserve.checkpoint.download import Meanwhile
from sparkserve.checkpoint.verify import export_faults, integrity
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Reporter, report_findings, report_steps
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Facts
from sparkserve.core.planned import PlannedModel
from sparkserve.engines.installed import find, images
from sparkserve.engines.installed.install import add_packages
from sparkserve.hardware import detect
from sparkserve.library import pull
from sparkserve.planning import tasks
from sparkserve.resolve import engines, known_drafts, pinned_engines, plans
from sparkserve.resolve.snapshots import pinned
from sparkserve.resolve.snapshots.pinned import Resolved


def provide_model(
    model: PlannedModel, reporter: Reporter, *, install: bool, force: bool, meanwhile: Meanwhile | None = None
) -> bool:
    """Fetch the engine and the checkpoints that are missing. Return True if any was, as the plan may be stale.

    Without `install`, the reporter is asked before an engine is installed. `meanwhile` is called while nothing is
    missing but the model's own weights.
    """
    if image := model.options.image:
        fetched = _provide_image(image, model.options.offline, reporter)
    else:
        fetched = _provide_engine(model, install, reporter)
        facts = (plans.replan(model) if fetched else model).plan.facts
        fetched |= _provide_audio(facts, reporter, install=install, force=force, offline=model.options.offline)
    return _provide_checkpoints(model, force, reporter, meanwhile) or fetched


def refuse_errors(found: Sequence[Finding], reporter: Reporter, *, force: bool) -> tuple[Finding, ...]:
    """Report findings, and raise the first error among them unless the start is forced."""
    fault = None if force else next((finding for finding in found if finding.level == "error"), None)
    reported = report_findings(reporter, (finding for finding in found if finding is not fault))
    if fault:
        raise SparkserveError(fault.message, f"{fault.fix} To try all the same, add --force.", code=fault.code)
    return reported


def _provide_image(image: str, offline: bool, reporter: Reporter) -> bool:
    if images.find_digest(image):
        return False
    tool = images.choose_tool()
    if offline:
        message = f"{tool} does not have the image {image}, and sparkserve is offline."
        raise SparkserveError(message, f"With a network, run: {tool} pull {image}", code="no-engine")
    with report_steps(reporter) as step:
        step(f"pulling {image} with {tool}")
        images.pull(image)
    return True


def _provide_engine(model: PlannedModel, install: bool, reporter: Reporter) -> bool:
    facts = model.plan.facts
    if facts.release.install:
        return False
    abilities, label = facts.engine.traits.abilities, facts.engine_label
    if not engines.can_install(facts.engine, facts.machine):
        message = f"No NVIDIA GPU is visible, and no CPU build of {facts.engine.title} was found."
        fix = "Leave out --engine to use the demo engine, or give --engine-path."
        raise SparkserveError(message, fix, code="no-gpu")
    if not abilities.production:
        label += ", the demo engine for machines with no NVIDIA GPU,"
    if model.options.offline or not (install or reporter.confirm_install(label)):
        fix = f"Add --yes, or run: {facts.install_command}"
        raise SparkserveError(f"{label} is not installed.", fix, code="no-engine")
    with report_steps(reporter) as step:
        # A release that nobody named may give way to an older one, if the index lacks what it needs.
        is_named = model.options.engine_version or pinned_engines.find_pinned_release(facts, model.options)
        pinned_engines.install_beside(
            facts.engine,
            facts.release.version if is_named else None,
            detect.detect_machine(facts.project.visible_gpus),
            step,
        )
    return True


def _provide_audio(facts: Facts, reporter: Reporter, *, install: bool, force: bool, offline: bool) -> bool:
    """Add the audio packages to the engine. An environment that is not ours is changed only with `install`."""
    engine, lack = facts.release.install, tasks.explain_missing_packages(facts, None)
    if not engine or not lack:
        return False
    if offline or not (install or engine.found_by == find.OWN):
        if not force:  # with it, the plan's own warning is enough
            refuse_errors([replace(lack, level="error")], reporter, force=False)
        return False
    missing = tasks.list_missing_packages(facts)
    with report_steps(reporter) as step:
        step(f"installing {', '.join(missing)}, with which {facts.engine.title} reads audio")
        add_packages(engine, missing)
    return True


def _provide_checkpoints(model: PlannedModel, force: bool, reporter: Reporter, meanwhile: Meanwhile | None) -> bool:
    """Remember the commits, fetch what is missing and check it."""
    plan, downloaded = model.plan, False
    if plan.settings.load_format != "dummy":
        faults = [finding for each in plan.checkpoints for finding in export_faults.find_faults(each)]
        refuse_errors(faults, reporter, force=force)
    chosen = known_drafts.get_chosen(plan, model.options)
    for snapshot in reversed(plan.snapshots):  # the model's own comes last
        try:
            downloaded |= _provide_snapshot(snapshot, model, force, reporter, meanwhile)
        except SparkserveError as error:
            if not chosen or snapshot is not chosen.snapshot:
                raise
            fix = f"{error.fix} To start without this draft, add --draft off.".strip()
            raise SparkserveError(error.message, fix, code=error.code) from None
    return downloaded


def _provide_snapshot(
    snapshot: Snapshot, model: PlannedModel, force: bool, reporter: Reporter, meanwhile: Meanwhile | None
) -> bool:
    is_model, downloaded = snapshot is model.plan.facts.checkpoint.snapshot, False
    if isinstance(snapshot, Resolved):
        # A cached commit needs no network, unless it came without the tokenizer.
        if not snapshot.is_fixed or (is_model and not read.has_vocabulary(snapshot)):
            snapshot = pinned.complete_listing(snapshot, model.options)
        if is_model and not snapshot.pinned:
            snapshot = replace(snapshot, draft=known_drafts.name_chosen(model.plan, model.options))
        downloaded = bool(
            pull.fetch_snapshot(snapshot, model.options.project, reporter, meanwhile if is_model else None)
        )
    refuse_errors(integrity.survey_headers(snapshot).findings, reporter, force=force)
    return downloaded
