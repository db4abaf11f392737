"""What the command that started a server would start today, and how that differs from what runs."""

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkserve import disk
from sparkserve.core import loans, secrets
from sparkserve.core.errors import InputError, SparkserveError, explain_os_error
from sparkserve.core.finding import Finding
from sparkserve.core.machine import VISIBLE
from sparkserve.core.options import DECLARATIONS, Options
from sparkserve.core.planned import IDLE, PlannedModel
from sparkserve.resolve import entries, lineup
from sparkserve.store import config, config_search, origins, servers
from sparkserve.store.origins import Origin
from sparkserve.store.servers import ServerRecord

_OF_NO_ENGINE = ("offline", "ttl", "resident")
_OF_A_GATEWAY = ("host", "port", "aliases")  # it acts on these itself
_OF_A_CLUSTER = ("nodes",)  # `up --hosts` fills it in


def capture_origin(models: Sequence[str], overrides: Options, **more: Any) -> Origin:
    """Describe the running command, for `restart`. `more` holds the fields that only the command knows."""
    typed, project = config.convert_values(overrides.given), overrides.project
    texts = {
        "args": " ".join(typed.get("args", ())),
        "env": "\n".join(f"{name}={value}" for name, value in typed.get("env", {}).items()),
    }
    withheld = tuple(name for name, text in texts.items() if secrets.redact_document(text) != text)
    return Origin(
        folder=str(project.folder),
        config=str(project.config) if project.is_named else None,
        models=tuple(models),
        values={name: value for name, value in typed.items() if name not in withheld},
        withheld=withheld,
        variables={} if project.visible_gpus is None else {VISIBLE: project.visible_gpus},
        **more,
    )


def recall_overrides(origin: Origin) -> Options:
    """Return the command's options, in its own project: names and paths mean what they meant to it."""
    project = config_search.find_project(Path(origin.folder), origin.config, origin.variables.get(VISIBLE))
    return Options.parse(origin.values, project)


def find_typed_name(origin: Origin, overrides: Options, name: str) -> str:
    """Return the MODEL argument of the command that stands for the server of this name."""
    if len(origin.models) == 1:
        return origin.models[0]
    found = config.load(overrides.project)
    name = name if found.find_entry(name) else name.removesuffix(loans.SUFFIX)
    words = origin.models or found.models
    if (key := found.find_entry(name)) and key in words:
        return key
    for word in words:
        if (entries.resolve_model(word, overrides)[1].name or _plan_idle(word, overrides).name) == name:
            return word
    raise InputError(f"{found.path} no longer has {name}.", f"Stop it with: sparkserve down {shlex.quote(name)}")


def digest_options(model: PlannedModel, *, behind_gateway: bool = False) -> dict[str, str]:
    """Return a digest of each option that a running engine depends on. The values may hold secrets."""
    ignored = {*_OF_NO_ENGINE, *(_OF_A_GATEWAY if behind_gateway else ["sleep_level"])}
    ignored.update(_OF_A_CLUSTER if model.inputs.cluster else ())
    values = {name: getattr(model.options, name) for name in DECLARATIONS if name not in ignored}
    return {name: disk.digest_key(sorted(v.items()) if isinstance(v, Mapping) else v) for name, v in values.items()}


def list_changes(server: ServerRecord, model: PlannedModel) -> list[str]:
    """Return what would differ if this model took the server's place."""
    now, facts = digest_options(model, behind_gateway=bool(server.gateway)), model.plan.facts
    changes = [name for name, then in server.options.items() if now.get(name, then) != then]
    snapshot, release = facts.checkpoint.snapshot, facts.release
    if snapshot.source != server.model:
        changes.append("model")
    elif snapshot.commit != server.commit:
        changes.append("commit")
    # A shell that lacks the engine, or prefers another, says nothing about the settings.
    if release.install and facts.engine.name == server.engine and release.version != server.engine_version:
        changes.append(f"{facts.engine.title} release")
    return changes


def plan_again(server: ServerRecord) -> PlannedModel | None:
    """Plan a server again from its command, if that is known: for an idle machine, without asking the Hub."""
    if not (origin := _find_origin(server)):
        return None
    try:
        overrides = recall_overrides(origin)
        return _plan_idle(find_typed_name(origin, overrides, server.name), overrides)
    except OSError as error:
        raise explain_os_error(error) from error


def check_server(server: ServerRecord) -> Finding | None:
    """Return a warning if a server's entry, pin or engine has changed since it started."""
    try:
        model = plan_again(server) if server.options else None
    except SparkserveError as error:
        message = f"{server.name} keeps the settings that it started with, but could not start so now: {error.message}"
        return Finding("warning", "out-of-date", message, error.fix)
    if not model or not (origin := _find_origin(server)):
        return None
    if not (changes := [change for change in list_changes(server, model) if change not in origin.withheld]):
        return None
    message = f"{server.name} runs with settings that are out of date. Changed since its start: {', '.join(changes)}."
    return Finding("warning", "out-of-date", message, f"To take them up: sparkserve restart {shlex.quote(server.name)}")


def list_outdated() -> list[Finding]:
    """Return a warning for each server of `up` that is out of date. A gateway takes up changes by itself."""
    with contextlib.suppress(SparkserveError):
        return [found for server in servers.list_running() if not server.gateway and (found := check_server(server))]
    return []


def _find_origin(server: ServerRecord) -> Origin | None:
    owner = servers.find_gateway() if server.gateway else server
    return origins.find(owner) if owner else None


def _plan_idle(word: str, overrides: Options) -> PlannedModel:
    return lineup.plan_models([word], replace(overrides, offline=True), IDLE)[0]
