"""The `import` command: writes the launches of a file to sparkserve.toml."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.core.command import LOOPBACK
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.options import drop_unset, parse_values
from sparkserve.core.project import Project
from sparkserve.launchfiles import import_entry, reading
from sparkserve.launchfiles.shell import caveats
from sparkserve.store import config

_MOST_NAMES = 6
_COUNTABLE = re.compile(
    r"(the (?:setting|command|variable|wrapper|object|container option|container)) ([^,]+)(, which is .*)?"
)


@dataclass(frozen=True)
class Imported:
    entries: list[import_entry.ImportedEntry]
    findings: list[Finding]


def import_file(path: Path, name: str | None, project: Project) -> Imported:
    """Add a file's launches to sparkserve.toml as entries.

    `name` picks one of several launches, or else names the only one.
    """
    # The shell's other variables are left out, or a secret among them would be written down.
    inherited = {"HOME": str(Path.home()), "USER": os.environ.get("USER") or Path.home().name}
    folder = path.absolute().parent
    file = reading.read_file(path, inherited | {"PWD": str(folder)}, folder)
    has_several = sum(bool(source.invocation) for source in file.sources) > 1
    made, omissions = [], []
    # An entry with no host of its own would take that of [defaults].
    closed = {"host": LOOPBACK} if config.load_file(project.config).defaults.get("host", LOOPBACK) != LOOPBACK else {}
    for source in [file.pick_source(name)] if name and has_several else file.sources:
        try:
            one = import_entry.build_entry(source, file.reading)
            one.name, one.values = name or one.name, drop_unset(one.values)
            one.values |= {} if "host" in one.values else closed
            options = {key: value for key, value in one.values.items() if key != "model"}
            parse_values(options | {"name": one.name}, one.name)
            made.append(one)
        except InputError as error:
            message = f"{source.name or path.name} was left out. {error.message}"
            omissions.append(file.redact_finding(Finding("warning", "not-imported", message, error.fix)))
    if not made:
        reasons = "".join(f"\n{finding.message}" for finding in omissions)
        raise InputError(f"Nothing in {path} can be imported.{reasons}", reading.FORMATS, code="nothing-to-import")
    for one, stored in zip(
        made, config.add_new_entries(project.config, [(one.name, one.values) for one in made]), strict=True
    ):
        one.name, one.lost = stored, list(dict.fromkeys(map(file.redact, one.lost)))
    # The entry is what the author meant, so damage to the file is no error here.
    noted = caveats.list_findings(caveat for one in made for caveat in one.caveats)
    softened = (replace(each, level="warning") if each.level == "error" else each for each in noted)
    return Imported(made, [*omissions, *map(file.redact_finding, softened), *_list_losses(made)])


def _list_losses(entries: Sequence[import_entry.ImportedEntry]) -> Iterator[Finding]:
    """Yield one finding for the keys, and one for each set of entries that lost the same things."""
    if keyed := [one.name for one in entries if one.has_key]:
        message = f"The API key of {_join_names(keyed)} was not imported, so only this machine is served."
        yield Finding("warning", "key-not-carried", message, "Export SPARKSERVE_API_KEY before up or serve.")
    losers: dict[str, list[str]] = {}
    for one in entries:
        for loss in one.lost:
            losers.setdefault(loss, []).append(one.name)
    shared: dict[tuple[str, ...], list[str]] = {}
    for loss, names in losers.items():
        shared.setdefault(tuple(names), []).append(loss)
    for group, losses in sorted(shared.items(), key=lambda item: -len(item[0])):
        whose = "" if len(group) == len(entries) else f" for {_join_names(group)}"
        yield Finding("warning", "not-carried", f"Not imported{whose}: {_join_losses(losses)}.")


def _join_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _join_losses(losses: Sequence[str]) -> str:
    """Return the losses as one list, in which "the command a" and "the command b" become "the commands a, b"."""
    alike: dict[tuple[str, str], list[str]] = {}
    for loss in losses:
        noun, name, reason = match.groups("") if (match := _COUNTABLE.fullmatch(loss)) else (loss, "", "")
        alike.setdefault((noun, reason), []).append(name)
    return "; ".join(
        f"{noun}s {', '.join(names)}{reason.replace('is a secret', 'are secrets').replace(' is ', ' are ')}"
        if len(names) > 1
        else f"{noun} {names[0]}{reason}".strip()
        for (noun, reason), names in alike.items()
    )
