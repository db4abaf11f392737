"""Brings what `tune` measured on this machine into a plan."""

from dataclasses import replace

from msgspec import structs

from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.plan import VERDICTS, Facts, Plan, Request
from sparkserve.core.planned import PlanInputs
from sparkserve.core.settings import DRAFT_SETTINGS
from sparkserve.planning import planner, tuning
from sparkserve.resolve import past_starts
from sparkserve.store import tunings
from sparkserve.store.tunings import TunedSetup, Winner


def plan_with_tuning(facts: Facts, request: Request, options: Options, inputs: PlanInputs) -> Plan:
    """Plan with the tuned settings where they apply and cost neither context nor the verdict, and else say why not."""
    lesson = past_starts.recall_lesson(facts, options, inputs)

    def plan(request: Request) -> Plan:
        return planner.make_plan(*past_starts.apply_lesson(facts, request, lesson))

    def plan_untuned(code: str, reason: str) -> Plan:
        fix = "Measure again, with these options: sparkserve tune MODEL"
        note = Finding("note", code, f"The tuned settings are left out: {reason}.", fix)
        return plan(replace(request, findings=(note, *request.findings)))

    if inputs.tuning is not None:
        return plan(tuning.add_tuning(request, inputs.tuning, "On trial.", lesson))
    plain = plan(request)
    if options.hardware:
        return plain
    if not (winner := tunings.read(plain.facts, options.workload).winner):
        other = _find_other_tuning(plain.facts, options)
        return plan_untuned(*other) if other else plain
    then, now = winner.circumstances, describe_setup(plain, options)
    if (then.gpus, then.dummy) != (now.gpus, now.dummy):
        return plan_untuned("tuning-unused", "they were measured with other weights or another number of GPUs")
    if now.quantize not in (then.quantize, winner.changes.get("quantize") or then.quantize or "off"):
        return plan_untuned("tuning-unused", "they were measured with another --quantize")
    now = structs.replace(now, quantize=then.quantize)
    changes = {name: value for name, value in winner.changes.items() if name not in DRAFT_SETTINGS or then == now}
    made = plan(tuning.add_tuning(request, changes, _explain_winner(winner), lesson))
    if is_no_worse(made, plain):
        return made
    return plan_untuned("tuning-unused", "with these options and this much memory they would not fit or not run")


def is_no_worse(made: Plan, plain: Plan) -> bool:
    shorter = (made.effective.context or 0) < (plain.effective.context or 0)
    wider = made.settings.gpus > plain.settings.gpus
    return not shorter and not wider and VERDICTS.index(made.verdict) <= VERDICTS.index(plain.verdict)


def describe_setup(plain: Plan, options: Options) -> TunedSetup:
    settings, dummy = plain.settings, plain.settings.load_format == "dummy"
    return TunedSetup(settings.gpus, dummy, settings.speculation, options.users, options.quantize)


def _explain_winner(winner: Winner) -> str:
    cost = f" Against the untuned plan it has {winner.fidelity}." if winner.fidelity else ""
    gain = f"the plan was {winner.gain:.0%} faster with {winner.workload}"
    return f"Measured here: tuned for {winner.goal}, {gain}.{cost}"


def _find_other_tuning(facts: Facts, options: Options) -> tuple[str, str] | None:
    """Return a finding's code and reason if the model was tuned for another release or workload."""
    if old := tunings.find_outdated(facts, options.workload):
        return "tuning-outdated", f"they were measured for {old.about}"
    if others := tunings.list_tuned_workloads(facts):
        names = " and ".join(f"--workload {each}" if each else "no --workload" for each in others)
        return "tuning-unused", f"they were measured with {names}"
    return None
