"""The profiles in force. Shipped files come first, then plug-ins', then the user's; later ones win."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sparkserve import disk
from sparkserve.catalog import documents, folders
from sparkserve.core import placeholders
from sparkserve.core.chat import WireFormat
from sparkserve.core.errors import InputError, warn
from sparkserve.core.finding import Finding
from sparkserve.core.rules import DraftTarget, KnownDraft, Rename, Rule, Rulebook
from sparkserve.core.table import Table

T = TypeVar("T")


def list_paths(kind: str) -> list[Path]:
    """List the profile files of one kind. A later file takes the place of an earlier one with the same name."""
    found: dict[str, Path] = {}
    for root in (
        folders.locate_shipped("profiles"),
        *folders.list_plugin_profiles(),
        folders.locate_user_folder("profiles"),
    ):
        for path in sorted((root / kind).glob("*.toml")):
            found.pop(path.name, None)
            found[path.name] = path
    return list(found.values())


def read(path: Path, schema: str) -> dict[str, Any]:
    document = documents.parse(path)
    if not path.is_relative_to(folders.locate_shipped("profiles")):  # the tests validate those
        documents.validate(document, documents.load_schema(schema), path)
    return document


def load(kind: str, schema: str | None = None) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the path and content of each profile of one kind. A plug-in's broken one is skipped with a warning."""
    for path in list_paths(kind):
        try:
            yield path, read(path, schema or kind)
        except InputError as error:
            if not any(path.is_relative_to(folder) for folder in folders.list_plugin_profiles()):
                raise
            message = f"A plug-in's profile was skipped. {error.message}"
            warn(Finding("warning", "plugin", message, "Upgrade or uninstall the plug-in."))


def load_by_name(kind: str) -> dict[str, dict[str, Any]]:
    return cache_shipped([kind], dict[str, dict[str, Any]], lambda: {path.stem: found for path, found in load(kind)})


def load_rulebook() -> Rulebook:
    return cache_shipped(["rules", "families", "failures", "formats", "drafts"], Rulebook, _read_rulebook)


def cache_shipped(kinds: list[str], result_type: type[T], read_all: Callable[[], T]) -> T:
    """Return the result of `read_all`, cached on disk while these kinds have only shipped files.

    Other files may have something to warn of at each reading.
    """
    found, shipped = [path for kind in kinds for path in list_paths(kind)], folders.locate_shipped("profiles")
    if not all(path.parent.parent == shipped for path in found):
        return read_all()
    return disk.cache_result(kinds[0], [(str(path), path.stat().st_mtime_ns) for path in found], result_type, read_all)


def _read_rulebook() -> Rulebook:
    rules: list[Rule] = []
    renames: list[Rename] = []
    targets: list[DraftTarget] = []
    defaults: dict[str, dict[str, Any]] = {}
    files = [*load("families", "rules"), *load("rules"), *_load_foreseen_failures()]
    files.sort(key=lambda file: file[0].is_relative_to(folders.locate_user_folder("profiles")))
    for _, document in files:
        for entry in document.get("rule", []):
            when = document.get("when", {}) | entry.get("when", {})
            rules.append(msgspec.convert(entry | {"when": when, "trials": entry.get("try", {})}, Rule))
        renames += msgspec.convert(document.get("rename", []), list[Rename])
        targets[:0] = [DraftTarget(model, (KnownDraft(repo),)) for model, repo in document.get("drafts", {}).items()]
        defaults |= document.get("config_defaults", {})
    return Rulebook(tuple(rules), tuple(renames), (*targets, *_read_draft_targets()), defaults, tuple(_read_formats()))


def _load_foreseen_failures() -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each file of failure signatures as a file of rules, with a rule for each `foresee` entry."""
    for path, document in load("failures"):
        failures = document.get("failure", [])
        rules = {"rule": [_make_rule(failure, case) for failure in failures for case in failure.get("foresee", [])]}
        if not path.is_relative_to(folders.locate_shipped("profiles")):
            documents.validate(rules, documents.load_schema("rules"), path)
        yield path, rules


def _make_rule(failure: dict[str, Any], case: dict[str, Any]) -> dict[str, Any]:
    """Return the rule that reports a failure before the start, in its signature's words."""
    why, fix = (placeholders.fill_values(failure[key], case.get("values", {}).get) for key in ("why", "fix"))
    return {key: case[key] for key in ("unless", "set", "env") if key in case} | {
        "when": ({"engine": failure["engine"]} if "engine" in failure else {}) | case["when"],
        "refuse" if case.get("certain", True) else "warn": failure["code"],
        "why": f"{why} {case.get('why', '')}".strip(),
        "fix": case.get("fix", fix),
        "source": case.get("source", failure["source"]),
    }


def _read_draft_targets() -> Iterator[DraftTarget]:
    """Yield the models that have known drafts, later files first, so that the user's drafts are tried first."""
    for _, document in reversed(list(load("drafts"))):
        yield from msgspec.convert(document.get("target", []), list[DraftTarget])


def _read_formats() -> Iterator[WireFormat]:
    """Yield the tool and reasoning formats, later files first, since the first of two equal formats wins."""
    for _, document in reversed(list(load("formats"))):
        for kind in ("tool", "reasoning"):
            for entry in document.get(f"{kind}_format", []):
                yield msgspec.convert(entry | {"setting": f"{kind}_parser"}, WireFormat)


def list_table_paths(engine: str) -> dict[str, Path]:
    """Return the paths of an engine's tables, by release."""
    return {path.stem.removeprefix(f"{engine}-"): path for path in list_paths("engines") if _is_table_of(path, engine)}


def read_table(path: Path) -> Table:
    return msgspec.convert(read(path, "engines"), Table)


def _is_table_of(path: Path, engine: str) -> bool:
    name, _, release = path.stem.rpartition("-")
    return name == engine and any(map(str.isdigit, release[:2]))  # as in 0.25.1 or b9222
