"""The builtins, and the few programs whose output follows from their arguments.

Each returns whether it succeeded, or None where that use of it is not understood.
"""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash import arithmetic, conditions, words
from sparkserve.launchfiles.shell.bash.state import Jump, Shell, ShellVariable
from sparkserve.launchfiles.shell.invocation import require_short

Builtin = Callable[[list[str], Shell], bool | None]
_FORMAT = re.compile(r"%([sdqb%])")


def _list_operands(arguments: list[str]) -> list[str]:
    return [word for word in arguments if not word.startswith("-")]


def _print_line(text: str, shell: Shell) -> bool:
    shell.print(text + "\n")
    return True


def _change_folder(arguments: list[str], shell: Shell) -> bool:
    target = next(iter(_list_operands(arguments)), shell.call.inherited.get("HOME", "/"))
    shell.call = replace(shell.call, folder=os.path.normpath(Path(shell.call.folder, target)))
    require_short(len(shell.call.folder))
    return True


def _push_folder(arguments: list[str], shell: Shell) -> bool:
    shell.folders = (*shell.folders[-100:], shell.call.folder)
    return _change_folder(arguments, shell)


def _pop_folder(_arguments: list[str], shell: Shell) -> bool:
    last, shell.folders = list(shell.folders[-1:]), shell.folders[:-1]
    return bool(last) and _change_folder(last, shell)


def _echo(arguments: list[str], shell: Shell) -> bool:
    options = arguments.pop(0) if arguments and re.fullmatch(r"-[neE]+", arguments[0]) else ""
    text = " ".join(arguments)
    shell.print((words.decode_escapes(text) if "e" in options else text) + ("" if "n" in options else "\n"))
    return True


def _print_formatted(arguments: list[str], shell: Shell) -> bool | None:
    name = None
    if arguments[:1] == ["-v"] and arguments[1:]:
        _, name, *arguments = arguments
    form, *values = (arguments[1:] if arguments[:1] == ["--"] else arguments) or [""]
    form, text = words.decode_escapes(form), ""
    shell.reading.spend(len(values))

    def fill(match: re.Match[str]) -> str:
        value = "%" if match[1] == "%" else values.pop(0) if values else ""
        return shlex.quote(value) if match[1] == "q" else value

    while True:  # the format is used again until the values run out
        count = len(values)
        require_short(len(text := text + _FORMAT.sub(fill, form)))
        if len(values) in (0, count):
            break
    text = unknowns.mark_unknown(f"printf {form}") if "%" in _FORMAT.sub("", form) else text
    if name:
        shell.assign(name, {"0": text})
    else:
        shell.print(text)
    return True


def _set(arguments: list[str], shell: Shell) -> bool:
    while arguments and arguments[0][:1] in ("-", "+") and arguments[0] != "--":
        option = arguments.pop(0)
        named = arguments.pop(0) if option.endswith("o") and arguments else ""
        if "a" in option or named == "allexport":
            shell.exports_all = option[0] == "-"
    if arguments:
        shell.arguments = arguments[1:] if arguments[0] == "--" else arguments
    return True


def _shift(arguments: list[str], shell: Shell) -> bool:
    count = arithmetic.calculate(arguments[0] if arguments else "1", shell) or 0
    if shell.arguments is None or count > len(shell.arguments):
        return False
    shell.arguments = shell.arguments[count:]
    return True


def _unset(arguments: list[str], shell: Shell) -> bool:
    if "-f" in arguments:  # it names functions
        return True
    for name, _, index in (word.partition("[") for word in _list_operands(arguments)):
        gone = words.find_key(name, index[:-1], shell) if index else None
        if gone:
            shell.assign(name, {key: value for key, value in shell.find_variable(name).items.items() if key != gone})
        else:
            shell.variables[name] = ShellVariable()
    return True


