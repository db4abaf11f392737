"""`if`, `case`, `&&` and `||`.

Where the condition rests on something that was assumed, every branch is tried on a copy of the shell. Whatever differs
between them is marked with the assumption, so that a launch reports only the assumptions that bear on it.
"""

import fnmatch
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash import words
from sparkserve.launchfiles.shell.bash.assignments import ASSIGNMENT
from sparkserve.launchfiles.shell.bash.state import Shell, Status, run_all
from sparkserve.launchfiles.shell.bash.syntax import Statement
from sparkserve.launchfiles.shell.caveats import Caveat, Caveats
from sparkserve.launchfiles.shell.invocation import require_shallow

Branch = Callable[[Shell], object]


def run_list(statement: Statement, shell: Shell) -> None:
    """Run a chain of commands joined by `&&` and `||`."""
    steps = []
    while statement.kind == "list":  # a long chain nests to the left
        statement, sign, *rest = statement.children
        steps.append((sign.kind == "&&", rest))
    run_all([statement], shell)
    for needs_success, rest in reversed(steps):
        if not shell.jump:
            likely = 0 if shell.status.succeeded == needs_success else 1
            # `a && b` is mostly a sequence, in which it goes without saying that `a` works.
            is_sequence = needs_success and not likely and all(r.kind == "success" for r in shell.status.caveats)
            branches: list[Branch] = [functools.partial(run_all, rest), lambda shell: None]
            # It does matter where the right side leaves the script or sets a variable.
            is_guard = rest[-1].token.text in ("exit", "{", "return") or ASSIGNMENT.match(rest[-1].token.text)
            before = shell.status.caveats
            take_branch(shell, branches, likely, frozenset() if is_sequence and not is_guard else before)
            shell.status = replace(shell.status, caveats=shell.status.caveats | before)


def run_if(statement: Statement, shell: Shell) -> None:
    parts = [part for part in statement.children if part.kind not in ("elif_clause", "else_clause")]
    _run_clauses([parts, *(part.children for part in statement.children if part.kind.endswith("_clause"))], shell)


def _run_clauses(clauses: list[list[Statement]], shell: Shell) -> None:
    shell.status = Status()
    if not clauses:
        return
    require_shallow(len(clauses) // 2)
    parts, kinds = clauses[0], [part.kind for part in clauses[0]]
    cut = kinds.index("then") if "then" in kinds else 0
    run_all(parts[:cut], shell)
    if not shell.jump:
        branches = [functools.partial(run_all, parts[cut:]), functools.partial(_run_clauses, clauses[1:])]
        take_branch(shell, branches, 0 if shell.status.succeeded else 1, shell.status.caveats)


def run_case(statement: Statement, shell: Shell) -> None:
    shell.used = set()
    typed = "".join(words.expand_text(each.token.text, shell) for each in statement.list_field("value"))
    subject, items = unknowns.drop_unset(typed), [part for part in statement.children if part.kind == "case_item"]
    patterns = [[words.expand_pattern(each.token.text, shell) for each in item.list_field("value")] for item in items]
    if not unknowns.is_known(subject):
        text = f"chooses by {subject}, which is not known without running it; it was taken to match no name"
        shell.note("guess", text)
    matching = [n for n, choices in enumerate(patterns) if any(fnmatch.fnmatchcase(subject, p) for p in choices)]

    def run_from(number: int, shell: Shell) -> None:
        shell.status = Status()
        while number < len(items):
            parts = items[number].children
            run_all(itertools.dropwhile(lambda part: part.kind != ")", parts), shell)
            later = next((other for other in matching if other > number), len(items))
            number = {";&": number + 1, ";;&": later}.get(parts[-1].kind, len(items))

    likely, caveats = matching[0] if matching else len(items), frozenset(shell.used)
    count = len(items) if ["*"] in patterns else len(items) + 1
    taken = take_branch(shell, [functools.partial(run_from, number) for number in range(count)], likely, caveats)
    if taken != likely and any(caveat.text == "$1" for caveat in caveats):  # a menu of the script's first argument
        shell.reading.choices += [each[0] for each in patterns if each and re.fullmatch(r"\w[\w.-]*", each[0])]


def take_branch(shell: Shell, branches: Sequence[Branch], likely: int, caveats: Caveats) -> int:
    """Run the `likely` branch, unless it exits with no launch, and return the index of the branch taken."""
    if not caveats:
        branches[likely](shell)
        return likely
    shell.reading.spend(len(caveats) // 20)
    outcomes = [shell.copy() for _ in branches]
    for branch, outcome in zip(branches, outcomes, strict=True):
        branch(outcome)
    is_guess = any(caveat.is_guess for caveat in caveats)
    alive = [number for number, outcome in enumerate(outcomes) if not _gives_up(outcome, shell, is_guess)]
    launching = [number for number in alive if len(outcomes[number].launches) > len(shell.launches)]
    wanted = launching if shell.reading.is_eager and launching and not shell.launches else alive
    taken = likely if likely in wanted or not wanted else (launching or wanted)[0]
    if taken != likely:
        reason = "was taken to choose the first branch that leads to a launch"
        caveats = frozenset({Caveat(shell.place, "guess", reason), *(r for r in caveats if not r.is_guess)})
    chosen, others = outcomes[taken], [outcomes[number] for number in alive if number != taken]
    if others:
        _mark_differences(chosen, others, len(shell.launches), caveats)
    vars(shell).update(vars(chosen))
    return taken


def _gives_up(outcome: Shell, before: Shell, is_guess: bool) -> bool:
    """Return True if a branch leaves with no launch, as one does that prints the usage or finds the server up."""
    is_leaving = outcome.jump == "exit" or (outcome.jump == "return" and is_guess and before.reading.is_eager)
    has_failed = not before.launches or not outcome.status.succeeded
    return is_leaving and has_failed and len(outcome.launches) == len(before.launches)


def _mark_differences(chosen: Shell, others: list[Shell], earlier: int, caveats: Caveats) -> None:
    """Attach the condition's assumptions to whatever in `chosen` would differ in another branch."""
    for other in others:
        for name in chosen.variables.keys() | other.variables.keys():
            mine, theirs = chosen.find_variable(name), other.find_variable(name)
            if mine != theirs:
                chosen.variables[name] = replace(mine, caveats=mine.caveats | caveats)
                if theirs.is_exported:
                    chosen.lasting |= caveats
        if (other.jump, other.arguments) != (chosen.jump, chosen.arguments) and other.jump not in ("break", "continue"):
            chosen.caveats |= caveats
    new = chosen.launches[earlier:]
    marked = (replace(each, call=replace(each.call, caveats=each.call.caveats | caveats)) for each in new)
    chosen.launches = (*chosen.launches[:earlier], *marked)
    chosen.status = replace(chosen.status, caveats=chosen.status.caveats | caveats)
