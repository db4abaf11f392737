"""Divides a recipe into the files of a build, and describes the work for `worker.py`."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from sparkserve.core.units import GIB
from sparkserve.quantize.ignore_list import list_ignored
from sparkserve.quantize.knowledge import BuildKnowledge
from sparkserve.quantize.recipe import BuildRecipe, Group
from sparkserve.quantize.source import SourceModel

_PART_BYTES = 2 * GIB  # of the source. It bounds the memory, and the work that a kill can lose.
_TOOL_BYTES = 2 * GIB  # of Python and torch
_WORKING_COPIES = 12  # of a 16-bit matrix, while the tool converts it in 32 bits


class BuildPart(Struct, frozen=True):
    """One file of a build."""

    name: str
    copies: list[tuple[str, str]]  # the file and the name of each tensor that stays as it is
    groups: list[Group]
    source_bytes: int


class BuildJob(Struct, frozen=True):
    """All that decides a build's weights, and where to compute them."""

    architecture: str
    scheme: str
    packing: str  # compressed-tensors' name for how the weights are stored
    shares_scale: bool
    ignore: list[str]
    parts: list[BuildPart]
    samples: Sequence[str]  # to calibrate on
    trust_remote_code: bool = False
    device: str = "cpu"

    def estimate_memory(self) -> tuple[int, int]:
        """Return the bytes that converting takes on the host, and those that it takes on its device."""
        largest = max(sum(matrix.bytes for matrix in group) for part in self.parts for group in part.groups)
        return _TOOL_BYTES + max(part.source_bytes for part in self.parts), _WORKING_COPIES * largest


def make_job(source: SourceModel, recipe: BuildRecipe, knowledge: BuildKnowledge, samples: Sequence[str]) -> BuildJob:
    parts = list(_divide(source, recipe))
    named = [
        structs.replace(part, name=f"model-{number:05}-of-{len(parts):05}.safetensors")
        for number, part in enumerate(parts, 1)
    ]
    is_nvfp4 = recipe.format.bits == 4
    packing = "nvfp4-pack-quantized" if is_nvfp4 else "float-quantized"
    ignore = list_ignored(source, recipe, knowledge.fusions)
    return BuildJob(source.checkpoint.architecture, recipe.format.scheme, packing, is_nvfp4, ignore, named, samples)


def _divide(source: SourceModel, recipe: BuildRecipe) -> Iterator[BuildPart]:
    """Yield a part for each file of the source, or several for a large one. A fused group goes with its first layer."""
    items: dict[str, list[tuple[str | Group, int]]] = {file: [] for file in source.shards}
    for file, entries in source.shards.items():
        kept = ((name, entry.data_offsets) for name, entry in entries.items() if name in recipe.kept)
        items[file] += [(name, end - start) for name, (start, end) in kept]
    for group in recipe.groups:
        items[group[0].file].append((group, sum(matrix.bytes for matrix in group)))
    for file, waiting in items.items():
        for batch in _cut_batches(waiting):
            copies = [(file, item) for item, _ in batch if isinstance(item, str)]
            groups = [item for item, _ in batch if not isinstance(item, str)]
            yield BuildPart("", copies, groups, sum(length for _, length in batch))


def _cut_batches(items: list[tuple[str | Group, int]]) -> Iterator[list[tuple[str | Group, int]]]:
    start = total = 0
    for index, (_, length) in enumerate(items):
        if total and total + length > _PART_BYTES:
            yield items[start:index]
            start, total = index, 0
        total += length
    if items:
        yield items[start:]
