"""The machine that the options describe."""

from dataclasses import replace

from sparkserve.core.errors import InputError
from sparkserve.core.loans import LoanTerms
from sparkserve.core.machine import VISIBLE, Machine
from sparkserve.core.options import Options
from sparkserve.core.planned import DEFAULT_INPUTS, PlanInputs
from sparkserve.core.units import plural, size
from sparkserve.hardware import named


def describe_machine(options: Options, inputs: PlanInputs = DEFAULT_INPUTS) -> Machine:
    if options.hardware:
        found = named.load_machine(options.hardware, options.project.folder)
    elif inputs.machine:
        found = inputs.machine
    else:
        from sparkserve.hardware import detect

        found = detect.detect_machine(options.project.visible_gpus)
    visible = {**(inputs.share.variables if inputs.share else {}), **options.env}.get(VISIBLE, "").split(",")
    chosen = tuple(gpu for gpu in found.gpus if str(gpu.index) in visible)
    if found.detected and chosen:  # the engine will see only these
        found = replace(found, gpus=chosen)
    if inputs.idle:
        found = named.make_idle(found)
    if inputs.terms:
        found = _apply_terms(found, inputs.terms)
    if inputs.cluster:  # every rank gets the same settings
        found = found.with_memory(free=min(found.free_bytes, *(node.free_bytes for node in inputs.cluster[1:])))
    if options.total_memory is not None or options.free_memory is not None:
        found = found.with_memory(options.total_memory, options.free_memory)
    if inputs.share and inputs.share.free_bytes is not None:
        found = found.with_memory(free=inputs.share.free_bytes)
    if found.free_bytes > found.total_bytes:
        message = f"{size(found.free_bytes)} cannot be free of {size(found.total_bytes)}."
        raise InputError(message, "Correct --free-memory or --total-memory; both are per GPU.")
    have = len(found.gpus) if found.detected or found.shares_host_memory else None
    if options.gpus and have is not None and options.gpus > max(have, 1):
        fix = "Use --nodes for several machines." if found.unified else "Lower --gpus, or plan with --hardware NAME."
        raise InputError(f"--gpus is {options.gpus}, and this {found.name} has {plural(have, 'GPU')}.", fix)
    return found


def _apply_terms(machine: Machine, terms: LoanTerms) -> Machine:
    """Return the machine as a borrower will have it: with the gateway's models evicted, but for those that stay."""

    def predict_free(gpu: int, free_bytes: int, total_bytes: int) -> int:
        coming = 0 if terms.is_granted else terms.evictable.get(gpu, 0)
        most = max(total_bytes - idle_use, free_bytes) - terms.kept.get(gpu, 0)
        return max(min(free_bytes + coming, most), 0)

    idle_use = machine.total_bytes - named.make_idle(machine).free_bytes
    if machine.shares_host_memory:
        return machine.with_memory(free=predict_free(0, machine.free_bytes, machine.total_bytes))
    gpus = (replace(gpu, free_bytes=predict_free(gpu.index, gpu.free_bytes, gpu.total_bytes)) for gpu in machine.gpus)
    return replace(machine, gpus=tuple(gpus))
