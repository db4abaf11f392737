"""Reads the model that a build is made from, and refuses one that cannot be converted."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from sparkserve.catalog import profiles
from sparkserve.checkpoint import files, headers, read
from sparkserve.checkpoint.headers import TensorEntry
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.options import Options
from sparkserve.core.units import MIB
from sparkserve.resolve.snapshots import pinned, unpinned

T = TypeVar("T")

CARD = "README.md"
_LEGAL = re.compile(r"[\w.-]*(licen[cs]e|notice|copying|use[_-]policy|terms)[\w. -]*|README\.md", re.IGNORECASE)
_NARROW_DTYPES = ("F8", "F4", "U8", "I8")
_USE_ORIGINAL = "Give the original, with 16-bit weights in .safetensors files; its card names it as the base model."


@dataclass(frozen=True)
class SourceModel:
    checkpoint: Checkpoint
    shards: Mapping[str, Mapping[str, TensorEntry]]  # the tensors of each file that is converted

    @property
    def snapshot(self) -> Snapshot:
        return self.checkpoint.snapshot

    @property
    def side_files(self) -> list[str]:
        """List the files that a build gets unchanged: the tokenizer, the template, any code and a draft's own file."""
        return [name for name in self.snapshot.files if name not in (*self.shards, files.CONFIG, files.INDEX)]


def read_source(model: str, options: Options) -> SourceModel:
    """Read a model's config and tensor headers. No weights are downloaded."""
    snapshot = pinned.find_snapshot(model, options)
    if snapshot.format != "safetensors":
        message = f"{snapshot.label} is in GGUF files, which this command does not convert."
        raise InputError(message, f"{_USE_ORIGINAL} For a smaller GGUF, use llama.cpp's llama-quantize.", code="gguf")
    if isinstance(snapshot, pinned.Resolved) and not read.has_vocabulary(snapshot):
        snapshot = pinned.complete_listing(snapshot, options)
    checkpoint = read.read_checkpoint(snapshot, profiles.load_rulebook().config_defaults)
    _require_convertible(checkpoint)
    names = [name for name in headers.list_shards(snapshot) if name != headers.find_draft_file(snapshot)]
    entries = headers.map_shards(snapshot, names, lambda name: headers.read(snapshot, name).entries)
    return SourceModel(checkpoint, dict(zip(names, entries, strict=True)))


def read_legal_files(snapshot: Snapshot, options: Options) -> dict[str, bytes]:
    """Return a model's licence, notices and card. No engine reads them, so a download leaves them on the Hub."""
    if snapshot.repo and not unpinned.is_offline(options):
        from sparkserve.checkpoint import hub

        repo = Repo(snapshot.repo, snapshot.commit)
        with contextlib.suppress(SparkserveError):
            commit, listing = hub.fetch_listing(repo)
            return _read_files(replace(snapshot, files=hub.describe_files(repo, commit, _select_legal(listing))))
    return _read_files(replace(snapshot, files=_select_legal(files.list_folder(snapshot.folder))))


def _select_legal(listing: Mapping[str, T]) -> dict[str, T]:
    return {name: file for name, file in listing.items() if _LEGAL.fullmatch(name)}


def _read_files(snapshot: Snapshot) -> dict[str, bytes]:
    small = {name: file.size for name, file in snapshot.files.items() if file.size < 16 * MIB}
    return {name: files.read(snapshot, name, 0, length) for name, length in small.items()}


def _require_convertible(checkpoint: Checkpoint) -> None:
    label, found = checkpoint.snapshot.label, checkpoint.quantization
    weights = (each for each in checkpoint.tensors if each.name.endswith(".weight"))
    narrow = next((each.dtype for each in weights if each.dtype.startswith(_NARROW_DTYPES)), None)
    if (
        how := ", ".join(found.schemes)
        or found.method
        or narrow
        or ("MLX" if "quantization" in checkpoint.config else "")
    ):
        message = f"{label} is already quantized ({how}), and converting it again would add to its error."
        raise InputError(message, _USE_ORIGINAL, code="already-quantized")
    if not checkpoint.tensors or files.CONFIG not in checkpoint.snapshot.files:
        message = f"{label} is not in Hugging Face's layout, with config.json and .safetensors files."
        raise InputError(message, "Use an upload of the model that is.", code="not-convertible")
    if checkpoint.is_encoder or checkpoint.task == "transcribe":
        message = f"{label} has an encoder, and this command converts only decoders."
        raise InputError(message, "Serve it as it is.", code="not-convertible")
