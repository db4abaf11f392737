"""Walks a script's statements, and looks for a launch in each program that the script would start."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash import assignments, branches, conditions, loops, syntax, words
from sparkserve.launchfiles.shell.bash.assignments import ASSIGNMENT
from sparkserve.launchfiles.shell.bash.branches import Branch
from sparkserve.launchfiles.shell.bash.builtins import BUILTINS
from sparkserve.launchfiles.shell.bash.state import Shell, ShellVariable, Status, run_all
from sparkserve.launchfiles.shell.bash.syntax import Statement
from sparkserve.launchfiles.shell.bash.tokens import Token
from sparkserve.launchfiles.shell.caveats import Caveat, Place
from sparkserve.launchfiles.shell.invocation import Call, Invocation, Reading, require_shallow

_DEEPEST_RECURSION = 3
_INNER_KEYWORDS = ("then", "elif", "else", "fi", "do", "done", "esac", "}")
# These prepare a shell or a Python environment, and say nothing about the launch.
_SET_UP = re.compile(r"activate$|\b(conda|mamba|micromamba|pyenv)\b|/\.?(bashrc|zshrc|bash_profile|profile)$|/bin/env$")


def run_script(
    text: str, call: Call, reading: Reading, script: str, arguments: Sequence[str] | None, *, is_pasted: bool = False
) -> list[Invocation]:
    """Interpret a script in a new shell, and return its launches.

    `call` gives its variables and folder, and the place of the first line.
    """
    variables = {name: ShellVariable({"0": value}, is_exported=True) for name, value in call.env.items()}
    shell = Shell(reading, call, _run, _capture_output, script, script, arguments, variables, place=call.place)
    _run_text(text, call.place, shell, is_pasted)
    if reading.is_eager and not reading.depth:
        _try_functions(shell)
    if shell.launches:
        reading.other_commands += shell.others
    return list(shell.launches)


def _try_functions(shell: Shell) -> None:
    """Call the script's functions until one launches, since a file meant to be sourced only defines its launch."""
    for name, function in shell.functions.items():
        if shell.launches:
            return
        caveat = Caveat(function.token.place, "guess", f"defines {name}, which was taken to be called")
        shell.jump, shell.caveats = None, frozenset({caveat})
        _call_function(name, None, shell)


