"""Reads a `sparkserve up` command, as `emit --guard` writes it."""

from typing import Any

from sparkserve.core.errors import InputError
from sparkserve.core.options import DECLARATIONS, spell_flag
from sparkserve.launchfiles.formats import llama_swap
from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.invocation import Invocation

_WITH_VALUE = ("--timeout", "--hosts", "--config")


def read_options(found: Invocation) -> tuple[str, dict[str, Any], list[str]]:
    """Return the command's model, its options, and those that are left out because their values are not known."""
    if found.launcher[-1] != "up":
        message = "It runs sparkserve's gateway, which plans each model itself."
        raise InputError(message, "See those plans with: sparkserve plan --serve", code="gateway")
    words = list(found.call.words)
    cut = words.index("--") if "--" in words else len(words)
    waiting, names = words[:cut], {spell_flag(name): name for name in DECLARATIONS}
    args = [unknowns.show(word) for word in words[cut + 1 :]]
    values: dict[str, Any] = {"args": args, "env": {}, "lora": {}, "aliases": []}
    models, unknown = [], []
    while waiting:
        flag, equals, value = (word := waiting.pop(0)).partition("=")
        form = DECLARATIONS[names[flag]].form if flag in names else None
        if not equals and waiting and (form not in (None, "switch") or flag in _WITH_VALUE):
            value = waiting.pop(0)
        if not word.startswith("-"):
            models.append(unknowns.show(word))
        elif form in ("variables", "named paths"):
            key, has_value, text = value.partition("=")
            if has_value and unknowns.is_known(value):
                values[names[flag]][key] = text
            elif form == "variables":
                values["env"][key] = unknowns.mark_unknown(f"${key}")
        elif form == "names":
            values["aliases"].append(value)
        elif form and unknowns.is_known(value):
            values[names[flag]] = True if form == "switch" else value
        elif form and value != llama_swap.PORT:
            unknown.append(flag)
    if len(models) != 1:
        fix = "See the plan with: sparkserve plan --together"
        raise InputError("It runs sparkserve up with no model, or with several.", fix)
    return models[0], values, unknown
