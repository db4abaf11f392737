"""Which files of a model an engine reads, and how to read them wherever they are."""

import hashlib
import json
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from sparkserve import disk
from sparkserve.checkpoint import edits, gguf_folders, gguf_names
from sparkserve.core.checkpoint import File, Snapshot
from sparkserve.core.errors import InputError, explain_unreadable
from sparkserve.core.finding import Finding
from sparkserve.core.units import MIB

T = TypeVar("T")

CONFIG = "config.json"
PARAMS = "params.json"  # takes the place of config.json in Mistral's own format
INDEX = "model.safetensors.index.json"
LARGEST_METADATA = 100_000_000  # the limit of the safetensors library on a header
_LARGEST_INDEX = 400_000_000  # it lists the tensors of every shard, at about 100 bytes each
_LARGEST_HASHED = MIB  # each plan hashes the files below this to find edits; a larger one shows them by its size

_SUPPORT = re.compile(r"(\d+_\w+/|additional_chat_templates/)?[^/.][^/]*\.(json|jinja|txt|py|tiktoken|model(\.v\w+)?)")
_PICKLED = re.compile(r"(pytorch|adapter)_model(-\d+-of-\d+)?\.bin")
_MODULE_WEIGHTS = re.compile(r"\d+_\w+/(model\.safetensors|pytorch_model\.bin)")  # of sentence-transformers


def select_wanted(listing: Mapping[str, T]) -> dict[str, T]:
    """Return the files that an engine reads: not ONNX, GGUF, pictures, or second copies of the weights."""
    names = [name for name in listing if is_inside(name)]
    if not is_mistral_format(listing):  # vLLM takes these for a sign of that format
        names = [name for name in names if name != PARAMS and not name.startswith("consolidated")]
    tensors = [name for name in names if name.endswith(".safetensors")]
    weights = [name for name in tensors if "/" not in name] or (tensors if INDEX in listing else [])
    weights = weights or [name for name in names if _PICKLED.fullmatch(name)]
    support = [name for name in names if _SUPPORT.fullmatch(name) or _MODULE_WEIGHTS.fullmatch(name)]
    return {name: listing[name] for name in sorted({*support, *weights})}


def is_mistral_format(listing: Mapping[str, object]) -> bool:
    """Return True if a model is only in Mistral's format: params.json, and no config.json with its own weights."""
    weights = [name for name in listing if is_weights(name) and not gguf_names.is_gguf(name)]
    usual = CONFIG in listing and any(not name.startswith("consolidated") for name in weights)
    return PARAMS in listing and not usual and any(name.endswith(".safetensors") for name in weights)


def has_config(listing: Mapping[str, object]) -> bool:
    return CONFIG in listing or PARAMS in listing


def is_only_gguf(listing: Mapping[str, object]) -> bool:
    """Return True if a listing has GGUF files, and no model or adapter in Hugging Face's format."""
    is_described = has_config(listing) or "adapter_config.json" in listing
    is_usual = is_described and any(map(is_weights, select_wanted(listing)))
    return not is_usual and any(".gguf" in name.lower() for name in listing)


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin")) or gguf_names.is_gguf(name)


