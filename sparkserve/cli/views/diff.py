"""Shows how two checkpoints differ: in a sentence, on one screen, or as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from msgspec import Struct

from sparkserve.checkpoint import contents
from sparkserve.checkpoint.diff import ConfigChange, Diff, Group, Side
from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.core.finding import sort_findings
from sparkserve.core.units import GIB, plural, size

_MOST_GROUPS, _MOST_SETTINGS, _LONGEST_VALUE = 6, 4, 48
_VALUES = {
    True: "are identical",
    False: "have the same tensors in files with other content",
    None: "have the same tensors (values are not compared)",
}


class _Side(Struct):
    model: str
    commit: str | None
    tensors: int
    bytes: int
    bytes_by_dtype: dict[str, int]
    intact: bool


class DiffReport(Struct):
    summary: str
    old: _Side
    new: _Side
    bytes: int
    unexplained_bytes: int
    groups: Sequence[Group]
    settings: list[ConfigChange]
    chat_template: str | None
    files: Mapping[str, str]
    same_values: bool | None


def describe_diff(diff: Diff) -> Result[DiffReport]:
    return Result(report_diff(diff), _format_diff(diff), sort_findings([*diff.old.findings, *diff.new.findings]))


def report_diff(diff: Diff) -> DiffReport:
    # A config may hold NaN or Infinity, which strict JSON lacks, so they become text.
    settings = [ConfigChange(**json.loads(json.dumps(asdict(each)), parse_constant=str)) for each in diff.settings]
    return DiffReport(
        summarize_diff(diff),
        _report_side(diff.old),
        _report_side(diff.new),
        diff.bytes,
        diff.unexplained_bytes,
        diff.groups,
        settings,
        "\n".join(diff.chat_template) or None,
        diff.files,
        diff.same_values,
    )


def summarize_diff(diff: Diff) -> str:
    if not diff.groups and not diff.bytes:
        values = _VALUES[diff.same_values]
        others = [*dict.fromkeys(s.file for s in diff.settings), *(["the chat template"] if diff.chat_template else [])]
        changed = _join_items([*others, *diff.files])
        return f"The weights {values}, and {changed or 'nothing else that an engine reads'} changed."
    amount = f"{'grew' if diff.bytes > 0 else 'shrank'} by {_format_amount(abs(diff.bytes))}"
    start = f"The weights {amount if diff.bytes else 'kept their size'}"
    if not diff.groups:
        return f"{start}, and the headers do not say why."
    # Name the largest group, and those that matter beside it.
    causes = [group for group in diff.groups[:3] if abs(group.bytes) >= abs(diff.groups[0].bytes) / 10]
    rest = sum(abs(group.bytes) for group in diff.groups[len(causes) :]) + abs(diff.unexplained_bytes)
    link = _choose_link(abs(diff.bytes), rest)
    # A few bytes of scales that come or go can matter as much as the size.
    added_or_removed = [group for group in diff.groups[len(causes) :] if group.change != "changed"]
    also = _join_items([_describe_group(group) for group in added_or_removed[:2]])
    sentence = f"{start}{link} {_join_items([_describe_group(group) for group in causes])}."
    return f"{sentence} Also, {also}." if also else sentence


def _format_diff(diff: Diff) -> Iterator[str]:
    old, new = diff.old.checkpoint, diff.new.checkpoint
    yield from output.hang_text("", summarize_diff(diff))
    yield ""
    before, after = contents.sum_bytes_by_dtype(old), contents.sum_bytes_by_dtype(new)
    counts = contents.count_tensors(old), contents.count_tensors(new)
    added = counts[1] - counts[0]
    amounts = {"weights": (diff.old.bytes, diff.new.bytes)}
    amounts |= {f"  {dtype}": (before.get(dtype, 0), after.get(dtype, 0)) for dtype in before | after}
    rows = [("tensors", f"{counts[0]:,}", f"{counts[1]:,}", f"{added:+,}" if added else "")]
    rows += [(name, _format_amount(a), _format_amount(b), _format_change(b - a)) for name, (a, b) in amounts.items()]
    rows.append(("integrity", _describe_integrity(diff.old), _describe_integrity(diff.new), ""))
    labels = [each.snapshot.label.removeprefix(f"{old.snapshot.repo}@") for each in (old, new)]
    yield from output.format_table(("", *map(output.sanitize, labels), "CHANGE"), rows)
    if diff.groups or diff.bytes:
        yield ""
        yield from output.format_table(("GROUP", "LAYERS", "WHAT HAPPENED", "CHANGE"), _tabulate_groups(diff))
    yield ""
    yield from map(output.sanitize, _describe_small_files(diff))


def _report_side(side: Side) -> _Side:
    checkpoint, is_intact = side.checkpoint, all(finding.level != "error" for finding in side.findings)
    tensors, by_dtype = contents.count_tensors(checkpoint), contents.sum_bytes_by_dtype(checkpoint)
    return _Side(checkpoint.name, checkpoint.snapshot.commit, tensors, side.bytes, by_dtype, is_intact)


def _choose_link(change: int, rest: int) -> str:
    """Return the words between a change of size and its causes, which leave `rest` bytes unexplained."""
    if not change:
        return ", but"
    if rest > change / 2:
        return ", partly because"
    return ", mostly because" if rest > change / 100 else " because"


def _describe_integrity(side: Side) -> str:
    return plural(len(side.findings), "finding") if side.findings else "intact"


def _describe_group(group: Group) -> str:
    noun = "layers" if len(group.layers) > 1 else "layer"
    where = f" of {noun} {contents.format_ranges(group.layers)}" if group.layers else ""
    what = f"went from {group.old} to {group.new}" if group.change == "changed" else group.change
    return f"the {group.name}{where} {what}"


def _tabulate_groups(diff: Diff) -> Iterator[tuple[str, ...]]:
    for group in diff.groups[:_MOST_GROUPS]:
        what = f"{group.old} to {group.new}" if group.change == "changed" else group.change
        yield group.name, contents.format_ranges(group.layers), what, _format_change(group.bytes)
    if rest := diff.groups[_MOST_GROUPS:]:
        yield plural(len(rest), "smaller group"), "", "see --json", _format_change(sum(group.bytes for group in rest))
    yield "unexplained", "", "", _format_change(diff.unexplained_bytes) if diff.unexplained_bytes else "nothing"


def _describe_small_files(diff: Diff) -> Iterator[str]:
    for setting in diff.settings[:_MOST_SETTINGS]:
        yield f"{setting.file}: {setting.key} {_describe_config_change(setting)}"
    if rest := diff.settings[_MOST_SETTINGS:]:
        yield f"{plural(len(rest), 'more setting')} changed; see --json."
    if diff.chat_template:
        added, removed = (sum(line.startswith(sign) for line in diff.chat_template[2:]) for sign in "+-")
        yield f"The chat template changed: {plural(added, 'line')} added and {removed} removed; see --json."
    else:
        yield f"The {'chat template is' if diff.settings else 'configs and the chat template are'} the same."
    if diff.files:
        yield f"Other files: {_join_items([f'{name} {change}' for name, change in diff.files.items()])}."


def _describe_config_change(setting: ConfigChange) -> str:
    old, new = setting.old, setting.new
    if old is None or new is None:
        return "was removed" if new is None else f"is new: {_shorten_value(new)}"
    if isinstance(old, list) and isinstance(new, list):
        moves = {"gained": [x for x in new if x not in old], "lost": [x for x in old if x not in new]}
        if parts := [f"{verb} {_shorten_value(items)}" for verb, items in moves.items() if items]:
            return " and ".join(parts)
    return f"went from {_shorten_value(old)} to {_shorten_value(new)}"


def _shorten_value(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _join_items(items: Sequence[str]) -> str:
    if len(items) > 5:
        items = [*items[:4], f"{len(items) - 4} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def _format_amount(count: int) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB / 2 else size(count)


def _format_change(count: int) -> str:
    return f"{'+' if count > 0 else '-'}{_format_amount(abs(count))}" if count else ""
