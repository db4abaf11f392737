"""Gives a launch the places in which it keeps KV, such that no block of other weights or settings can be read."""

import os
import shutil
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from sparkserve import disk
from sparkserve.core.errors import SparkserveError, warn
from sparkserve.core.finding import Finding
from sparkserve.core.kv_connector import KvConnector
from sparkserve.core.machine import VISIBLE
from sparkserve.core.plan import Plan
from sparkserve.core.units import GIB, size
from sparkserve.runtime.keeper import kv_cleaner
from sparkserve.runtime.launch import Launch
from sparkserve.store import kept_kv

_SHARED_MEMORY = Path("/dev/shm")
_SPARE_SHARED_BYTES = GIB // 2  # the engine's own queues are there too
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".py")
_LIBRARY_VARIABLES = ("TORCH", "PYTORCH", "CUBLAS", "NVIDIA_TF32", "FLASHINFER", "PYTHONPATH", "LD_PRELOAD")
# Settings and variables that cannot change KV, and differ from one start to the next. Any other may change it.
_NEUTRAL = frozenset(
    {
        *("memory_fraction", "kv_cache_bytes", "kv_cache_tokens", "kv_ram_bytes", "kv_disk_bytes", "sequences"),
        *("graph_batch", "load_format", "load_strategy", "load_options", "tool_parser", "reasoning_parser", "sampling"),
        *("MAX_JOBS", "CUDA_DEVICE_ORDER", VISIBLE),
    }
)


def add_connector(prepared: Launch) -> Launch:
    """Return the launch with the flags that keep KV and the program that clears up, if its plan keeps any."""
    plan, connector = prepared.plan, prepared.plan.facts.engine.kv_connector
    is_rehearsal = plan.settings.load_format == "dummy"  # it has the real plan's other settings
    if not connector or is_rehearsal or not (ram_bytes := plan.settings.kv_ram_bytes):
        return prepared
    remove_shared_memory(prepared)  # the engine would take over a file that a killed one left
    if (room := shutil.disk_usage(_SHARED_MEMORY).free - _SPARE_SHARED_BYTES) < ram_bytes:
        kept = f"only {size(room)} of" if room >= GIB else "no"
        message = f"{prepared.name} keeps {kept} KV in RAM, since {_SHARED_MEMORY} lacks room for {size(ram_bytes)}."
        warn(Finding("warning", "little-shared-memory", message, "Enlarge it, as with Docker's --shm-size."))
        if (ram_bytes := room) < GIB:
            return prepared
    cleaner: tuple[str, ...] = sys.executable, "-I", "-S", kv_cleaner.__file__, _name_shared_memory(prepared, connector)
    weights, blocks = _digest_weights(plan), None
    if most_bytes := plan.settings.kv_disk_bytes:
        folder = _open_folder(prepared)
        blocks = folder / disk.digest_key((weights, _describe_engine(plan), _describe_settings(plan, connector)))
        blocks.mkdir(0o700, exist_ok=True)
        cleaner += str(kept_kv.locate_record(folder)), str(most_bytes)
    argv = *prepared.command.argv, *connector.spell(_make_label(prepared), ram_bytes, blocks)
    return replace(prepared, command=replace(prepared.command, argv=argv), cleaner=cleaner, weights_digest=weights)


def remove_shared_memory(prepared: Launch) -> None:
    """Unlink a launch's shared memory. An engine that has mapped it keeps it, and the kernel frees it at its death."""
    if prepared.plan.settings.kv_ram_bytes and (connector := prepared.plan.facts.engine.kv_connector):
        kv_cleaner.remove_shared_memory(_name_shared_memory(prepared, connector))


def require_same_weights(prepared: Launch) -> None:
    """Raise if an engine that keeps KV, and has just read its weights, may have read others than that KV is of."""
    if prepared.weights_digest and prepared.weights_digest != _digest_weights(prepared.plan):
        message = f"The files of {prepared.name} changed after it was started, so its kept KV is not theirs."
        raise SparkserveError(message, "Start it again.", code="weights-changed")


def _make_label(prepared: Launch) -> str:
    return f"sparkserve-{disk.digest_key((os.getuid(), disk.locate_state_folder(), prepared.name))}"


def _name_shared_memory(prepared: Launch, connector: KvConnector) -> str:
    return str(_SHARED_MEMORY / connector.shared_files.format(label=_make_label(prepared)))


def _open_folder(prepared: Launch) -> Path:
    """Return the server's folder, emptied if the host went down as it ran: a block may then be whole in size only."""
    facts, boot = prepared.plan.facts, _BOOT_ID.read_bytes()
    snapshot = facts.checkpoint.snapshot
    owner = kept_kv.KvOwner(prepared.name, str(facts.project.config.resolve()), snapshot.repo, snapshot.commit)
    folder = kept_kv.open_folder(owner)
    if (mark := folder / kv_cleaner.UNSYNCED).exists() and mark.read_bytes() != boot:
        shutil.rmtree(folder)
        kept_kv.open_folder(owner)
    disk.write(mark, boot, 0o600)
    return folder


def _digest_weights(plan: Plan) -> str:
    """Return a digest that changes with any file of the model, its draft and its adapters."""
    listed = {each.folder / name for each in plan.snapshots for name in each.files}
    present = {path for each in plan.snapshots for path in each.folder.glob("*") if path.suffix in _MODEL_SUFFIXES}
    return disk.digest_key(_describe_files(listed | present))


def _describe_engine(plan: Plan) -> object:
    """Return the release, its libraries and its own files, since a source build's version does not follow its code."""
    facts, install = plan.facts, plan.facts.release.install
    assert install
    code = (path for path in install.package.rglob("*") if path.suffix in (".py", ".so"))
    return facts.engine_label, sorted(install.packages.items()), _describe_files(code), facts.machine.gpus[0].name


def _describe_settings(plan: Plan, connector: KvConnector) -> object:
    """Return every setting, flag and variable that is not known to leave KV alone, and the files that flags name."""
    neutral, facts = _NEUTRAL | connector.neutral, plan.facts
    prefixes = facts.engine.traits.variables.prefix, *_LIBRARY_VARIABLES
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)} | dict(plan.env)
    values = [(name, value) for name, value in (plan.effective.chosen() | variables).items() if name not in neutral]
    flags = [(each.flag, each.key, each.values) for each in plan.given.arguments if each.flag not in neutral]
    named = [facts.project.folder / value for _, _, words in flags for value in words if value]
    return sorted(values), flags, _describe_files([*named, *(file for path in named for file in _list_configs(path))])


def _list_configs(path: Path) -> Iterable[Path]:
    return path.glob("*.json") if os.path.isdir(path) else ()


def _describe_files(paths: Iterable[Path]) -> list[tuple[str, int, int, int, int]]:
    """Return each file's size, inode and times. No program can set the time of the last change back."""
    found = ((str(path), path.stat()) for path in sorted(paths) if os.path.isfile(path))
    return [(name, each.st_size, each.st_ino, each.st_mtime_ns, each.st_ctime_ns) for name, each in found]
