"""Compares two checkpoints by their headers and their small files."""

import difflib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from sparkserve.checkpoint import contents, files, read, weights
from sparkserve.checkpoint.quantization import Module
from sparkserve.checkpoint.verify import export_faults, integrity
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.finding import Finding
from sparkserve.core.units import join_first

Kind = Literal["changed", "appeared", "vanished"]

_CONFIGS = (files.CONFIG, "generation_config.json", "hf_quant_config.json", "tokenizer_config.json")
_COMPARED_APART = (*_CONFIGS, files.INDEX, "chat_template.jinja", "chat_template.json")


@dataclass(frozen=True)
class Side:
    """One of the two checkpoints that are compared, with its size and its faults."""

    checkpoint: Checkpoint
    bytes: int
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Group:
    """The modules of one component that changed in the same way."""

    name: str
    change: Kind
    layers: tuple[int, ...]
    old: str | None
    new: str | None
    bytes: int
    tensors: int


@dataclass(frozen=True)
class ConfigChange:
    file: str
    key: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Diff:
    old: Side
    new: Side
    groups: tuple[Group, ...]  # the largest first
    settings: tuple[ConfigChange, ...]
    chat_template: tuple[str, ...]  # the lines of a unified diff
    files: Mapping[str, Kind]  # the others that an engine reads
    same_values: bool | None  # None where there are no hashes to tell by

    @property
    def bytes(self) -> int:
        return self.new.bytes - self.old.bytes

    @property
    def unexplained_bytes(self) -> int:
        return self.bytes - sum(group.bytes for group in self.groups)


def compare(old: Snapshot, new: Snapshot, config_defaults: Mapping[str, Mapping[str, Any]]) -> Diff:
    """Return how two snapshots differ in their tensors, configs, chat template and other files."""
    before, after = (_read_side(snapshot, config_defaults) for snapshot in (old, new))
    templates = [(side.checkpoint.chat_template or "").splitlines() for side in (before, after)]
    hashes = [{file.hash for name, file in each.files.items() if files.is_weights(name)} for each in (old, new)]
    group = _group_changes if old.format == new.format else _group_components
    return Diff(
        old=before,
        new=after,
        groups=tuple(sorted(group(before.checkpoint, after.checkpoint), key=lambda g: (-abs(g.bytes), g.name))),
        settings=tuple(_compare_configs(before.checkpoint, after.checkpoint)),
        chat_template=tuple(difflib.unified_diff(templates[0], templates[1], old.label, new.label, lineterm="")),
        files=dict(_compare_files(old, new)) if old.format == new.format else {},
        same_values=None if None in hashes[0] | hashes[1] else hashes[0] == hashes[1],
    )


def _read_side(snapshot: Snapshot, config_defaults: Mapping[str, Mapping[str, Any]]) -> Side:
    survey = integrity.survey_headers(snapshot)
    checkpoint = read.read_checkpoint(snapshot, config_defaults)
    return Side(checkpoint, survey.payload_bytes, (*survey.findings, *export_faults.find_faults(checkpoint)))


def _group_changes(old: Checkpoint, new: Checkpoint) -> list[Group]:
    """Group the modules that differ by component and by kind of change."""
    before, after = contents.list_modules(old), contents.list_modules(new)
    members = defaultdict(set)  # the modules' names within a layer, by component and layer
    changes = defaultdict(list)  # by component and how it changed
    for name in before | after:
        a, b = before.get(name), after.get(name)
        component, layer = contents.place_module(name, (new if b else old).shape.layers)
        member = weights.LAYER.split(name)[-1]
        if component == contents.OTHER:
            component = member
        members[component, layer].add(member)
        if not (a and b and a.tensors == b.tensors):
            changes[component, *_describe_sides(a, b)].append((layer, member, a, b))
    groups = []
    for (component, was, now), changed in changes.items():
        touched, layers = {member for _, member, _, _ in changed}, {layer for layer, _, _, _ in changed}
        if any(members[component, layer] - touched for layer in layers):  # only a part of it changed
            names = sorted({member.rpartition(".")[2] for member in touched})
            component += f" ({join_first(names)})"
        groups.append(
            Group(
                name=component,
                change="changed" if was and now else "appeared" if now else "vanished",
                layers=tuple(sorted(layer for layer in layers if layer is not None)),
                old=was,
                new=now,
                bytes=sum((b.bytes if b else 0) - (a.bytes if a else 0) for _, _, a, b in changed),
                tensors=sum(_count_tensors(b) - _count_tensors(a) for _, _, a, b in changed),
            )
        )
    return groups


