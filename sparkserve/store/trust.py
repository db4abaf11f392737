"""Which entries this user has agreed to, of those that run a program or reach another machine.

Configs are cloned and pulled, so the record lies in the user's own folder. A yes is for one entry of one file, as
that entry then stood.
"""

import hashlib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from sparkserve import disk
from sparkserve.core.errors import InputError
from sparkserve.store import formats
from sparkserve.store.config import ConfigFile

VERSION = 1
_ACTS = {"command": "runs a program", "url": "sends prompts to another server", "hosts": "runs on other machines"}

Table = Mapping[str, Any]


class _Record(Struct):
    version: int = VERSION
    configs: dict[str, dict[str, str]] = {}  # by a config's path: a digest of each entry, by its key


def locate_record() -> Path:
    return disk.locate_state_folder() / "trusted.json"


def describe_act(table: Table) -> str | None:
    """Return what an entry does that needs a yes, or None if it needs none."""
    return next((act for key, act in _ACTS.items() if key in table), None)


def list_untrusted(found: ConfigFile) -> list[str]:
    if not (doubtful := {key: table for key, table in found.models.items() if describe_act(table)}):
        return []
    agreed = _read_record().configs.get(_identify_config(found.path), {})
    return [key for key, table in doubtful.items() if agreed.get(key) != _digest_entry(table)]


def require_trusted(found: ConfigFile, key: str) -> None:
    if key in list_untrusted(found):
        message = (
            f"{key} {describe_act(found.models[key])}, and you have not agreed to it as it stands in {found.path}."
        )
        raise InputError(message, f"Read it and say yes with: sparkserve trust {shlex.quote(key)}", code="untrusted")


def grant(config: Path, entries: Mapping[str, Table]) -> None:
    """Record a yes to these entries. Pass the tables that the user typed or was shown, never ones read afresh."""
    if digests := {key: _digest_entry(table) for key, table in entries.items() if describe_act(table)}:
        with disk.hold_lock(locate_record()):
            record = _read_record()
            record.configs.setdefault(_identify_config(config), {}).update(digests)
            formats.write_state(locate_record(), record)


def _read_record() -> _Record:
    return formats.read_state(locate_record(), _Record, VERSION)


def _identify_config(path: Path) -> str:
    """Return a config's path. A link to the file counts as another, since its programs run in the link's folder."""
    return (path.parent.resolve() / path.name).as_uri()


def _digest_entry(table: Table) -> str:
    return hashlib.sha256(msgspec.json.encode(table, order="sorted")).hexdigest()
