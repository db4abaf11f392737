"""Shows what `rm`, `prune` and `engine rm` would delete, asks, and says what was done."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.core.finding import Finding
from sparkserve.core.units import GIB, join_first, size
from sparkserve.library.cleanup.items import Item
from sparkserve.library.cleanup.removal import Kept, Removal

_MOST_SPARED = 3


class _Entry(Struct):
    name: str
    entry: object


class _Pin(Struct):
    name: str
    path: Path


class _Item(Struct):
    kind: str
    name: str
    path: Path
    bytes: int


class _Deletion(_Item):
    deleted: bool


class _Kept(_Item):
    used_by: Sequence[str]
    spared: str | None


class RemovalReport(Struct):
    entries: list[_Entry]
    pins: list[_Pin]
    items: list[_Deletion]
    kept: list[_Kept]
    freed_bytes: int


def confirm_deletions(planned: Removal, *, yes: bool) -> bool:
    """List what would be deleted, and ask. The list comes first, so that it is there after an interruption."""
    if not planned.deletions:
        return False
    rows = ((item.kind, item.name, size(item.bytes), item.place) for item in planned.deletions)
    output.print_preview(output.format_table(("TO DELETE", "NAME", "FREES", "PATH"), rows), planned.findings)
    question = f"Delete {'it' if len(planned.deletions) == 1 else 'these'}, and free {_total(planned.deletions)}?"
    return yes or (output.can_ask() and output.confirm(question))


def describe_removal(planned: Removal, done: Removal | None, exit_code: int = 0) -> Result[RemovalReport]:
    """Return the result of a removal. `done` is None where no file was deleted."""
    deleted, kept = [*planned.kept_kv, *(done.deletions if done else ())], (done or planned).kept
    unpinned = [*planned.pins, *(done.engine_pins if done else ())]
    report = RemovalReport(
        [_Entry(name, entry) for name, entry in planned.entries.items()],
        [_Pin(name, path) for path, name in unpinned],
        [_Deletion(*_identify_item(item), item in deleted) for item in (*planned.kept_kv, *planned.deletions)],
        [_Kept(*_identify_item(each.item), each.users, each.item.spared or None) for each in kept],
        sum(item.bytes for item in deleted),
    )
    lines = [f"Removed the entry {name} from {planned.project.config}." for name in planned.entries]
    lines += [f"Removed the pin of {name} from {path}." for path, name in unpinned]
    lines += [f"Erased the KV that {item.name} had kept." for item in planned.kept_kv]
    lines += _format_kept(kept)
    lines.append(f"Freed {_total(deleted)}." if deleted else "No file was deleted.")
    shown_already = planned.deletions and not output.wants_json()
    findings = [*(() if shown_already else planned.findings), *_list_leftovers(deleted)]
    if planned.deletions and not done:
        fix = f"Run {'`sparkserve prune`' if planned.entries else 'this again'} on a terminal, or with --yes."
        findings.append(Finding("note", "not-deleted", f"{_total(planned.deletions)} can be freed.", fix))
    return Result(report, map(output.sanitize, lines), findings, exit_code)


def _identify_item(item: Item) -> tuple[str, str, Path, int]:
    return item.kind, item.name, item.place, item.bytes


def _format_kept(kept: Sequence[Kept]) -> Iterator[str]:
    """Yield a line for each item that stays. Other tools' downloads, which may be hundreds, are only counted."""
    for each in kept:
        if each.users and not each.item.spared:
            yield f"Kept {each.item.name}: it is used by {join_first(each.users)}."
    spared = [each.item for each in kept if each.item.spared]
    if len(spared) > _MOST_SPARED:
        yield f"Spared {len(spared)} that are not sparkserve's own ({_total(spared)})."
    else:
        yield from (f"Spared {item.name}: {item.spared}." for item in spared)


def _list_leftovers(deleted: Sequence[Item]) -> Iterator[Finding]:
    for item in deleted:
        if item.edits:
            names = join_first([path.name for path in item.edits])
            yield Finding("note", "edited", f"Your {names} stays in {item.path}.", "")
    if (linked := sum(item.shared_bytes for item in deleted if item.kind == "engine")) > GIB / 10:
        message = f"Another {size(linked)} is shared with uv's cache or with other environments."
        yield Finding("note", "shared-files", message, "To empty that cache, run: uv cache clean")


def _total(items: Sequence[Item]) -> str:
    return size(sum(item.bytes for item in items))
