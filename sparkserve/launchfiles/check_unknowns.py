"""Reviews a command that holds values which are not known without running its file. Unknown is not absent."""

import shlex
from dataclasses import replace

from sparkserve.core import secrets
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Facts
from sparkserve.core.settings import SETTING_NAMES, Argument, Given, Settings
from sparkserve.core.table import Table
from sparkserve.launchfiles.formats import llama_swap
from sparkserve.launchfiles.launch import ParsedLaunch
from sparkserve.launchfiles.shell import unknowns
from sparkserve.planning import correction
from sparkserve.planning.unknown_settings import Unknown

_FIX = "Export the variable before the check, or write the value out."


def read_given(launch: ParsedLaunch, table: Table) -> Given:
    """Return what the command gives, without the unknown values that the judgement would rest on."""
    words = [word for each in launch.typed if not _affects_verdict(each, launch, table) for word in _show(each)]
    env = {name: unknowns.show(value) for name, value in launch.call.env.items() if not unknowns.is_unset(value)}
    return launch.engine.read(words, env, table, [word for argument in launch.filed for word in argument.words])


def review_launch(launch: ParsedLaunch, facts: Facts, given: Given) -> tuple[correction.Review, list[Finding]]:
    """Return the review, and a finding for each unknown value.

    A size is judged at the value that the planner would choose. Any other stays in the corrected command as typed.
    """
    engine, table = launch.engine, facts.release.table
    left_out = [each for each in launch.typed if _affects_verdict(each, launch, table)]
    flags = {each.flag for each in left_out}
    names = {name for name in SETTING_NAMES if flags and engine.flag_for(name, table) in flags}
    sizes = correction.choose_sizes(facts, given, names)
    assumed = {each.flag: each for each in engine.spell(Settings(**sizes), table)}
    variables = (name for name, value in launch.call.env.items() if not unknowns.is_known(unknowns.drop_unset(value)))
    unknown = Unknown(
        frozenset(names - sizes.keys()),
        frozenset({*(flags - assumed.keys()), *variables}),
        has_more=any(caveat.kind == "missing flags" for caveat in launch.call.caveats),
    )
    if assumed:
        given = correction.reread_arguments(facts, [*given.arguments, *assumed.values()], given.env)
    review = correction.review_command(facts, given, unknown)
    corrected = review.corrected.given
    kept = [replace(each, words=_show(each)) for each in left_out if corrected.value(each.flag) is None]
    kept = [replace(each, values=tuple(map(unknowns.show, each.values))) for each in kept]
    corrected = replace(corrected, arguments=(*corrected.arguments, *kept))
    notes = [
        _describe(each, launch, each in left_out, assumed.get(each.flag)) for each in launch.typed if _is_unknown(each)
    ]
    return replace(review, corrected=replace(review.corrected, given=corrected)), notes


def _is_unknown(argument: Argument) -> bool:
    is_plumbing = argument.value == llama_swap.PORT or secrets.is_secret_flag(argument)
    return not is_plumbing and not all(map(unknowns.is_known, argument.words))


def _affects_verdict(argument: Argument, launch: ParsedLaunch, table: Table) -> bool:
    """Return True if the argument's value is not known and the judgement would rest on it."""
    if not _is_unknown(argument):
        return False
    alone, flag = launch.engine.read(_show(argument), {}, table), table.flags.get(argument.flag)
    is_revision = argument.flag == launch.engine.traits.flags.revision
    return bool(alone.misspelt or alone.settings != Settings() or (flag and flag.choices) or is_revision)


def _show(argument: Argument) -> tuple[str, ...]:
    return tuple(map(unknowns.show, argument.words))


def _describe(argument: Argument, launch: ParsedLaunch, matters: bool, assumed: Argument | None) -> Finding:
    """Return the finding for one argument whose value is not known."""
    outcome = "So the verdict is not certain." if matters else "The verdict does not rest on it."
    outcome = f"It was judged as {shlex.join(assumed.words)}, which sparkserve would choose." if assumed else outcome
    message = f"{' '.join(_show(argument))}, in the command on {launch.call.place}, is not known without running it."
    return Finding("warning" if matters else "note", "unresolved", f"{message} {outcome}", _FIX, tight=matters)
