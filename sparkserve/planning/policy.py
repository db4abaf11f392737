"""The default policy: choose the context, then the KV dtype, then a draft from what is left."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from msgspec import Struct

from sparkserve.core.options import DRAFT_METHODS
from sparkserve.core.plan import POLICY, VERDICTS, Decision, Facts, Plan, Request, Verdict
from sparkserve.core.settings import LOOKUP_METHODS
from sparkserve.core.units import GIB
from sparkserve.planning import budget, draft_choice, draft_length, fit, parsers, rules
from sparkserve.planning.candidate import YOU, Candidate, build_plan

# Few and fixed, so that compile caches keep hitting when free memory drifts.
LADDER = (2048, *(step * 2**power for power in range(12) for step in (4096, 6144)))
_SMALL_BATCH = 2048
_AMPLE_CONTEXT = 65536
_BATCH_SEQUENCES = 1024
_USUAL_SEQUENCES = 256
_LOOKUP_SEQUENCES = 64
_FEW_SEQUENCES = 32
_LARGE_GPU_BYTES = 70 * GIB


@dataclass(frozen=True)
class _Point:
    """The three things that the search trades against each other."""

    context: int
    small_kv: bool = False
    draft: str | None = None  # the method


def choose_plan(facts: Facts, request: Request, settled: tuple[Decision, ...]) -> Plan:
    """Return the best plan on the GPUs that `facts` has."""
    if request.workload == "batch" and facts.machine.unified:  # the pool sets how many requests share a step
        request = replace(request, memory=request.memory or "max")
    narrowed = rules.narrow_rulebook(facts)
    plan = _Search(narrowed, request, settled, tuple(parsers.choose_parsers(narrowed))).run()
    return replace(plan, facts=facts)


def fits(plan: Plan) -> bool:
    """Return True if the plan has no finding about memory."""
    return not any(finding.code in fit.CODES for finding in plan.findings)


def judge_memory(plan: Plan) -> Verdict:
    """Return the verdict that the plan would have if only memory counted."""
    levels = {finding.level for finding in plan.findings if finding.code in fit.CODES}
    return "no" if "error" in levels else "tight" if levels else "fits"


def rank_memory(plan: Plan) -> int:
    """Rank a plan by its verdict on memory. Lower is better."""
    return VERDICTS.index(judge_memory(plan))


class _Search(Struct, frozen=True):
    facts: Facts
    request: Request
    settled: tuple[Decision, ...]
    parsers: tuple[Decision, ...]  # the same for every candidate

    def run(self) -> Plan:
        request, given = self.request, self.request.given.settings
        asked_context = given.context or request.context
        own, named = self.facts.checkpoint.shape.context, self._find_named_draft()
        point = _Point(asked_context or min(own, draft_length.find_draft_limit(self.facts, named) or own), draft=named)
        plan = self._find_best(point)
        if not asked_context and not fits(plan):
            point = self._find_longest(point)
            plan = self._find_best(point)
        if not asked_context and request.workload == "batch" and point.context > budget.TYPICAL_CONTEXT:
            point, plan = self._trade_context_for_sequences(point, plan)

        if (asked_context or request.users) and not self._suffices(plan) and self._may_shrink_kv(plan):
            smaller = self._find_best(replace(point, small_kv=True))
            helps = self._suffices(smaller) or rank_memory(smaller) < rank_memory(plan)
            # A plan that is refused anyway takes it too, so that the user sees the least memory that would do.
            if _has_no_new_fault(smaller, plan) and (helps or judge_memory(plan) == "no"):
                point, plan = replace(point, small_kv=True), smaller

        return self._add_draft(point, plan) if fits(plan) else plan

    def _trade_context_for_sequences(self, point: _Point, plan: Plan) -> tuple[_Point, Plan]:
        """Take a typical context if more sequences then fit, as a hybrid's full length may leave state for few."""
        shorter = replace(point, context=budget.TYPICAL_CONTEXT)
        wider = self._find_best(shorter)
        if not fits(wider) or (wider.effective.sequences or 0) <= (plan.effective.sequences or 0):
            return point, plan
        return shorter, wider

    def _add_draft(self, point: _Point, plain: Plan) -> Plan:
        """Add the first draft that fits and brings no fault, where the user chose none."""
        refusals: dict[str, draft_choice.Objection] = {}
        for method in draft_choice.list_methods(self.facts, self.request, plain):
            drafted = self._fit_draft(replace(point, draft=method))
            # Users seldom all fill the context, so a draft may take some of their pool, but no user's place.
            keeps_places = not self.request.users or drafted.effective.sequences == plain.effective.sequences
            has_room = fits(drafted) and keeps_places
            if not (objection := draft_choice.find_objection(drafted, plain, has_room)):
                return draft_choice.explain_refusals(replace(drafted, without_draft=plain), refusals)
            refusals[method] = objection
        return draft_choice.explain_refusals(plain, refusals)

    def _fit_draft(self, point: _Point) -> Plan:
        """Plan with a draft. With a workload and no context given, shorten the context somewhat to make room."""
        drafted = self._find_best(point)
        if fits(drafted) or not self.request.workload or self.request.context or self.request.given.settings.context:
            return drafted
        shorter = self._find_longest(point)
        return self._find_best(shorter) if shorter.context >= min(_AMPLE_CONTEXT, point.context * 2 // 3) else drafted

    def _find_longest(self, point: _Point) -> _Point:
        """Return the longest context on the ladder that fits, or else the shortest."""
        rungs = [replace(point, context=rung) for rung in LADDER if rung < point.context]
        too_long = bisect.bisect_left(rungs, True, key=lambda rung: not fits(self._find_best(rung)))
        return rungs[max(too_long - 1, 0)] if rungs else point

    def _suffices(self, plan: Plan) -> bool:
        return fits(plan) and (not self.request.users or self._is_roomy(plan)) and not self._runs_layers_on_cpu(plan)

    def _runs_layers_on_cpu(self, plan: Plan) -> bool:
        """Return True if whole layers have left the GPU, which costs far more speed than experts do."""
        layers = plan.effective.gpu_layers
        return layers is not None and bool(plan.memory.offloaded_bytes) and layers <= self.facts.checkpoint.shape.layers

    def _is_roomy(self, plan: Plan) -> bool:
        wanted = budget.size_wanted_pool(self.facts, self.request, plan.effective, plan.memory)
        return plan.memory.kv_bytes - plan.memory.error_bytes >= wanted

    def _find_best(self, point: _Point) -> Plan:
        """Return the plan for this context, KV dtype and draft that gives up least.

        It lowers the sequences until their state fits. Only if that is not enough does it claim the memory to four
        digits, and after that shrink the engine's batch.
        """
        if self.facts.engine.traits.abilities.exact_sizes:  # its own `claim` makes these trades
            users = Decision("sequences", self.request.users, "One for each user.", YOU)
            return self._build(point, users if self.request.users else None, small_batch=False, digits=2)
        tried = []
        for small_batch, digits in ((False, 2), (False, 4), (True, 2), (True, 4)):
            plans = []
            for sequences in self._list_sequence_counts(point):
                plans.append(self._build(point, sequences, small_batch, digits))
                if fits(plans[-1]) and self._holds_its_sequences(plans[-1]):
                    return plans[-1]
                if not (plans[-1].memory.state_bytes or self.facts.checkpoint.shape.state):
                    break  # fewer sequences would free next to nothing
            if fitting := [plan for plan in plans if fits(plan)]:
                return fitting[-1]
            tried += plans[-1:]
            # The later steps free little memory, so they cannot close a wide gap.
            memory = plans[-1].memory
            most_freed = memory.overhead_bytes + (memory.request_bytes if self._has_windows else 0)
            if memory.request_bytes - memory.kv_bytes > most_freed:
                break
        return min(tried, key=rank_memory)

    def _build(self, point: _Point, sequences: Decision | None, small_batch: bool, digits: int) -> Plan:
        asked, policy = [*self._list_asked(point)], [*self._list_defaults(point, small_batch)]
        if sequences:
            (asked if self.request.users else policy).append(sequences)
        return build_plan(self.facts, self.request, Candidate(tuple(asked), (*policy, *self.parsers), digits))

    @property
    def _has_windows(self) -> bool:
        return "sliding-window" in self.facts.checkpoint.layer_kinds

    def _holds_its_sequences(self, plan: Plan) -> bool:
        memory = plan.memory
        if memory.state_bytes:  # a separate pool, which must not crowd out the KV pool
            return self._is_roomy(plan) or bool(self.request.users)
        return (plan.effective.sequences or 1) * memory.sequence_bytes <= memory.kv_bytes

    def _list_sequence_counts(self, point: _Point) -> Iterator[Decision]:
        most, why = self._choose_most_sequences(point)
        yield Decision("sequences", most, why, YOU if self.request.users else POLICY)
        if not self.request.given.settings.sequences:
            kept = "recurrent state" if self.facts.checkpoint.shape.state else "room in the window pool"
            for count in itertools.dropwhile(lambda count: count >= most, (512, 256, 128, 64, 32, 16, 8, 4)):
                yield Decision("sequences", count, f"As many as there is {kept} for.", POLICY)

    def _choose_most_sequences(self, point: _Point) -> tuple[int, str]:
        machine = self.facts.machine
        is_large = not machine.shares_host_memory and machine.total_bytes >= _LARGE_GPU_BYTES
        if self.request.users:
            return self.request.users, "One for each user."
        if self.request.workload == "batch" and machine.gpus and not point.draft:
            why = "For batch work, many requests share each reading of the weights."
            return _BATCH_SEQUENCES if is_large else _USUAL_SEQUENCES, why
        if point.draft:
            why = "With a draft, more would take room and gain little."
            return _LOOKUP_SEQUENCES if is_large and point.draft in LOOKUP_METHODS else _FEW_SEQUENCES, why
        if machine.shares_host_memory:
            return _FEW_SEQUENCES, "On memory that the host shares, more would take room and gain little."
        return _USUAL_SEQUENCES, "More would take room for sampling and CUDA graphs, and seldom be used."

    def _list_asked(self, point: _Point) -> Iterator[Decision]:
        request = self.request
        yield from self.settled
        if request.context:
            yield Decision("context", request.context, "You asked for it.", YOU)
        if request.trust_remote_code:
            yield Decision("trust_remote_code", True, "You allowed the model's own code.", YOU)
        if request.draft == "off":
            yield Decision("speculation", None, "You turned it off.", YOU)
        elif request.draft:
            yield from self._decide_draft(point, "You asked for it.", YOU)

    def _list_defaults(self, point: _Point, small_batch: bool) -> Iterator[Decision]:
        checkpoint = self.facts.checkpoint
        own = checkpoint.shape.context
        if point.context == own:
            why = "The model's own length."
        elif point.context == draft_length.find_draft_limit(self.facts, point.draft):
            why = f"The draft's length; the model's is {own:,}."
        elif self.request.workload == "batch" and point.context == budget.TYPICAL_CONTEXT:
            why = f"For batch work, the room goes to more sequences; the model's length is {own:,}."
        else:
            why = f"The longest that fits; the model's is {own:,}."
        yield Decision("context", point.context, why, POLICY)
        if point.small_kv:
            small = self.facts.engine.traits.small_kv.name
            yield Decision("kv_cache_dtype", small, "What you asked for does not fit in 16 bits.", POLICY)
        elif checkpoint.quantization.kv and self.facts.machine.gpus:
            yield Decision("kv_cache_dtype", "fp8", "The checkpoint declares it.", "the checkpoint")
        if point.draft and not self.request.draft:
            yield from self._decide_draft(point, draft_choice.explain_method(self.facts, point.draft), POLICY)
        if (draft := self.facts.draft) and point.draft == draft.draft_method:
            yield from draft_choice.decide_tokens(draft)
        if self.request.text_only and checkpoint.weights.vision:  # here, so that a rule can say where it cannot be had
            yield Decision("text_only", True, "You asked to leave out the vision tower.", YOU)
        if small_batch:
            yield Decision("batched_tokens", _SMALL_BATCH, "A smaller batch makes room for the context.", POLICY)

    def _decide_draft(self, point: _Point, why: str, source: str) -> Iterable[Decision]:
        yield Decision("speculation", point.draft, why, source)
        if (draft := self.facts.draft) and point.draft == draft.draft_method:
            yield Decision("draft_model", str(draft.snapshot.path), why, source)

    def _find_named_draft(self) -> str | None:
        named = self.request.draft
        if self.request.given.settings.speculation or named in (None, "off"):
            return self.request.given.settings.speculation
        return named if named in DRAFT_METHODS or not self.facts.draft else self.facts.draft.draft_method

    def _may_shrink_kv(self, plan: Plan) -> bool:
        is_open, small = plan.effective.kv_cache_dtype is None, self.facts.engine.traits.small_kv.name
        return is_open and bool(self.facts.machine.gpus) and rules.accepts(self.facts, "kv_cache_dtype", small)


def _has_no_new_fault(new: Plan, old: Plan) -> bool:
    def list_faults(plan: Plan) -> set[str]:
        return {finding.code for finding in plan.findings if finding.level == "error"} - fit.CODES

    return list_faults(new) <= list_faults(old)
