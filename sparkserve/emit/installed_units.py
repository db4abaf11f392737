"""Fits new systemd units in among those that an earlier `emit --install` wrote."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sparkserve import disk
from sparkserve.core.command import DEFAULT_PORT
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.machine import VISIBLE, Machine
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import parse_size
from sparkserve.emit import systemd
from sparkserve.emit.job import Job
from sparkserve.emit.systemd import Rivals
from sparkserve.placement import sites
from sparkserve.sharing import room


@dataclass(frozen=True)
class Unit:
    """A unit's port, memory, GPUs and ordering, as read from its text."""

    name: str
    port: int | None
    used_bytes: int  # of each GPU; 0 for the gateway, which makes do with what is free
    gpus: frozenset[str]  # empty where it does not choose
    conflicts: frozenset[str]
    after: frozenset[str]
    wants: frozenset[str]

    def shares_gpu(self, other: "Unit") -> bool:
        return not (self.gpus and other.gpus) or bool(self.gpus & other.gpus)


def list_installed(*, system: bool) -> dict[str, Unit]:
    units = {}
    for path in sorted(systemd.locate_unit_folder(system=system).glob("sparkserve-*.service")):
        with contextlib.suppress(InputError):  # systemd cannot use such a file either
            units[path.name] = _read_unit(path.name, disk.read_text(path))
    return units


def settle_ports(models: Sequence[PlannedModel], installed: Mapping[str, Unit]) -> list[PlannedModel]:
    """Return the models, each with a port.

    A model with none of its own keeps its unit's, so that its clients still find it, or gets an unused one.
    """
    wanted = [sites.find_wanted_port(model) for model in models]
    taken = {*wanted, *(unit.port for unit in installed.values())}
    unused = (port for port in itertools.count(DEFAULT_PORT) if port not in taken)
    settled = []
    for model, port in zip(models, wanted, strict=True):
        old = installed.get(systemd.name_unit(sites.make_slug(model.name)))
        kept = old.port if old and old.port not in wanted else None
        settled.append(replace(model, options=replace(model.options, port=port or kept or next(unused))))
    return settled


def emit_among(job: Job, installed: Mapping[str, Unit], machine: Machine) -> tuple[dict[str, str], list[Finding]]:
    """Return the job's units, each with Conflicts= for the installed ones that it cannot run beside, and findings."""
    new = [_read_unit(name, text) for name, text in systemd.emit(job).items()]
    others = [unit for unit in installed.values() if unit.name not in {each.name for each in new}]
    later = _list_later({unit.name for unit in new}, others)
    rivals = {}
    for unit in new:
        before = installed.get(unit.name, unit).conflicts
        old = [other for other in others if other.name in before or unit.name in other.conflicts]
        rest = [other for other in others if other not in old]
        names = sorted(each.name for each in (*old, *_find_rivals(new if job.together else [unit], rest, machine)))
        rivals[unit.name] = Rivals(tuple(names), tuple(name for name in names if name not in later))
    return systemd.emit(job, rivals), [*_explain_rivals(rivals, installed)]


def _find_rivals(ours: Sequence[Unit], others: Sequence[Unit], machine: Machine) -> Iterator[Unit]:
    """Yield the other units that cannot run beside ours: on the same port, or with no room left.

    The smallest are let in first.
    """
    running = list(ours)
    for other in sorted(others, key=lambda unit: unit.used_bytes):
        sizes = [each.used_bytes for each in (*running, other) if each.shares_gpu(other)]
        safe_bytes = room.measure_room(machine, machine.free_bytes, len(sizes))
        meets_ours = other.used_bytes and any(each.used_bytes and each.shares_gpu(other) for each in ours)
        if any(each.port == other.port for each in ours) or (meets_ours and sum(sizes) > safe_bytes):
            yield other
        else:
            running.append(other)


def _list_later(names: set[str], others: Sequence[Unit]) -> set[str]:
    """Return these units and all that start after them, however indirectly.

    To wait for one of them would close a circle.
    """
    found = names | {unit.name for unit in others if unit.after & names}
    return found if found == names else _list_later(found, others)


def _explain_rivals(rivals: Mapping[str, Rivals], installed: Mapping[str, Unit]) -> Iterator[Finding]:
    for name, own in rivals.items():
        wants = installed[name].wants if name in installed else ()
        if partners := [other for other in own.units if other in wants or name in installed[other].wants]:
            message = f"{name} was installed to run beside {', '.join(partners)}, and now leaves no room for that."
            yield Finding("warning", "no-longer-together", message, "Install them all again, with --together.")
        elif own.units:
            message = f"Starting {name} stops {', '.join(own.units)}, and the other way round."
            fix = "Enable only one of them. To run them at once, install them with --together."
            yield Finding("note", "takes-turns", message, fix)


def _read_unit(name: str, text: str) -> Unit:
    def find(pattern: str) -> str:
        return " ".join(re.findall(pattern, text, re.MULTILINE)[:1])

    def list_units(key: str) -> frozenset[str]:
        return frozenset(" ".join(re.findall(rf"^{key}=(.*)", text, re.MULTILINE)).split())

    port = find(r"^ExecStartPost=.*:(\d{1,5})/health") or find(r"^# Its address, .*:(\d{1,5})$")
    used = find(r"^# Verdict: \w+\. It takes ([\d,.]+ \w+)")
    return Unit(
        name=name,
        port=int(port) if port else None,
        used_bytes=parse_size(used.replace(",", "")) if used else 0,
        gpus=frozenset(re.findall(r"\d+", find(rf"{VISIBLE}=([\d,]+)"))),
        conflicts=list_units("Conflicts"),
        after=list_units("After"),
        wants=list_units("Wants"),
    )
