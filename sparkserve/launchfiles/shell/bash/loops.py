"""`for`, `while` and `until`."""

import functools
import itertools
from collections.abc import Iterator

from sparkserve.launchfiles.shell.bash import words
from sparkserve.launchfiles.shell.bash.branches import Branch, take_branch
from sparkserve.launchfiles.shell.bash.state import Shell, Status, run_all
from sparkserve.launchfiles.shell.bash.syntax import Statement
from sparkserve.launchfiles.shell.caveats import Caveat

_MOST_ROUNDS = 200
_MOST_TRIES = 4


def run_for(statement: Statement, shell: Shell) -> None:
    shell.used = set()
    name = "".join(each.token.text for each in statement.list_field("variable"))
    if name.startswith("(("):
        start, condition, step, *_ = *name[2:-2].split(";"), "", ""
        words.calculate_text(start, shell)
        for _round in _count_rounds(statement, shell):
            if not words.calculate_text(condition.strip() or "1", shell) or not _run_round(statement, shell):
                break
            words.calculate_text(step, shell)
        return
    if statement.token.text == "select":
        shell.note("guess", "asks for a choice, and the first was taken")
    has_list = any(part.kind == "in" for part in statement.children)
    typed = [each.token.text for each in statement.list_field("value")] if has_list else ['"$@"']
    values, caveats = words.expand_words(typed, shell, keep_unset=False), set(shell.used)
    rounds = _count_rounds(statement, shell) if all(map(str.isdecimal, values)) else itertools.count()
    for value, _round in zip(values, rounds, strict=False):
        shell.used = set(caveats)
        shell.assign(name, {"0": value})
        if not _run_round(statement, shell):
            break


def run_while(statement: Statement, shell: Shell) -> None:
    """Run a `while` or `until` loop. One that starts the server again whenever it ends runs once."""
    condition = statement.list_field("condition")
    for _round in _count_rounds(statement, shell):
        before, launches = (dict(shell.variables), shell.arguments), len(shell.launches)
        run_all(condition, shell)
        if any(caveat.is_guess for caveat in shell.status.caveats):
            branches: list[Branch] = [lambda shell: None, functools.partial(_run_round, statement)]
            caveat = Caveat(statement.token.place, "guess", "has a loop that was taken not to run")
            take_branch(shell, branches, 0, frozenset({caveat}))
            break
        if shell.status.succeeded != (statement.token.text == "while") or not _run_round(statement, shell):
            break
        is_endless = all(part.token.text in ("true", ":") for part in condition[:1])
        if before == (shell.variables, shell.arguments) or (is_endless and len(shell.launches) > launches):
            break
    shell.status = Status()


def _count_rounds(loop: Statement, shell: Shell) -> Iterator[int]:
    """Yield the numbers of a loop's rounds, up to a limit.

    A loop that only runs other programs is waiting for something, so it gets only a few.
    """
    tries = 0
    for number in range(_MOST_ROUNDS):
        launches, others = len(shell.launches), len(shell.others)
        yield number
        if len(shell.launches) == launches and len(shell.others) > others:
            tries += 1
        if tries == _MOST_TRIES:
            return
    shell.lasting |= {Caveat(loop.token.place, "guess", f"has a loop that was left after {_MOST_ROUNDS} rounds")}


def _run_round(loop: Statement, shell: Shell) -> bool:
    """Run a loop's body once, and return True if the loop goes on."""
    run_all(loop.list_field("body"), shell)
    jump = shell.jump
    shell.jump = None if jump in ("break", "continue") else jump
    return jump in (None, "continue")
