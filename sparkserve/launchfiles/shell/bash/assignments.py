"""Assignments, and the commands that declare variables."""

import re
from collections.abc import Sequence
from dataclasses import replace

from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash import arithmetic, pasted, tokens, words
from sparkserve.launchfiles.shell.bash.state import Shell, ShellVariable

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]]*)\])?(\+?)=(.*)", re.DOTALL | re.ASCII)
DECLARATIONS = ("export", "local", "readonly", "declare", "typeset")
_ITEM = re.compile(r"\[([^\]]*)\]=(.*)", re.DOTALL)


def assign_word(match: re.Match[str], shell: Shell) -> None:
    """Carry out one NAME=value word, as ASSIGNMENT matched it."""
    name, index, appends, typed = match.groups()
    if typed.startswith("(") and typed.endswith(")"):
        _assign_array(name, typed[1:-1], bool(appends), shell)
        return
    key = words.find_key(name, index, shell) if index else "0"
    value, old = words.expand_text(typed, shell), shell.find_variable(name)
    before = shell.look_up(name).get(key, "") if appends else ""
    if old.is_integer:
        number = arithmetic.calculate(f"{before or 0} + ({value or 0})", shell)
        before, value = "", unknowns.mark_unknown(typed) if number is None else str(number)
    if index:
        shell.used |= old.caveats
    _store_items(name, {**old.items, key: before + value}, shell)


def declare_variables(command: str, typed: Sequence[str], shell: Shell) -> None:
    """Carry out `export`, `local`, `readonly`, `declare` or `typeset`."""
    options = "".join(word[1:] for word in typed if word.startswith("-"))
    is_local = bool(shell.calls) and command not in ("export", "readonly") and "g" not in options
    if "f" in options or "p" in options:  # these name functions, or only print
        return
    for word in typed:
        match = ASSIGNMENT.fullmatch(word)
        is_plain = match and not match[2] and not match[3] and not match[4].startswith("(") and "i" not in options
        if match and is_plain:  # the value is expanded before the name is declared, as `local x=$x` needs
            settings = [f"{match[1]}={words.expand_text(match[4], shell)}"]
        else:
            settings = [match[1]] if match else words.expand_words([word], shell, keep_unset=False)
        for setting in settings:
            name, equals, value = setting.partition("=")
            if not unknowns.is_known(name):
                shell.note("missing variables", f"sets variables from {name}, which is not known without running it")
                shell.lasting |= shell.used
            elif name.isidentifier():
                _declare_variable(name, command, options, is_local, shell)
                if equals:
                    shell.assign(name, {**shell.variables[name].items, "0": value})
        if match and not is_plain:
            assign_word(match, shell)


def _declare_variable(name: str, command: str, options: str, is_local: bool, shell: Shell) -> None:
    old = shell.find_variable(name)
    if is_local and name not in shell.shadowed:
        shell.shadowed = {**shell.shadowed, name: shell.variables.get(name)}
        old = ShellVariable(is_exported=old.is_exported)
    is_exported = "n" not in options if command == "export" else old.is_exported or "x" in options
    shell.variables[name] = replace(
        old, is_exported=is_exported, is_map=old.is_map or "A" in options, is_integer=old.is_integer or "i" in options
    )


def _assign_array(name: str, inner: str, appends: bool, shell: Shell) -> None:
    old = shell.find_variable(name)
    items = dict(old.items) if appends else {}
    if appends:
        shell.used |= old.caveats
    scanned = (token for token in tokens.scan(inner, shell.place) if token.kind != "newline")
    found = [token for token in pasted.mend(scanned) if token.kind == "word"]
    shell.used.update(*(token.caveats for token in found))
    keyed = [match for token in found if (match := _ITEM.fullmatch(token.text))]
    items |= {words.find_key(name, match[1], shell): words.expand_text(match[2], shell) for match in keyed}
    values = words.expand_words((token.text for token in found if not _ITEM.fullmatch(token.text)), shell)
    start = max((int(key[:18]) + 1 for key in items if key.isdecimal()), default=0)
    _store_items(name, items | {str(number): value for number, value in enumerate(values, start)}, shell)


def _store_items(name: str, items: dict[str, str], shell: Shell) -> None:
    if not shell.find_variable(name).is_map:  # an array is in the order of its indices, so 9 comes before 10
        items = dict(sorted(items.items(), key=lambda item: (len(item[0]), item[0])))
    shell.assign(name, items)
