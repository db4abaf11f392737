"""Which of the engine's kernels the driver cannot run. The rules say which settings need each."""

from collections.abc import Iterator

from sparkserve.core.build import Shortfall
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Facts

CODE = "driver-too-old"


def list_unrunnable(facts: Facts) -> frozenset[str]:
    """Return the kernels that are sure to fail. Of a profile's driver, or of a build that was not read, none is."""
    shortfall = facts.shortfall
    kernels = shortfall.kernels if shortfall and _is_certain(facts) and not shortfall.is_total else ()
    return frozenset(name.replace(" ", "") for name in kernels)  # in a rule, a space means `and`


def check_driver(facts: Facts) -> Iterator[Finding]:
    """Refuse a build that cannot run at all, and warn of one that may lack some kernels."""
    if not (shortfall := facts.shortfall):
        yield from _note_compiling(facts)
        return
    message, fix = _describe(facts, shortfall)
    if not facts.release.build_known:
        message = f"If it is built as the wheel of {facts.release.table.release} is, {message}"
    if not _is_certain(facts):
        if facts.machine.driver_assumed:
            fix = "To judge by that machine's own driver, save `sparkserve hardware --json` there for --hardware."
            fix = f"{facts.runnable_release} runs on the usual one. {fix}" if facts.runnable_release else fix
        yield Finding("warning", CODE, message, fix)
    elif shortfall.is_total:
        yield Finding("error", CODE, message, fix)


def explain_refusal(facts: Facts, why: str) -> tuple[str, str]:
    """Return the message and the fix for settings that need a kernel which cannot run."""
    shortfall = facts.shortfall
    assert shortfall
    message, fix = _describe(facts, shortfall)
    return f"{why} {message}", fix


def _note_compiling(facts: Facts) -> Iterator[Finding]:
    if facts.release.build_known and (gpus := facts.machine.gpus) and facts.release.build.compiles_first(gpus[0].sm):
        message = (
            f"{facts.engine_label} has no code for sm_{gpus[0].sm}, so the driver compiles each kernel at its first "
            "use and keeps it. The first start, and the first request of each size, can take a minute longer."
        )
        yield Finding("note", "compiles-kernels", message)


def _describe(facts: Facts, shortfall: Shortfall) -> tuple[str, str]:
    message = shortfall.explain(facts.engine_label, facts.machine)
    return message, shortfall.advise(facts.engine.name, facts.runnable_release)


def _is_certain(facts: Facts) -> bool:
    return facts.release.build_known and not facts.machine.driver_assumed
