"""Writes the `ignore` list of a build's config, which tells an engine the layers that are not quantized.

An engine does not call a layer what the checkpoint does: it moves prefixes, fuses layers and renames draft heads. So
each kept layer is listed by its exact name, which an engine translates, and by a pattern that needs no translation.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from sparkserve.checkpoint import headers, weights
from sparkserve.quantize.knowledge import Fusion
from sparkserve.quantize.recipe import BuildRecipe, name_module
from sparkserve.quantize.source import SourceModel

_PREFIXES = {"model", "language_model", "layers"}  # an engine may put these before any layer's name
_SGLANG_DRAFT = r"re:model\.decoder\..*"  # its name for an MTP head that is stored as one more layer


def list_ignored(source: SourceModel, recipe: BuildRecipe, fusions: Sequence[Fusion]) -> list[str]:
    """Return the names and patterns that match every matrix that is kept, and none that is converted."""
    entries = (item for each in source.shards.values() for item in each.items())
    kept = sorted({name_module(name) for name, entry in entries if name in recipe.kept and len(entry.shape) > 1})
    converted = {headers.fold_name(matrix.module) for matrix in recipe.matrices}
    fused = (f"{parent}.{each.name}" for parent, each in _list_fusions(kept, fusions))
    drafts = ["mtp"] if source.checkpoint.weights.mtp else []
    patterns = _write_patterns({*map(headers.fold_name, (*kept, *fused)), "lm_head", *drafts}, converted)
    if drafts and not any(name.startswith("model.decoder.") for name in converted):
        patterns.append(_SGLANG_DRAFT)
    return [*patterns, *(name for name in kept if ".experts." not in name)]


def _list_fusions(modules: Sequence[str], fusions: Sequence[Fusion]) -> Iterator[tuple[str, Fusion]]:
    names = set(modules)
    for parent in {name.rpartition(".")[0] for name in modules}:
        yield from ((parent, each) for each in fusions if all(f"{parent}.{part}" in names for part in each.parts))


def _write_patterns(kept: Iterable[str], converted: set[str]) -> list[str]:
    """Return a pattern for the outermost part of each kept module's name under which nothing is converted."""
    taken = _PREFIXES | {word for name in converted for word in name.split(".")}
    taken |= {path for name in converted for path in _list_paths(name)}
    words: set[str] = set()
    layers: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for name in kept:
        path = next((path for path in _list_paths(name) if path not in taken), None)
        if path and "." not in path:
            words.add(path)
        elif path:
            stack, number, *rest = path.split(".")
            layers[stack, "".join(rf"\.{re.escape(word)}" for word in rest)].add(int(number))
    bodies = [re.escape(word) for word in sorted(words)]
    for (stack, tail), numbers in sorted(layers.items()):
        bodies.append(rf"{stack}\.({'|'.join(map(str, sorted(numbers)))}){tail}")
    return [rf"re:(.*\.)?{body}(\..*)?$" for body in bodies]


def _list_paths(module: str) -> Iterator[str]:
    """Yield, outermost first, each word of a module's name, and each path to it from the number of its layer."""
    words, layer = module.split("."), weights.LAYER.search(f"{module}.")
    start = module[: layer.start(1)].count(".") - 1 if layer else len(words)
    for end, word in enumerate(words):
        if not word.isdigit() and word != "*":
            yield word
        if end > start:
            yield ".".join(words[start : end + 1])
