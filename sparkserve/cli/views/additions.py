"""Shows what `add` changed."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.core.finding import Finding
from sparkserve.library.additions import Addition, hide_secrets
from sparkserve.store.servers import ServerRecord


class _Change(Struct, rename={"old": "from", "new": "to"}):
    old: object
    new: object


class AdditionReport(Struct):
    name: str | None
    path: Path
    entry: dict[str, object]
    changes: dict[str, _Change]


def describe_addition(
    added: Addition, findings: Sequence[Finding], gateway: ServerRecord | None
) -> Result[AdditionReport]:
    """Return the result of `add`. `gateway` is the running one, if it serves the entry."""
    name, path = added.name or "[defaults]", added.before.path
    if not added.changes:
        title = f"{name} in {path} is like that already."
    elif added.replaced_model:
        title = f"Replaced the model of {name} in {path}. See its plan with: {shlex.join(['sparkserve', 'plan', name])}"
    elif added.old_table or not added.name:
        title = f"Changed {name} in {path}:"
    elif gateway:
        title = f"Wrote {name} to {path}. The gateway serves it at {gateway.url}/v1 from its first request on."
    else:
        words = ["up", name] if "model" in added.table else ["serve"]
        title = f"Wrote {name} to {path}. Serve it with: {shlex.join(['sparkserve', *words])}"
    changes = {key: _Change(old, new) for key, old, new in _list_changes(added)}
    entry = {key: hide_secrets(key, value) for key, value in added.table.items()}
    report = AdditionReport(added.name, path, entry, changes)
    warnings = [replace(finding, level="warning") if finding.level == "error" else finding for finding in findings]
    return Result(report, [output.sanitize(title), *format_changes(added)], warnings)


def format_changes(added: Addition) -> Iterator[str]:
    for key, old, new in _list_changes(added):
        was = "" if old is None else f" (was {_format_value(key, old)})"
        yield output.sanitize(f"  {key} is unset{was}" if new is None else f"  {key} = {_format_value(key, new)}{was}")


def _list_changes(added: Addition) -> list[tuple[str, Any, Any]]:
    return [(key, hide_secrets(key, old), hide_secrets(key, new)) for key, (old, new) in added.changes.items()]


def _format_value(key: str, value: Any) -> str:
    return shlex.join(map(str, value)) if key == "args" else json.dumps(value, ensure_ascii=False)
