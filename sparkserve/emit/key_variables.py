"""Gives emitted output its API key through a variable, without which the output refuses to start."""

import os
from collections.abc import Collection
from dataclasses import replace

from sparkserve.core.command import Command, Site
from sparkserve.core.engine import list_key_variables
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.emit.job import Variable
from sparkserve.placement import keys, pages

FIX = f"Export {keys.KEY_VARIABLE} and emit again, or leave out --host."


def is_exported(name: str) -> bool:
    return bool(os.environ.get(name, "").strip())


def has_own_key(plan: Plan) -> bool:
    """Return True if the model's flags or variables give it a key."""
    variables = list_key_variables(plan.facts.engine)
    return plan.given.value(plan.flags.api_key) is not None or any(name in plan.env for name in variables)


def choose_variable(model: PlannedModel, stored: Collection[str]) -> tuple[str | None, list[Finding]]:
    """Return the variable that holds a key for a model with none of its own, here or among those stored for it.

    A server that must have a key gets a variable even if none is set, with a finding that says why.
    """
    if has_own_key(model.plan):
        return None, []
    names = keys.KEY_VARIABLE, *list_key_variables(model.plan.facts.engine)
    if found := next((name for name in names if name in stored), None) or next(filter(is_exported, names), None):
        return found, []
    fix = "Give the same key to its clients."
    reasons = pages.check_key_needed(model.plan, model.options.image, "warning", fix)
    return keys.KEY_VARIABLE if reasons else None, reasons


def require(command: Command, name: str | None) -> Command:
    """Return the command with one more variable that must be set when it starts."""
    return replace(command, secret_env={**command.secret_env, name: ""}) if name else command


def add_key(command: Command, model: PlannedModel, site: Site, exported: str | None) -> Command:
    """Return an engine's command guarded by the model's own key or the exported one, or else against web pages."""
    plan, image = model.plan, model.options.image
    if exported and not site.rank and keys.takes_key(plan):
        exported = _prefer_own_variable(plan, exported)
        command = require(command, exported)
        if not keys.takes_middleware(plan) and exported not in list_key_variables(plan.facts.engine):
            command = replace(command, argv=(*command.argv, plan.flags.api_key, Variable(f"${{{exported}}}")))
    if exported or has_own_key(plan):
        return keys.close_routes(plan, site, command, image)
    return command if site.rank else pages.refuse_pages(plan, command, image, is_emitted=True)


def _prefer_own_variable(plan: Plan, exported: str) -> str:
    """Return the engine's own variable if nothing of ours can run inside it to read another. A flag shows in `ps`."""
    engine = plan.facts.engine
    return next(iter(list_key_variables(engine)), exported) if engine.packaging else exported
