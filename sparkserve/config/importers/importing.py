"""Writes the launches of a file to sparkserve.toml."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.config.importers import entry, reading
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.engines.cmdline import remarks
from sparkserve.store import config


@dataclass(frozen=True)
class Imported:
    entries: list[entry.ImportedEntry]
    findings: list[Finding]


def import_file(path: Path, name: str | None) -> Imported:
    """`name` picks one of several launches, or else names the only one."""
    # Not the shell's other variables, or a secret among them would be written down.
    inherited = {"HOME": str(Path.home()), "USER": os.environ.get("USER") or Path.home().name}
    folder = path.absolute().parent
    file = reading.read_file(path, inherited | {"PWD": str(folder)}, folder)
    has_several = sum(bool(source.invocation) for source in file.sources) > 1
    made, omissions = [], []
    for source in [file.pick_source(name)] if name and has_several else file.sources:
        try:
            one = entry.build_entry(source, file.reading)
            one.name, one.values = name or one.name, config.drop_unset(one.values)
            options = {key: value for key, value in one.values.items() if key != "model"}
            Options.parse(options | {"name": one.name}, one.name)
            made.append(one)
        except InputError as error:
            message = f"{source.name or path.name} was left out. {error.message}"
            omissions.append(file.redact_finding(Finding("warning", "not-imported", message, error.fix)))
    if not made:
        reasons = "".join(f"\n{finding.message}" for finding in omissions)
        raise InputError(f"Nothing in {path} can be imported.{reasons}", reading.FORMATS, code="nothing-to-import")
    findings = []
    for one, stored in zip(made, config.add_new_entries([(one.name, one.values) for one in made]), strict=True):
        one.name, one.lost = stored, [file.redact(each) for each in one.lost]
        findings += [Finding("warning", "not-carried", f"{one.name} is without {each}.") for each in one.lost]
    # The entry is what the author meant, so damage to the file is no error here.
    noted = remarks.list_findings(remark for one in made for remark in one.remarks)
    softened = (replace(each, level="warning") if each.level == "error" else each for each in noted)
    return Imported(made, [*omissions, *map(file.redact_finding, softened), *findings])
