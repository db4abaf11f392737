"""What a command needs before it can run away from this shell and this folder."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sparkserve.checkpoint import cache
from sparkserve.core.machine import VISIBLE
from sparkserve.core.plan import Plan
from sparkserve.core.settings import Argument
from sparkserve.core.units import GIB, round_up
from sparkserve.engines.installed import find

_NAMES_A_FILE = re.compile(r"^TIKTOKEN_ENCODINGS_BASE$|_CONFIG_(FOLDER|PATH|DIR)$")


def list_shell_variables(plan: Plan) -> dict[str, str]:
    """Return the variables that carry this shell's choice of GPUs and Hub cache, where the plan rests on them."""
    machine, found = plan.facts.machine, dict[str, str]()
    is_limited = plan.facts.project.visible_gpus is not None
    if machine.detected and machine.gpus and is_limited and VISIBLE not in plan.env:
        found |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", VISIBLE: ",".join(str(gpu.index) for gpu in machine.gpus)}
    if plan.given.settings.draft_model and plan.draft and plan.draft.snapshot.repo:  # the engine looks it up itself
        found["HF_HUB_CACHE"] = str(cache.locate_root())
    return found


def list_named_files(plan: Plan) -> Iterator[tuple[str, Path]]:
    """Yield the files and folders that the user's flags and variables name, each with what names it."""
    draft, flags = plan.given.settings.draft_model, plan.flags
    with_files = (a for a in plan.given.arguments if re.search(flags.takes_file, a.flag))
    named = [(argument.flag, value) for argument in with_files for value in _list_paths(argument, plan)]
    adapter_flag = plan.facts.engine.flag_for("adapters", plan.facts.release.table) or "An adapter"
    named += [(adapter_flag, path) for path in (plan.given.settings.adapters or {}).values()]
    named += [(name, value) for name, value in plan.given.env.items() if _NAMES_A_FILE.search(name)]
    for flag, text in [*named, *([("The draft", draft)] if draft else [])]:
        if text and os.path.exists(plan.facts.project.folder / text):
            yield flag, Path(os.path.normpath(text))


def _list_paths(argument: Argument, plan: Plan) -> Sequence[str]:
    rules = plan.facts.engine.launch_rules
    return rules.split_paths(argument)[::2] if rules else argument.values


def list_path_folders(plan: Plan) -> tuple[str, ...]:
    """List the folders to put on the engine's PATH. Run-time compiles look for ninja beside it, and for nvcc."""
    facts, install = plan.facts, plan.facts.release.install
    would_be = find.locate_own_install(facts.engine, facts.release.version, facts.machine) / "bin"
    cuda = [Path(plan.env.get("CUDA_HOME", "/usr/local/cuda"), "bin")] if facts.machine.gpus else []
    folders = map(str, [install.executable.parent if install else would_be, *cuda])
    return tuple(folder for folder in folders if os.pathsep not in folder)  # PATH has no way to quote one


def choose_start_timeout(plan: Plan) -> int:
    """Return the timeout for a plan's start. A Spark takes about 9 s per GiB of weights; compiling adds minutes."""
    return round_up(900 + 20 * plan.memory.weights_bytes // GIB, 60)
