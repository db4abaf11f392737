"""The `import` command: writes the launches of a file to sparkserve.toml."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from sparkserve.catalog import documents
from sparkserve.core.command import LOOPBACK
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options, drop_unset, parse_values
from sparkserve.core.project import Project
from sparkserve.launchfiles import import_entry, reading
from sparkserve.launchfiles.formats.source import Source
from sparkserve.launchfiles.import_entry import ImportedEntry
from sparkserve.launchfiles.shell import caveats, unknowns
from sparkserve.resolve import gateway_entries
from sparkserve.store import config, trust
from sparkserve.store.config import ConfigFile
from sparkserve.store.config_schema import build_schema

_MOST_NAMES = 6
_COUNTABLE = re.compile(
    r"(the (?:setting|command|variable|wrapper|object|container option|container)) ([^,]+)(, which is .*)?"
)


@dataclass(frozen=True)
class Imported:
    entries: list[ImportedEntry]
    findings: list[Finding]


def import_file(path: Path, name: str | None, project: Project) -> Imported:
    """Add a file's launches to sparkserve.toml as entries.

    `name` picks one of several launches, or else names the only one.
    """
    # The shell's other variables are left out, or a secret among them would be written down.
    inherited = {"HOME": str(Path.home()), "USER": os.environ.get("USER") or Path.home().name}
    folder = path.absolute().parent
    file = reading.read_file(path, inherited | {"PWD": str(folder)}, folder)
    made, omissions, before = [], [], config.load_file(project.config)
    for source in _pick_sources(file, name):
        try:
            one = import_entry.build_entry(source, file.reading)
            one.name, one.values = name or one.name, drop_unset(one.values)
            _check_entry(one, before, project)
            made.append(one)
        except InputError as error:
            message = f"{source.name or path.name} was left out. {error.message}"
            omissions.append(file.redact_finding(Finding("warning", "not-imported", message, error.fix)))
    if not made:
        reasons = "".join(f"\n{finding.message}" for finding in omissions)
        fix = " ".join(dict.fromkeys(finding.fix for finding in omissions if finding.fix)) or reading.FORMATS
        raise InputError(f"Nothing in {path} can be imported.{reasons}", fix, code="nothing-to-import")
    _drop_taken_aliases(made, before)
    stored = config.add_new_entries(project.config, [(one.name, one.values) for one in made])
    for one, stored_name in zip(made, stored, strict=True):
        one.name = stored_name
    trust.grant(project.config, {one.name: config.convert_values(one.values) for one in made})
    config.edit_file(project.config, lambda found: _add_presets(found, made))
    for one in made:
        one.lost, one.unplanned = list(dict.fromkeys(map(file.redact, one.lost))), file.redact(one.unplanned)
    # The entry is what the author meant, so damage to the file is no error here.
    noted = caveats.list_findings(caveat for one in made for caveat in one.caveats)
    softened = (replace(each, level="warning") if each.level == "error" else each for each in noted)
    return Imported(made, [*omissions, *map(file.redact_finding, softened), *_list_losses(made)])


def _pick_sources(file: reading.LaunchFile, name: str | None) -> list[Source]:
    servers = [source for source in file.sources if source.is_server]
    if not name or len(servers) < 2:
        return file.sources
    return [next((source for source in servers if source.name == name), None) or file.pick_source(name)]


def _check_entry(one: ImportedEntry, found: ConfigFile, project: Project) -> None:
    """Raise InputError if the entry could not be read back. One with a model is also kept to this machine."""
    if "model" in one.values:
        if found.defaults.get("host", LOOPBACK) != LOOPBACK:
            one.values.setdefault("host", LOOPBACK)
        parse_values({key: value for key, value in one.values.items() if key != "model"} | {"name": one.name}, one.name)
        return
    for key in ("url", "remote_name"):
        if not unknowns.is_known(text := one.values.get(key, "")):
            raise InputError(f"Its {key}, {text}, is not known here.", "Write the value out, and import again.")
    alone = {one.name: config.convert_values(one.values)}
    documents.validate({"models": alone}, build_schema(), found.path)
    gateway_entries.read_entry(one.name, ConfigFile(found.path, models=alone), Options(project=project))


def _drop_taken_aliases(entries: Sequence[ImportedEntry], before: ConfigFile) -> None:
    """Leave each alias to the first entry that answers to it, since a gateway serves no two with one name."""
    # What an earlier import stored of these same entries is no other entry.
    again = [config.convert_values(one.values | {"aliases": None}) for one in entries]
    others = (key for key, values in before.models.items() if drop_unset({**values, "aliases": None}) not in again)
    names = {name for key in others for name in before.list_names(key)} | {one.name for one in entries}
    for one in entries:
        aliases = one.values.get("aliases", ())
        if taken := [alias for alias in aliases if alias in names and alias != one.name]:
            one.values = drop_unset(one.values | {"aliases": [alias for alias in aliases if alias not in taken]})
            one.lost.append(f"the aliases that another entry has ({', '.join(taken)})")
        names.update(aliases)


def _add_presets(found: ConfigFile, entries: Sequence[ImportedEntry]) -> ConfigFile:
    """Return the config with the entries' presets, but for those whose names stand for something else."""
    presets = dict(found.presets)
    for one in entries:
        wanted, one.presets = one.presets, {}
        for name, preset in wanted.items():
            name, preset = one.name if name == preset.model else name, msgspec.structs.replace(preset, model=one.name)
            is_free = name and unknowns.is_known(name) and found.find_entry(name) in (None, one.name)
            if is_free and presets.setdefault(name, preset) == preset:
                one.presets[name] = preset
            else:
                one.lost.append(f"the filters for {name}, since that name is taken or not known here")
    return msgspec.structs.replace(found, presets=presets)


def _list_losses(entries: Sequence[ImportedEntry]) -> Iterator[Finding]:
    """Yield one finding for the keys, and one for each set of entries that lost the same things."""
    if keyed := [one.name for one in entries if one.has_key]:
        message = f"The API key of {_join_names(keyed)} was not imported, so only this machine is served."
        fix = "Export SPARKSERVE_API_KEY before up or serve. For each key of a gateway, run: sparkserve key add NAME"
        yield Finding("warning", "key-not-carried", message, fix)
    for reason in dict.fromkeys(one.unplanned for one in entries if one.unplanned):
        kept = _join_names([one.name for one in entries if one.unplanned == reason])
        yield Finding("warning", "not-planned", f"Kept as a command, with no plan or pin: {kept}, since {reason}.")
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
