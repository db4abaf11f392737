"""Which drafts a plan may take without being asked, and why it passes one over."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from msgspec import Struct

from sparkserve.core import draft_config
from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.finding import Finding
from sparkserve.core.plan import POLICY, Decision, Facts, Plan, Request
from sparkserve.core.settings import LOOKUP_METHODS
from sparkserve.planning import draft_length, fit, flag_checks, rules

LEFT_OUT = "no-draft"  # the code of the note on a trained draft that a plan does not use
_MOST_USERS = 8
_MOST_AGENTS = 64  # on an H100, a look-up still sped up copied code at this many streams


class Objection(Struct, frozen=True):
    why: str
    fix: str = ""  # where asking for the draft would not be enough


def is_open(facts: Facts, request: Request) -> bool:
    """Return True if the choice of a draft is left to sparkserve, for work that one could speed up."""
    given, checkpoint = request.given.settings, facts.checkpoint
    if request.draft or given.speculation or request.workload == "batch" or not facts.machine.gpus:
        return False
    is_light = (request.users or given.sequences or 1) <= (_MOST_AGENTS if request.workload == "code" else _MOST_USERS)
    return is_light and checkpoint.task == "generate" and not checkpoint.shape.is_diffusion


def list_methods(facts: Facts, request: Request, plain: Plan) -> list[str]:
    """List the draft methods to try: a trained draft, the checkpoint's own, then a look-up if a rule prefers one."""
    is_decided = any(decision.setting == "speculation" for decision in plain.decisions)
    if is_decided or not is_open(facts, request) or plain.settings.pp > 1:
        return []
    others = (facts.checkpoint.own_draft_method, *rules.list_preferred(facts, "speculation"))
    known = [method for method in others if method and flag_checks.is_known_draft(facts, method)]
    return list(dict.fromkeys([facts.draft.draft_method, *known] if facts.draft else known))


def find_objection(drafted: Plan, plain: Plan, has_room: bool) -> Objection | None:
    """Return why a plan is better off without a draft that nobody asked for, or None."""
    facts, method = drafted.facts, drafted.settings.speculation
    if (limit := draft_length.find_draft_limit(facts, method)) and limit < (drafted.effective.context or 0):
        return Objection(f"The draft has a context of only {limit:,} tokens.")
    if drafted.draft and drafted.draft.own_code and drafted.settings.trust_remote_code:
        return Objection("The draft brings code of its own, which the engine could run along with the model's.")
    had = {finding.code for finding in plain.findings} | fit.CODES
    if fault := next((each for each in drafted.findings if each.level != "note" and each.code not in had), None):
        return Objection(fault.message, fault.fix if fault.level == "error" else "")
    if facts.workload == "code" and plain.effective.prefix_caching and not drafted.effective.prefix_caching:
        return Objection(f"With a draft, {facts.engine_label} turns off the prefix cache, which an agent needs more.")
    return None if has_room else Objection(f"There is no room for the {method} draft.")


def explain_refusals(plan: Plan, refusals: Mapping[str, Objection]) -> Plan:
    """Return the plan with the reason for each draft method that the policy passed over."""
    draft = plan.facts.draft
    if draft and (objection := refusals.get(draft.draft_method)):
        plan = replace(plan, findings=(*plan.findings, explain_omission(draft.name, objection.why, objection.fix)))
    if refusals and not plan.settings.speculation:
        why = " ".join(dict.fromkeys(each.why for each in refusals.values()))
        plan = replace(plan, decisions=(*plan.decisions, Decision("speculation", "off", why, POLICY)))
    return plan


def explain_omission(repo: str, why: str, fix: str = "") -> Finding:
    fix = fix or f"To use it all the same, add: --draft {repo}"
    return Finding("note", LEFT_OUT, f"The trained draft {repo} is left out. {why}", fix)


def explain_method(facts: Facts, method: str) -> str:
    if method in LOOKUP_METHODS:
        return "An agent copies much from its prompt, and this is the release's best look-up. It slows down prose."
    if facts.draft and method == facts.draft.draft_method:
        return "A draft was trained for this model, and it fits."
    return "The checkpoint holds MTP tensors, and they fit."


def decide_tokens(draft: Checkpoint) -> Iterator[Decision]:
    """Choose as many draft tokens as the draft was trained on. Rules may lower that."""
    if draft.draft_method in ("dflash", "dspark") and (tokens := draft_config.count_trained_tokens(draft)):
        yield Decision("draft_tokens", tokens, "The block that the draft was trained on.", "the checkpoint")
