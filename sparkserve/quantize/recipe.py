"""Decides, from a checkpoint's tensors, which layers a build converts and why each of the others stays."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from sparkserve.checkpoint import headers, weights
from sparkserve.core.errors import InputError
from sparkserve.core.units import ceil_div
from sparkserve.quantize.knowledge import BuildFormat, BuildKnowledge, Fusion, Keep
from sparkserve.quantize.matrices import Matrix, list_matrices
from sparkserve.quantize.source import SourceModel

Group = tuple[Matrix, ...]  # what an engine loads as one matrix

_BLOCK = re.compile(rf".*?{weights.LAYER.pattern}[^.]+")  # such as a layer's attention, or its MLP
_EXPERTS = re.compile(r"(.+\.experts)\.\d+\.")
_VECTORS = Keep("norms and biases", "They are not matrices.")
_UNKNOWN = Keep("other layers", "They are not known to be linear layers that the engines can read quantized.")
_ASKED = Keep("--keep", "You asked for it.")


@dataclass(frozen=True)
class BuildRecipe:
    """What becomes of each tensor of a source."""

    format: BuildFormat
    groups: tuple[Group, ...]  # those that are converted
    kept: Mapping[str, Keep]  # by the name of each tensor that is copied

    @property
    def matrices(self) -> Iterator[Matrix]:
        return (matrix for group in self.groups for matrix in group)

    def list_tensors(self, matrix: Matrix) -> list[tuple[str, str, tuple[int, ...]]]:
        """Return the name, dtype and shape of each tensor that a matrix becomes."""
        rows, columns, block = matrix.rows, matrix.columns, self.format.block
        parts: dict[str, tuple[str, tuple[int, ...]]]
        if self.format.bits == 4:
            parts = {"weight_packed": ("U8", (rows, columns // 2)), "weight_scale": ("F8_E4M3", (rows, columns // 16))}
            parts["weight_global_scale"] = "F32", (1,)
        else:
            scales = (ceil_div(rows, block), columns // block) if block else (rows, 1)
            parts = {"weight": ("F8_E4M3", (rows, columns)), "weight_scale": (matrix.dtype, scales)}
        if self.format.calibrated:
            parts["input_global_scale"] = "F32", (1,)
        return [(f"{matrix.module}.{suffix}", *part) for suffix, part in parts.items()]


def make_recipe(
    source: SourceModel, target: BuildFormat, knowledge: BuildKnowledge, keep: Sequence[str], *, linear_attention: bool
) -> BuildRecipe:
    """Return the recipe for one format. `keep` has the user's patterns for layers that stay."""
    names = [name for entries in source.shards.values() for name in entries]
    keeps = [each for each in knowledge.keeps if not (each.optional and linear_attention)]
    rules = _Rules(keeps, names, source.checkpoint.shape.layers)
    matrices = list(list_matrices(source.shards))
    _require_matches(keep, matrices)
    groups = list(_group_fused(matrices, knowledge.fusions))

    def find_reason(matrix: Matrix, is_fused: bool) -> Keep | None:
        if found := rules.find(matrix.module):
            return found
        if matrix.module.rpartition(".")[2] not in knowledge.linear or not weights.LAYER.search(matrix.module):
            return _UNKNOWN
        if any(_is_asked(matrix.module, pattern) for pattern in keep):
            return _ASKED
        return _check_shape(matrix, target, is_joined=is_fused or bool(_EXPERTS.match(matrix.module)))

    reasons: dict[str, Keep] = {}
    for group in groups:
        for matrix in group:
            if reason := find_reason(matrix, len(group) > 1):
                reasons.setdefault(_name_unit(group), reason)
    converted = tuple(group for group in groups if _name_unit(group) not in reasons)
    by_tensor = {matrix.tensor: reasons.get(_name_unit(group)) for group in groups for matrix in group}
    kept = {}
    for entries in source.shards.values():
        for name, entry in entries.items():
            if name not in by_tensor:
                other = _UNKNOWN if len(entry.shape) > 1 else _VECTORS
                kept[name] = rules.find(name_module(name)) or other
            elif reason := by_tensor[name]:
                kept[name] = reason
    return BuildRecipe(target, converted, kept)


def name_module(tensor: str) -> str:
    """Return the name of the module that holds a tensor."""
    return tensor.rpartition(".")[0] or tensor


class _Rules:
    """Finds the entry of the profiles that keeps a module."""

    def __init__(self, keeps: Sequence[Keep], tensors: Sequence[str], layers: int) -> None:
        self._keeps, self._layers = keeps, layers
        folded = set(map(headers.fold_name, tensors))
        self._blocks = {
            each: {_name_block(name) for name in folded if re.search(each.beside, name)} - {""}
            for each in keeps
            if each.beside
        }
        self._find_folded = cache(self._match)  # a large MoE has 100,000 matrices, and few kinds

    def find(self, module: str) -> Keep | None:
        return self._find_folded(headers.fold_name(module))

    def _match(self, module: str) -> Keep | None:
        part = weights.classify_tensor(f"{module}.weight", self._layers)
        for each in self._keeps:
            is_named = each.module and re.search(each.module, module)
            if is_named or each.part == part or _name_block(module) in self._blocks.get(each, ()):
                return each
        return None


def _name_block(name: str) -> str:
    return found[0] if (found := _BLOCK.match(name)) else ""


def _name_unit(group: Group) -> str:
    """Name what must be converted all or none: a fused group, or all the experts of a layer."""
    return found[1] if (found := _EXPERTS.match(group[0].module)) else group[0].module


def _group_fused(matrices: Sequence[Matrix], fusions: Sequence[Fusion]) -> Iterator[Group]:
    siblings: defaultdict[str, dict[str, Matrix]] = defaultdict(dict)
    for matrix in matrices:
        parent, _, leaf = matrix.module.rpartition(".")
        siblings[parent][leaf] = matrix
    for left in siblings.values():
        for fusion in fusions:
            if all(part in left for part in fusion.parts):
                yield tuple(left.pop(part) for part in (*fusion.parts, *fusion.optional) if part in left)
        yield from ((matrix,) for matrix in left.values())


def _check_shape(matrix: Matrix, target: BuildFormat, *, is_joined: bool) -> Keep | None:
    """Return the reason to keep a matrix whose shape the format cannot take, or None."""
    step = target.block or target.multiple
    if matrix.columns % step == 0 and matrix.rows % (step if is_joined else target.multiple) == 0:
        return None
    return Keep("layers of another shape", f"{target.name} needs widths that are multiples of {step}.")


def _is_asked(module: str, pattern: str) -> bool:
    """Return True if a pattern of --keep matches whole words of a module's name, anywhere in it."""
    return fnmatchcase(f".{module}.", f"*.{pattern.strip('.')}.*")


def _require_matches(patterns: Sequence[str], matrices: Sequence[Matrix]) -> None:
    for pattern in patterns:
        if not any(_is_asked(matrix.module, pattern) for matrix in matrices):
            fix = "Give part of a layer's name, such as down_proj, self_attn, layers.0 or 'layers.3?.mlp'."
            raise InputError(f"--keep {pattern} matches no layer of the model.", fix, code="bad-keep")