def _read(arguments: list[str], shell: Shell) -> bool | None:
    """Carry out `read` from a here-document or a here-string.

    What a person would type counts as nothing, so that defaults hold.
    """
    names, options = [], {}
    while arguments:
        word = arguments.pop(0)
        if word.startswith("-"):
            options[word[-1]] = arguments.pop(0) if word[-1] in "adnNptui" and arguments else ""
        else:
            names.append(word)
    if shell.stdin is None or not unknowns.is_known(shell.stdin):
        for name in filter(None, [*names, options.get("a")]):
            shell.note("unset", f"the answer for {name}")
            shell.assign(name, {"0": shell.stdin or unknowns.mark_unset(f"${name}")})
        return None
    text = shell.stdin if options.get("d") == "" else shell.stdin.partition("\n")[0]
    separators = shell.find_variable("IFS").items.get("0", " \t\n")
    splitter = re.compile(f"[{re.escape(separators)}]+" if separators else "(?!)")
    text = text.strip("".join(set(separators) & set(" \t\n")))
    if "a" in options:
        shell.assign(options["a"], {str(n): part for n, part in enumerate(splitter.split(text) if text else [])})
    parts = splitter.split(text, len(names) - 1) if len(names) > 1 else [text]
    for number, name in enumerate(names):
        shell.assign(name, {"0": parts[number] if number < len(parts) else ""})
    return True


def _make_jump(jump: Jump) -> Builtin:
    """Return the builtin for `exit`, `return`, `break` or `continue`."""

    def leave(arguments: list[str], shell: Shell) -> bool:
        if jump == "exit" and shell.reading.is_eager and not shell.launches:
            shell.note("guess", "ends the script before any launch, and was passed over")
            shell.lasting |= shell.used
        else:
            shell.jump = jump
        return arguments == ["0"] if arguments and jump in ("exit", "return") else shell.status.succeeded

    return leave


def _print_folder(arguments: list[str], shell: Shell) -> bool | None:
    paths = _list_operands(arguments)
    return _print_line(str(Path(paths[0]).parent), shell) if paths and unknowns.is_known(paths[0]) else None


def _print_name(arguments: list[str], shell: Shell) -> bool | None:
    path, suffix, *_ = *_list_operands(arguments), "", ""
    return _print_line(Path(path).name.removesuffix(suffix), shell) if unknowns.is_known(path) else None


def _print_real_path(arguments: list[str], shell: Shell) -> bool | None:
    paths = _list_operands(arguments)
    return _print_line(os.path.realpath(Path(shell.call.folder, paths[0])), shell) if paths else None


def _copy_input(arguments: list[str], shell: Shell) -> bool | None:
    """Carry out `cat` on standard input. A file is never read, since it may hold a key."""
    if arguments or shell.stdin is None:
        return None
    shell.print(shell.stdin)
    return True


def _print_sequence(arguments: list[str], shell: Shell) -> bool | None:
    if not 0 < len(arguments) < 3 or not all(re.fullmatch(r"[0-9]{1,2}", word) for word in arguments):
        return None
    first, last = map(int, ["1", *arguments][-2:])
    return _print_line("\n".join(map(str, range(first, last + 1))), shell)


def _locate_program(arguments: list[str], shell: Shell) -> bool | None:
    if not (names := _list_operands(arguments)):
        return None
    shell.note("assumption", f"looks for the program {names[0]}, which was taken to be there")
    return _print_line(names[0], shell)


BUILTINS: dict[str, Builtin] = {
    **dict.fromkeys((":", "true", "trap", "shopt", "wait", "sleep", "ulimit", "umask"), lambda arguments, shell: True),
    **dict.fromkeys(("false", "getopts"), lambda arguments, shell: False),
    **{jump: _make_jump(jump) for jump in ("exit", "return", "break", "continue")},
    "[": lambda arguments, shell: conditions.evaluate_test(arguments[:-1], shell, is_double=False),
    "test": lambda arguments, shell: conditions.evaluate_test(arguments, shell, is_double=False),
    "let": lambda arguments, shell: bool(arithmetic.calculate(",".join(arguments), shell)),
    "pwd": lambda arguments, shell: _print_line(shell.call.folder, shell),
    "cd": _change_folder,
    "pushd": _push_folder,
    "popd": _pop_folder,
    "echo": _echo,
    "printf": _print_formatted,
    "set": _set,
    "shift": _shift,
    "unset": _unset,
    "read": _read,
    "dirname": _print_folder,
    "basename": _print_name,
    "realpath": _print_real_path,
    "readlink": _print_real_path,
    "cat": _copy_input,
    "seq": _print_sequence,
    "which": _locate_program,
}
