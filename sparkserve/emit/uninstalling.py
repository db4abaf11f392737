"""Takes out the systemd units that `emit --install` put in place. It plans nothing, so an entry may be gone."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkserve.core.errors import InputError, suggest
from sparkserve.core.project import Project
from sparkserve.emit import installed_units, systemd, writing
from sparkserve.placement import sites
from sparkserve.resolve import entries
from sparkserve.store import config, servers


@dataclass(frozen=True)
class Uninstalled:
    backups: dict[Path, Path]  # by the path that each unit had
    next_steps: Sequence[str]


def uninstall_units(names: Sequence[str], project: Project, *, serve: bool, system: bool) -> Uninstalled:
    """Remove and disable the gateway's unit, the named models' units, or else those of the project's entries."""
    folder, installed = systemd.locate_unit_folder(system=system), installed_units.list_installed(system=system)
    words = [servers.GATEWAY_NAME] if serve else names or entries.list_names(project)
    units = {word: _find_unit(word, project, [*installed]) for word in words}
    missing = [word for word, unit in units.items() if not unit]
    if len(missing) == len(units) or (names and missing):
        known = [unit.removeprefix("sparkserve-").removesuffix(".service") for unit in installed]
        fix = suggest(", ".join(missing), known) if known else "System units need --system, and user units do not."
        raise InputError(f"{folder} has no unit for {', '.join(missing) or 'this project'}.", fix, code="no-such-unit")
    chosen = list(dict.fromkeys(filter(None, units.values())))
    backups = {folder / unit: writing.remove_file(folder / unit) for unit in chosen}
    for wants, unit in itertools.product(folder.glob("*.wants"), chosen):
        (wants / unit).unlink(missing_ok=True)
    control = systemd.spell_systemctl(system=system)
    return Uninstalled(backups, [f"{control} stop {' '.join(chosen)}", f"{control} daemon-reload"])


def _find_unit(word: str, project: Project, installed: Sequence[str]) -> str | None:
    """Return the installed unit of an entry, or of a model that was named by its folder or repo."""
    names = config.expand_alias(word, project), Path(word.partition("@")[0]).name
    units = (systemd.name_unit(sites.make_slug(name)) for name in names)
    return next((unit for unit in units if unit in installed), None)
