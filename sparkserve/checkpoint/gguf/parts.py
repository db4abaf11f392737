"""Joins the headers of a GGUF model's parts and its projector, and checks that they belong together."""

from collections import Counter
from dataclasses import replace

from sparkserve.checkpoint import files, headers
from sparkserve.checkpoint.gguf.header import MOST_TENSORS, GgufHeader, read_header
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.errors import InputError
from sparkserve.core.units import plural

PROJECTOR = "mmproj."  # goes before the names of the projector's tensors
_NOT_MODELS = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix", "mmproj": "a vision projector"}
_NOT_MODELS |= {"clip": "a vision projector", "controlvector": "a control vector"}
_AT_ONCE = 8  # headers in memory


def read_headers(snapshot: Snapshot) -> GgufHeader:
    """Return the first part's metadata, with the tensors of every part, and the projector's keys and tensors."""
    first, *others = snapshot.gguf_parts
    model = read_header(snapshot, first)
    _require_model(snapshot, model)
    _check_place(snapshot, first, model, model)
    for start in range(0, len(others), _AT_ONCE):
        names = others[start : start + _AT_ONCE]
        parts = headers.map_shards(snapshot, names, lambda name: read_header(snapshot, name))
        for name, part in zip(names, parts, strict=True):
            _check_place(snapshot, name, part, model)
            model.tensors.extend(part.tensors)
            if len(model.tensors) > MOST_TENSORS:
                raise files.explain_damage(snapshot, name, f"brings the model to over {MOST_TENSORS:,} tensors")
    _check_tensors(snapshot, model)
    if snapshot.projector:
        _add_projector(snapshot, snapshot.projector, model)
    return model


def _require_model(snapshot: Snapshot, header: GgufHeader) -> None:
    """Raise InputError, saying what a GGUF file holds, if it is not a language model."""
    marks = (str(header.metadata.get(key)) for key in ("general.type", "general.architecture"))
    kind = next((_NOT_MODELS[mark] for mark in marks if mark in _NOT_MODELS), None)
    if not (kind or header.tensors or "split.count" in header.metadata):
        kind = "a tokenizer with no weights" if header.lengths else "a header with no weights"
    if kind:
        message = f"{snapshot.gguf_parts[0]} of {snapshot.label} is {kind}, not a whole model."
        raise InputError(message, "Give the GGUF file of the model that it belongs to.", code="no-weights")


def _check_place(snapshot: Snapshot, name: str, part: GgufHeader, first: GgufHeader) -> None:
    """Raise InputError unless a file's header puts it at the place that its name has among the parts."""
    names = snapshot.gguf_parts
    number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
    if type(number) is not int or type(count) is not int:
        raise files.explain_damage(snapshot, name, "has a damaged header: its part number is not a number")
    fix = "Download all the parts of one build, and keep their names, such as NAME-00001-of-00003.gguf."
    if (number, count) != (names.index(name), len(names)):
        found = f"it was found as part {names.index(name) + 1} of {len(names)}"
        message = f"{name} of {snapshot.label} says that it is part {number + 1} of {count}, and {found}."
        raise InputError(message, fix, code="damaged")
    if part.metadata.get("split.tensors.count") != first.metadata.get("split.tensors.count"):
        raise InputError(f"{name} of {snapshot.label} is a part of another model.", fix, code="damaged")


def _check_tensors(snapshot: Snapshot, model: GgufHeader) -> None:
    first, held = snapshot.gguf_parts[0], len(model.tensors)
    if repeated := [name for name, count in Counter(each.name for each in model.tensors).items() if count > 1]:
        fault = f"has the tensor {repeated[0][:60]!r} twice, so it is damaged or its parts are from different uploads"
        raise files.explain_damage(snapshot, first, fault)
    promised = model.metadata.get("split.tensors.count", held)
    if not held or (len(snapshot.gguf_parts) > 1 and promised != held):
        fault = f"promises {str(promised)[:20]} tensors, and its parts hold {plural(held, 'tensor')}"
        raise files.explain_damage(snapshot, first, fault)


def _add_projector(snapshot: Snapshot, name: str, model: GgufHeader) -> None:
    projector = read_header(snapshot, name)
    if projector.metadata.get("general.architecture") != "clip":
        raise files.explain_damage(snapshot, name, "is named as a vision projector, and is not one")
    # A part that the projector lacks may still have a key, which is false.
    model.metadata.update({key: each for key, each in projector.metadata.items() if key.startswith("clip.") and each})
    model.tensors.extend(replace(each, name=PROJECTOR + each.name) for each in projector.tensors)