def _group_components(old: Checkpoint, new: Checkpoint) -> list[Group]:
    """Compare whole components, for checkpoints in two formats, whose modules have different names."""
    sides: defaultdict[str, tuple[list[Module], list[Module]]] = defaultdict(lambda: ([], []))
    layers: defaultdict[str, set[int]] = defaultdict(set)
    for side, checkpoint in enumerate((old, new)):
        for module in contents.list_modules(checkpoint).values():
            component, layer = contents.place_module(module.name, checkpoint.shape.layers)
            sides[component][side].append(module)
            layers[component] |= set() if layer is None else {layer}
    groups = []
    for component, (before, after) in sides.items():
        was, now = ("/".join(sorted({each.scheme.upper() for each in side})) or None for side in (before, after))
        growth = sum(each.bytes for each in after) - sum(each.bytes for each in before)
        added = sum(map(_count_tensors, after)) - sum(map(_count_tensors, before))
        if growth or was != now:
            change: Kind = "changed" if was and now else "appeared" if now else "vanished"
            groups.append(Group(component, change, tuple(sorted(layers[component])), was, now, growth, added))
    return groups


def _count_tensors(module: Module | None) -> int:
    return sum(group.count for group in module.tensors.values()) if module else 0


def _describe_sides(a: Module | None, b: Module | None) -> tuple[str | None, str | None]:
    """Describe the old and the new version of a module by the first thing in which they differ."""
    if not (a and b) or a.scheme != b.scheme:
        return a.scheme.upper() if a else None, b.scheme.upper() if b else None
    if a.tensors.keys() != b.tensors.keys():
        lost, gained = (", ".join(sorted(x.tensors.keys() - y.tensors.keys())) for x, y in ((a, b), (b, a)))
        if lost and gained:
            return lost, gained
        old, new = a.scheme.upper(), b.scheme.upper()
        return (f"{old} with {lost}", new) if lost else (old, f"{new} with {gained}")
    suffix = next(suffix for suffix in a.tensors if a.tensors[suffix] != b.tensors[suffix])
    x, y = a.tensors[suffix], b.tensors[suffix]
    if x.count != y.count:
        return f"{x.count} a layer", f"{y.count} a layer"
    if x.dtype != y.dtype:
        return f"{x.dtype} {suffix}", f"{y.dtype} {suffix}"
    return "x".join(map(str, x.shape)) or "scalar", "x".join(map(str, y.shape)) or "scalar"


def _compare_configs(old: Checkpoint, new: Checkpoint) -> Iterator[ConfigChange]:
    def walk(file: str, path: tuple[str, ...], a: Any, b: Any) -> Iterator[ConfigChange]:
        if isinstance(a, dict) and isinstance(b, dict) and len(path) < 8:
            for key in a | b:
                yield from walk(file, (*path, key), a.get(key), b.get(key))
        elif json.dumps(a) != json.dumps(b) and path != ("chat_template",):  # as text, since NaN differs from itself
            yield ConfigChange(file, ".".join(path), a, b)

    if old.snapshot.format != new.snapshot.format:  # they have no key in common
        yield ConfigChange("the files", "format", old.snapshot.format, new.snapshot.format)
    elif old.snapshot.format == "gguf":
        yield from walk("the GGUF header", (), old.config, new.config)
    else:
        for name in _CONFIGS:
            yield from walk(name, (), files.read_json(old.snapshot, name), files.read_json(new.snapshot, name))


def _compare_files(old: Snapshot, new: Snapshot) -> Iterator[tuple[str, Kind]]:
    for name in sorted({*old.files, *new.files}):
        a, b = old.files.get(name), new.files.get(name)
        if files.is_weights(name) or name in _COMPARED_APART:
            continue
        if not (a and b):
            yield name, "vanished" if a else "appeared"
        elif a.size != b.size or (a.hash != b.hash if a.hash and b.hash else _has_other_content(old, new, name)):
            yield name, "changed"


def _has_other_content(old: Snapshot, new: Snapshot, name: str) -> bool:
    length = min(old.files[name].size, files.LARGEST_METADATA)
    return files.read(old, name, 0, length) != files.read(new, name, 0, length)
