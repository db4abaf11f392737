"""Builds the `sparkserve up` command that serves a planned model, for output that keeps the memory guard."""

import os
import sys
from pathlib import Path

from sparkserve.checkpoint import cache
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.command import Command, Site
from sparkserve.core.options import DECLARATIONS, DRAFT_METHODS, spell_flag
from sparkserve.core.planned import PlannedModel
from sparkserve.engines.installed import images
from sparkserve.placement import sites


def build_up_command(model: PlannedModel, site: Site, tool: str) -> Command:
    """Return the `up` command with every option spelled out, since it may run where sparkserve.toml is not."""
    options, plan, facts = model.options, model.plan, model.plan.facts
    argv = [*locate_program(), "up", _name_snapshot(facts.checkpoint.snapshot)]
    values = {name: value for name, value in _list_values(model, site).items() if value}
    for name in sorted(values, key=lambda name: values[name] is True):  # the switches come last
        argv += spell_option(name, values[name])
    if plan.verdict == "no":
        argv.append("--force")
    devices = model.inputs.share.variables if model.inputs.share else {}
    given = facts.engine.conceal([], sites.drop_host_and_port(plan).given.arguments, {**devices, **options.env})
    for setting in (*(f"{name}={value}" for name, value in given.env.items()), *given.secret_env):
        argv += ["--env", setting]
    if given.argv:
        argv += ["--", *given.argv]
    env = {"HF_HUB_CACHE": str(cache.locate_root())} if any(each.repo for each in plan.snapshots) else {}
    env |= {images.TOOL_VARIABLE: tool} if options.image else {}
    return Command(tuple(argv), env, given.secret_env, given.secret_words)


def _list_values(model: PlannedModel, site: Site) -> dict[str, object]:
    """Return the user's options, with the planned value for each that would depend on the shell or folder."""
    options, plan = model.options, model.plan
    install, hardware = None if options.image else plan.facts.release.install, options.hardware
    draft = _name_snapshot(plan.draft.snapshot) if plan.draft and not plan.given.settings.draft_model else None
    saved = options.project.folder / os.path.expanduser(hardware or "")
    settled = {
        "name": model.name,
        "host": site.host,
        "port": site.port,
        "engine": plan.facts.engine.name,
        "engine_path": install and install.executable,
        "engine_version": options.engine_version,
        "hardware": saved if saved.is_file() else hardware,
        "draft": options.draft if options.draft in DRAFT_METHODS else draft,
        "lora": {each.name: _name_snapshot(each.snapshot) for each in plan.facts.adapters if each.name in options.lora},
    }
    rest = (name for name, declaration in DECLARATIONS.items() if declaration.guarded and name not in settled)
    values = settled | {name: getattr(options, name) for name in rest}
    if share := model.inputs.share:
        values |= {"memory": share.memory_bytes or options.memory, "gpus": len(share.gpus) or options.gpus}
    return values


def locate_program() -> list[str]:
    """Return the command that runs this installation of sparkserve."""
    script = Path(sys.executable).with_name("sparkserve")
    # -P keeps a folder called sparkserve in the working folder from being imported.
    return [str(script)] if script.exists() else [sys.executable, "-P", "-m", "sparkserve"]


def spell_option(name: str, value: object) -> list[str]:
    """Return the command-line words for an option and its value."""
    flag = spell_flag(name)
    if value is True:
        return [flag]
    if isinstance(value, dict):
        value = tuple(f"{key}={each}" for key, each in value.items())
    if isinstance(value, tuple):
        return [word for each in value for word in spell_option(name, each)]
    return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


def _name_snapshot(snapshot: Snapshot) -> str:
    return snapshot.exact_name
