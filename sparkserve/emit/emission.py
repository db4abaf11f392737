"""All that `emit` does: plan the models, run the target's emitter, and put its files where they were asked for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.options import Options
from sparkserve.core.planned import IDLE, PlannedModel
from sparkserve.emit import gateway_entries, installed_units, serve_command, systemd, targets, writing
from sparkserve.emit.job import Job
from sparkserve.emit.targets import Target
from sparkserve.emit.writing import Written
from sparkserve.placement import nodes
from sparkserve.resolve import lineup
from sparkserve.sharing import swapping
from sparkserve.store import ledger

_ONLY_FOR = {
    "merge": "llama-swap",
    "install": "systemd",
    "system": "systemd",
    "serve": "systemd",
    "sleep": "llama-swap",
    "replicas": "kubernetes",
}


@dataclass(frozen=True)
class EmitOptions:
    place: str | None = None  # a file or a folder
    merge: str | None = None
    install: bool = False
    system: bool = False
    guard: bool = False
    together: bool = False
    force: bool = False
    serve: bool = False
    sleep: bool = False
    replicas: int | None = None


@dataclass(frozen=True)
class Emission:
    """The result of `emit`: the texts, the files that were written, and what is left to do."""

    target: str
    models: Sequence[PlannedModel]  # last, those that were left out for their verdict
    texts: Mapping[str, str]  # by file name
    written: Sequence[Written]  # none where the texts are to be printed
    next_steps: Sequence[str]
    findings: tuple[Finding, ...]
    exit_code: int = 0  # not 0 where an entry was left out


def emit_models(name: str, model_names: Sequence[str], overrides: Options, emit_options: EmitOptions) -> Emission:
    """Plan the models, emit them for the target called `name`, and write the files where they were asked for."""
    target = targets.find_target(name)
    _check_options(name, emit_options)
    prepare = _prepare_gateway if emit_options.serve or emit_options.sleep else _prepare_servers
    if name == "llama-swap" and not emit_options.sleep:
        prepare = _prepare_every_kind
    planned, job, notes = prepare(target, model_names, overrides, emit_options)
    models, texts = planned.models, target.emit(job)
    if emit_options.install and models:
        installed = installed_units.list_installed(system=emit_options.system)
        texts, rivalries = installed_units.emit_among(job, installed, models[0].plan.facts.machine)
        notes += [*rivalries, *systemd.check_secret_files(job)]
    _require_no_entry_lost(planned, texts, job, emit_options)
    written = _write_texts(texts, job, emit_options)
    steps = (
        systemd.list_next_steps(job, [each.path.name for each in written if each.backup])
        if emit_options.install
        else []
    )
    # `prune` spares what these name. Printed text is followed too, where the shell sends it to a file.
    ledger.note_files("emitted", [each.path for each in written] or [Path("/dev/stdout")])
    findings = sort_findings([*planned.findings, *lineup.gather_findings(models), *notes])
    return Emission(name, [*models, *planned.misfits], texts, written, steps, findings, planned.exit_code)


def _prepare_servers(
    target: Target, names: Sequence[str], overrides: Options, emit_options: EmitOptions
) -> tuple[lineup.Lineup, Job, list[Finding]]:
    """Plan the models, and build a job with a server for each."""
    planned = target.plan_models(names, overrides, at_once=emit_options.together, force=emit_options.force)
    if emit_options.install and nodes.count_nodes(planned.models[0].plan) > 1:
        raise InputError("--install is for one machine.", "Write the units with -o FOLDER, and copy each to its node.")
    if (emit_options.replicas or 1) > 1 and nodes.count_nodes(planned.models[0].plan) > 1:
        raise InputError("--replicas is for a model on one node.", "Emit each copy under a --name of its own.")
    lineup.require_fit(planned.models, force=emit_options.force)
    if emit_options.install:
        installed = installed_units.list_installed(system=emit_options.system)
        planned = replace(planned, models=installed_units.settle_ports(planned.models, installed))
    job, notes = target.build_job(
        planned.models, at_once=emit_options.together, guard=emit_options.guard, system=emit_options.system
    )
    return planned, replace(job, replicas=emit_options.replicas or 1), notes


def _prepare_every_kind(
    target: Target, names: Sequence[str], overrides: Options, emit_options: EmitOptions
) -> tuple[lineup.Lineup, Job, list[Finding]]:
    """Build a job with a server for each model, and with the entries that have `command`, `url` or `hosts`."""
    models, others = gateway_entries.split_names(names, overrides)
    planned, job, notes = lineup.Lineup([]), Job(()), list[Finding]()
    if models or not others:
        planned, job, notes = _prepare_servers(target, models if names else (), overrides, emit_options)
    job, faults, limits = gateway_entries.extend_job(job, others, overrides)
    if faults and (names or not (job.servers or job.peers)):
        raise next(iter(faults.values()))
    return replace(planned, faults={**planned.faults, **faults}), job, [*notes, *limits]


def _prepare_gateway(
    target: Target, names: Sequence[str], overrides: Options, emit_options: EmitOptions
) -> tuple[lineup.Lineup, Job, list[Finding]]:
    """Plan the models as the gateway would, and build the job for --serve or --sleep."""
    seating = swapping.plan_division(names, overrides, IDLE)
    if seating.faults and (names or seating.is_empty):
        raise next(iter(seating.faults.values()))
    if emit_options.serve:
        job = serve_command.build_gateway_job(names, overrides, system=emit_options.system)
    else:
        serve_command.require_sleeper(seating)
        job = serve_command.build_holding_job(seating, names, overrides)
    job, faults, limits = gateway_entries.extend_job(job, [*seating.peers] if emit_options.sleep else [], overrides)
    planned = lineup.Lineup([seat.model for seat in seating.allotments.values()], {**seating.faults, **faults})
    return planned, job, [*serve_command.check_job_exposure(job, overrides), *limits]


def _check_options(name: str, emit_options: EmitOptions) -> None:
    for option, meant in _ONLY_FOR.items():
        if getattr(emit_options, option) and name != meant:
            raise InputError(f"--{option} is only for the {meant} target.", "Leave it out.")
    if (emit_options.serve or emit_options.sleep) and (emit_options.guard or emit_options.together):
        raise InputError(
            "The gateway guards its models and divides their memory itself.", "Leave out --guard and --together."
        )
    if emit_options.place and (emit_options.merge or emit_options.install):
        raise InputError("-o goes with neither --merge nor --install, which say where to write.", "Leave one out.")


def _require_no_entry_lost(
    planned: lineup.Lineup, texts: Mapping[str, str], job: Job, emit_options: EmitOptions
) -> None:
    """Raise if a file for all the models would be overwritten without one that could not be planned.

    A model's own file may be replaced, and so may its part of a merged config.
    """
    if not planned.faults or not emit_options.place or emit_options.place == "-":
        return
    place, own = Path(os.path.expanduser(emit_options.place)), {server.slug for server in job.servers}
    shared = [place / name for name in texts if Path(name).stem.removeprefix("sparkserve-") not in own]
    if old := next((path for path in (place, *shared) if path.is_file()), None):
        if planned.misfits:
            raise lineup.DoesNotFit([*planned.models, *planned.misfits])
        faults = " ".join(f"{name} cannot be planned: {error.message}" for name, error in planned.faults.items())
        fix = "Or name the models to write, give -o a new file, or for llama-swap use --merge, which keeps old entries."
        first = next(iter(planned.faults.values()))
        raise InputError(f"{old} was left as it is. {faults}", f"{first.fix}\n{fix}", code=first.code)


def _write_texts(texts: Mapping[str, str], job: Job, emit_options: EmitOptions) -> list[Written]:
    if emit_options.merge:
        return [writing.merge_file(texts["llama-swap.yaml"], emit_options.merge)]
    if emit_options.install:
        return writing.write_files(texts, f"{systemd.locate_unit_folder(system=job.system)}/")
    return writing.write_files(texts, emit_options.place) if emit_options.place and emit_options.place != "-" else []
