"""Borrows memory from a running gateway, for servers that it does not run itself."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from sparkserve.core.events import Happened, Reporter
from sparkserve.core.loans import Loan, LoanTerms
from sparkserve.core.planned import PlannedModel
from sparkserve.resolve import plans
from sparkserve.runtime import orders
from sparkserve.sharing import room
from sparkserve.startup import free_memory
from sparkserve.store import servers


def find_terms() -> LoanTerms | None:
    """Return the terms on which the gateway lends, if one runs."""
    return orders.fetch_terms(gateway) if (gateway := servers.find_gateway()) else None


def plan_as_borrower(model: PlannedModel) -> PlannedModel:
    """Plan a model for the memory that it would have once the gateway had evicted its own, if a gateway runs."""
    if model.inputs.terms and model.inputs.terms.is_granted:
        return model
    terms = find_terms()
    return model if terms == model.inputs.terms else plans.replan(model, inputs=replace(model.inputs, terms=terms))


def needs_loan(model: PlannedModel) -> bool:
    return bool(model.inputs.terms and not model.inputs.terms.is_granted)


@contextlib.contextmanager
def borrow_memory(models: Sequence[PlannedModel], reporter: Reporter, *, for_tuning: bool = False) -> Iterator[None]:
    """Hold a loan for models that were planned as borrowers. It outlasts the block while one of their servers runs.

    Tuning takes all that the gateway can spare, since a trial may need more than the baseline does.
    """
    terms, needs = models[0].inputs.terms, Counter[int]()
    for model in models:
        machine = model.plan.facts.machine
        count = model.plan.memory.used_bytes + room.measure_process_bytes(machine)
        needs.update(dict.fromkeys(room.list_free_bytes(machine), machine.total_bytes if for_tuning else count))
    gpus = tuple(gpu for gpu in needs if terms and gpu in terms.kept)
    if not gpus or not (gateway := servers.find_gateway()):
        yield
        return
    names = tuple(model.server_name for model in models)
    borrower = f"the tuning of {models[0].name}" if for_tuning else ", ".join(names)
    loan = Loan(borrower[:1000], os.getpid(), gpus, max(needs[gpu] for gpu in gpus), names)
    reporter.report(Happened("Borrowing memory from the gateway, which may first finish requests and unload models."))
    with orders.hold_loan(gateway, loan):
        yield


def plan_with_loan(model: PlannedModel, reporter: Reporter) -> PlannedModel:
    """Plan a borrower again once it has its loan, for the memory that has really become free."""
    if not model.inputs.terms:
        return model
    inputs = replace(model.inputs, terms=msgspec.structs.replace(model.inputs.terms, is_granted=True))
    return free_memory.replan_if_memory_freed(plans.replan(model, inputs=inputs), reporter)