def is_inside(name: str) -> bool:
    """Return True if a file's name is a relative path that stays inside the model's folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name


def require_model(name: str, listing: Mapping[str, object]) -> None:
    """Raise InputError, saying what a folder or repo holds, if it is not a model that the engines load."""
    has_weights = any(map(is_weights, select_wanted(listing)))
    if "adapter_config.json" in listing and (CONFIG not in listing or "adapter_model.safetensors" in listing):
        raise InputError(
            f"{name} is a LoRA adapter, not a whole model.",
            f"Serve the base model that its adapter_config.json names, and add: --lora {shlex.quote(f'NAME={name}')}",
            code="adapter",
        )
    if is_mistral_format(listing):
        return
    if PARAMS in listing and not (has_weights and CONFIG in listing):
        message = f"{name} is only in Meta's own format, which sparkserve cannot size."
        raise InputError(message, "Use a build with config.json and model*.safetensors.", code="no-config")
    if CONFIG not in listing:
        fix = "Give the folder that holds config.json and the weights, or a repo id such as Qwen/Qwen3-8B."
        raise InputError(f"{name} has no config.json, so it is not a model.", fix, code="no-config")
    if not has_weights and INDEX not in listing:
        fix = "Download its .safetensors files, or use a build that has them."
        raise InputError(f"{name} has a config but no weights.", fix, code="no-weights")


def list_folder(folder: Path) -> dict[str, File]:
    """List the files at the top of a folder and one level down. A broken link counts as missing."""
    try:
        next(folder.iterdir(), None)  # glob would hide the error
        paths = [path for path in (*folder.glob("*"), *folder.glob("[!.]*/*")) if path.is_file()]
        return {path.relative_to(folder).as_posix(): File(path.stat().st_size) for path in paths}
    except OSError as error:
        raise explain_unreadable(error.filename, error) from None


def read_folder(folder: Path, *, prefer_gguf: bool = False) -> Snapshot:
    """Return the snapshot of a model's folder, or of a GGUF file that is given in its place."""
    if gguf_names.is_gguf(folder.name) and not folder.is_dir():
        return gguf_folders.read_file(folder)
    found = list_folder(folder)
    if is_only_gguf(found) or (prefer_gguf and any(map(gguf_names.is_gguf, found))):
        return gguf_folders.read_folder(folder, None)
    require_model(str(folder), found)
    return Snapshot(folder, select_wanted(found))


def is_local(snapshot: Snapshot, name: str) -> bool:
    """Return True if a snapshot's file is on disk, either as it was published or as the user has edited it."""
    path = snapshot.folder / name
    return snapshot.repo is None or read_disk_size(path) == snapshot.files[name].size or edits.is_whole_text(path)


def is_edited(snapshot: Snapshot, name: str) -> bool:
    path, file = snapshot.folder / name, snapshot.files[name]
    if not (snapshot.repo and edits.is_editable(name) and path.is_file()):
        return False
    is_resized = path.stat().st_size != file.size
    if has_hash(file):
        return (is_resized or file.size < _LARGEST_HASHED) and has_wrong_hash(path, file) and edits.is_whole_text(path)
    # The cache names a blob by its hash. An editor that replaces the link with a file leaves no hash to go by.
    others = (snapshot.folder / other for other in snapshot.files if not edits.is_editable(other))
    is_replaced = not path.is_symlink() and all(other.is_symlink() for other in others)
    return (is_resized or is_replaced) and edits.is_whole_text(path)


def describe_edits(snapshot: Snapshot) -> list[Finding]:
    return [
        Finding(
            "warning",
            "edited",
            f"{name} of {snapshot.label} was edited in the cache. The edit is used and kept, and no pin records it.",
            _explain_restoring(snapshot, name),
        )
        for name in snapshot.files
        if is_edited(snapshot, name)
    ]


def has_hash(file: File) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", file.hash or ""))


def has_wrong_hash(path: Path, file: File, advance: Callable[[int], None] = lambda _: None) -> bool:
    """Return True if a file on disk does not match its known hash."""
    return has_hash(file) and hash_file(path, file, path.stat().st_size, advance).hexdigest() != file.hash


def hash_file(path: Path, file: File, length: int, advance: Callable[[int], None] = lambda _: None) -> "hashlib._Hash":
    """Hash what is on disk of a file that has `length` bytes when it is whole.

    The Hub gives git's SHA-1 for small files, and SHA-256 for large ones.
    """
    as_git = len(file.hash or "") == 40
    digest = hashlib.sha1(b"blob %d\0" % length, usedforsecurity=False) if as_git else hashlib.sha256()
    with path.open("rb") as source:
        while chunk := source.read(8 * MIB):
            digest.update(chunk)
            advance(len(chunk))
    return digest