def _run_text(text: str, place: Place, shell: Shell, is_pasted: bool = False) -> None:
    shell.reading.spend(1 + len(text) // 100)
    program = syntax.parse(text, place, is_pasted)
    if fault := program.find_fault():
        _note_fault(fault, shell)
    _run(program, shell)


def _note_fault(place: Place, shell: Shell) -> None:
    """Note a syntax error at `place`."""
    text = "is not valid bash, so the script may have been misread"
    caveat = Caveat(place, "guess", text, "Find the fault with bash -n.")
    shell.lasting |= {caveat}
    shell.reading.unread.append(caveat)


def _run(statement: Statement, shell: Shell) -> None:
    if shell.jump or not statement.node.is_named:
        return
    shell.reading.spend()
    shell.reading.depth += 1
    require_shallow(shell.reading.depth)
    shell.place = statement.token.place
    _RUNNERS.get(statement.kind, _run_children)(statement, shell)
    shell.reading.depth -= 1


def _run_children(statement: Statement, shell: Shell) -> None:
    run_all(statement.children, shell)


def _run_in_subshell(shell: Shell, work: Branch) -> Shell:
    """Do `work` in a subshell, which changes no variable, and return that subshell."""
    inner = shell.copy()
    inner.output = ""
    work(inner)
    shell.launches, shell.others, shell.status = inner.launches, inner.others, inner.status
    return inner


def _capture_output(shell: Shell, text: str) -> str:
    inner = _run_in_subshell(shell, lambda inner: _run_text(text, shell.place, inner))
    if not unknowns.is_stand_in(inner.output.strip()):  # a stand-in is reported by itself, where it is used
        shell.used |= inner.status.caveats
    return inner.output


def _run_subshell(statement: Statement, shell: Shell) -> None:
    shell.print(_run_in_subshell(shell, functools.partial(_run_children, statement)).output)


def _run_pipeline(statement: Statement, shell: Shell) -> None:
    outer = shell.stdin
    for part in statement.children[::2]:
        shell.stdin = _run_in_subshell(shell, functools.partial(_run, part)).output
    shell.print(shell.stdin or "")
    shell.stdin = outer


def _run_negation(statement: Statement, shell: Shell) -> None:
    _run_children(statement, shell)
    shell.status = replace(shell.status, succeeded=not shell.status.succeeded)


def _define_function(statement: Statement, shell: Shell) -> None:
    for name, body in zip(statement.list_field("name"), statement.list_field("body"), strict=False):
        shell.functions = {**shell.functions, name.token.text: body}


def _call_function(name: str, arguments: Sequence[str] | None, shell: Shell) -> None:
    if shell.calls.count(name) >= _DEEPEST_RECURSION:  # as a menu that asks again does
        shell.jump = "exit"
        return
    outer, caveats = (shell.arguments, shell.shadowed, shell.calls), shell.caveats
    shell.arguments, shell.shadowed, shell.calls = arguments, {}, (*shell.calls, name)
    shell.caveats |= shell.used
    _run(shell.functions[name], shell)
    _restore_variables(shell.shadowed.items(), shell)
    shell.arguments, shell.shadowed, shell.calls = outer
    shell.status = replace(shell.status, caveats=shell.status.caveats | (shell.caveats - caveats))
    shell.caveats = caveats
    shell.jump = shell.jump if shell.jump == "exit" else None


def _restore_variables(saved: Iterable[tuple[str, ShellVariable | None]], shell: Shell) -> None:
    for name, variable in saved:
        shell.variables.pop(name, None)
        if variable:
            shell.variables[name] = variable


def _run_command(statement: Statement, shell: Shell) -> None:
    found = statement.list_tokens()
    shell.used = set().union(*(token.caveats for token in found))
    typed = [token.text for token in found if token.kind == "word"]
    settings = list(_list_leading_assignments(typed))
    typed = typed[len(settings) :]
    if not typed:
        shell.status = Status()
        for setting in settings:
            assignments.assign_word(setting, shell)
    elif typed[0] in _INNER_KEYWORDS:  # the grammar takes a stray one for a program
        _note_fault(shell.place, shell)
    elif typed[0] in assignments.DECLARATIONS:
        assignments.declare_variables(typed[0], typed[1:], shell)
        shell.status = Status()
    elif typed[0].startswith("(("):
        number = words.calculate_text(typed[0][2:-2], shell)
        result = conditions.guess_result(shell, typed[0], False) if number is None else bool(number)
        shell.status = Status(result, frozenset(shell.used))
    elif found[0].kind == "word" and found[0].parts:
        shell.status = Status(conditions.evaluate_test(found[0].parts, shell, is_double=True), frozenset(shell.used))
    else:
        argv = words.expand_words(typed, shell, keep_unset=typed[0] not in BUILTINS)
        shell.call = replace(shell.call, word_places={token.text.strip("'\""): token.place for token in found})
        saved = [(setting[1], shell.variables.get(setting[1])) for setting in settings]
        for setting in settings:
            assignments.assign_word(setting, shell)
            shell.variables[setting[1]] = replace(shell.variables[setting[1]], is_exported=True)
        _run_redirected(argv, [token for token in found if token.kind == "redirect"], shell)
        _restore_variables(saved, shell)


def _list_leading_assignments(typed: Iterable[str]) -> Iterator[re.Match[str]]:
    for word in typed:
        if not (match := ASSIGNMENT.fullmatch(word)):
            return
        yield match


def _run_redirected(argv: list[str], redirects: list[Token], shell: Shell) -> None:
    stdin, output, targets = shell.stdin, shell.output, []
    for token in redirects:
        target, *document = token.parts
        if document:
            is_literal = re.search(r"""['"\\]""", target)
            shell.stdin = document[0] if is_literal else words.expand_text(document[0], shell, "document")
        elif token.text == "<<<":
            shell.stdin = words.expand_text(target, shell) + "\n"
        elif token.text == "<":
            shell.stdin = unknowns.mark_unknown(target)
        elif token.text in (">", ">>", "1>", "&>", ">&"):
            targets.append((words.expand_text(target, shell), token.text == ">>"))
    if "tee" in argv[:2] and shell.stdin:
        _write_file(argv[-1], shell.stdin, "-a" in argv, shell)
    if argv:
        _run_program(argv, shell)
    for target, appends in targets[-1:]:
        if argv[:1] in (["cat"], ["echo"], ["printf"]) and not target.startswith("/dev/") and not target.isdecimal():
            _write_file(target, shell.output[len(output) :], appends, shell)
        shell.output = output
    shell.stdin = stdin


def _write_file(name: str, text: str, appends: bool, shell: Shell) -> None:
    """Record the text that the script would write to a file. Nothing is written to disk."""
    path, written = os.path.normpath(Path(shell.call.folder, shell.call.on_host(name))), shell.reading.written
    if path in written or not appends:
        written[path] = written[path] + text if appends else text
        shell.reading.spend(len(written[path]) // 200)


def _run_program(argv: list[str], shell: Shell) -> None:
    name, arguments = argv[0], argv[1:]
    if name in shell.functions:
        _call_function(name, arguments, shell)
    elif name in ("source", ".") and arguments:
        _source_file(arguments[0], shell)
    elif name == "eval":
        _evaluate_text(" ".join(arguments), shell)
    elif name == "command" and arguments[:1] == ["-v"]:
        _run_program(["which", *arguments[1:]], shell)
    elif name in BUILTINS and (result := BUILTINS[name](arguments, shell)) is not None:
        shell.status = Status(result, frozenset(shell.used))
    else:
        _start_program(argv, shell)


def _start_program(argv: list[str], shell: Shell) -> None:
    """Look for launches in an external command, which is taken to succeed."""
    shell.reading.spend(8 + (len(shell.variables) + len(shell.used)) // 20)
    launches = shell.reading.start(shell.build_call(argv), shell.reading)
    shell.launches += tuple(launches)
    if not launches and argv[0] not in BUILTINS:
        shell.others += (tuple(argv[:2]),)
    shell.print(unknowns.mark_unknown(argv[0]))
    shell.note("success", f"runs {argv[0]}, which was taken to succeed")
    shell.status = Status(True, frozenset(shell.used))
    if argv[0] == "exec" and argv[1:]:
        shell.jump = "exit"


def _source_file(name: str, shell: Shell) -> None:
    shell.status = Status()
    if _SET_UP.search(unknowns.show(name)):
        shell.others += (("source", name),)
        return
    path = shell.reading.locate_file(name, shell.call)
    text = shell.reading.read_file(path) if path != shell.source else ""
    if text is None:
        caveat = Caveat(
            shell.place, "missing variables", f"reads {name}, which is not here, so what it sets is missing"
        )
        shell.lasting |= {caveat}
        return
    outer, shell.source = shell.source, path
    _run_text(text, Place(Path(path).name), shell)
    shell.source, shell.jump = outer, None if shell.jump == "return" else shell.jump


def _evaluate_text(text: str, shell: Shell) -> None:
    """Carry out `eval`."""
    if not unknowns.is_stand_in(text):
        shell.caveats |= shell.used
        _run_text(text, shell.place, shell)
    elif not _SET_UP.search(unknowns.show(text)):
        said = f"sets variables from {text}, which is not known without running it"
        shell.lasting |= {Caveat(shell.place, "missing variables", said)}


_RUNNERS: dict[str, Callable[[Statement, Shell], None]] = {
    "command": _run_command,
    "list": branches.run_list,
    "pipeline": _run_pipeline,
    "subshell": _run_subshell,
    "negated_command": _run_negation,
    "if_statement": branches.run_if,
    "case_statement": branches.run_case,
    "for_statement": loops.run_for,
    "while_statement": loops.run_while,
    "function_definition": _define_function,
}