def list_missing(snapshot: Snapshot) -> list[str]:
    """List a snapshot's files that are yet to be downloaded, or that are damaged."""
    return [name for name in snapshot.files if not is_local(snapshot, name)]


def describe_shortfall(snapshot: Snapshot, name: str) -> str:
    """Say how a file on disk differs from its published size: missing, truncated or too long."""
    have, want = read_disk_size(snapshot.folder / name), snapshot.files[name].size
    return "is missing" if have < 0 else f"is {'truncated' if have < want else 'too long'}: {have:,} of {want:,} bytes"


def read_disk_size(path: Path) -> int:
    """Return a file's size in bytes, or -1 if there is no file."""
    return path.stat().st_size if path.is_file() else -1


def identify_file(snapshot: Snapshot, name: str) -> tuple[object, ...]:
    """Return a cache key that changes whenever a snapshot's file does."""
    if not is_local(snapshot, name):
        return snapshot.repo, snapshot.commit, name
    stat = (snapshot.folder / name).stat()
    return str(snapshot.folder / name), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def measure_size(snapshot: Snapshot, name: str) -> int:
    """Return the size of a snapshot's file: on disk if it is here, or else as published."""
    return (snapshot.folder / name).stat().st_size if is_local(snapshot, name) else snapshot.files[name].size


def read(snapshot: Snapshot, name: str, start: int, count: int) -> bytes:
    """Read a range of bytes of a snapshot's file, from disk or else from the Hub."""
    if not is_local(snapshot, name):
        from sparkserve.checkpoint import hub

        return hub.read(snapshot, name, start, count)
    try:
        with (snapshot.folder / name).open("rb") as file:
            file.seek(start)
            return file.read(count)
    except OSError as error:
        raise explain_unreadable(error.filename, error) from None


def read_text(snapshot: Snapshot, name: str) -> str | None:
    if name not in snapshot.files:
        return None
    most = _LARGEST_INDEX if name == INDEX else LARGEST_METADATA
    if (count := measure_size(snapshot, name)) > most:
        raise explain_damage(snapshot, name, f"is over {most // 10**6} MB")
    return disk.decode(read(snapshot, name, 0, count), f"{name} of {snapshot.label}")


def read_json(snapshot: Snapshot, name: str) -> dict[str, Any]:
    """Return the JSON object in a snapshot's file, or {} if there is no such file."""
    text = read_text(snapshot, name)
    try:
        document = {} if text is None else json.loads(text)
    except ValueError as error:
        raise explain_damage(snapshot, name, f"is not valid JSON ({error})") from None
    except RecursionError:
        raise explain_damage(snapshot, name, "is nested too deeply") from None
    if not isinstance(document, dict):
        raise explain_damage(snapshot, name, "is not a JSON object")
    return document


def explain_damage(snapshot: Snapshot, name: str, fault: str) -> InputError:
    """Return the error for a damaged file, with the fix that suits where the file came from."""
    pull = f"sparkserve pull {snapshot.exact_name}"
    if snapshot.repo and name not in snapshot.files and snapshot.folder.is_dir():
        fix = f"Run: {pull}"
    elif name in snapshot.files and is_edited(snapshot, name):
        fix = f"It was edited, so correct {snapshot.folder / name}. {_explain_restoring(snapshot, name)}"
    elif snapshot.repo and name in snapshot.files and is_local(snapshot, name):
        fix = f"Delete {(snapshot.folder / name).resolve()} and run: {pull}"
    elif snapshot.repo:
        fix = "Use another revision or build of the model, and tell its publisher."
    else:
        fix = f"Download or copy {snapshot.folder / name} again."
    return InputError(f"{name} of {snapshot.label} {fault}.", fix, code="damaged")


def _explain_restoring(snapshot: Snapshot, name: str) -> str:
    return f"For the original, delete {snapshot.folder / name} and run: sparkserve pull {snapshot.source}"
