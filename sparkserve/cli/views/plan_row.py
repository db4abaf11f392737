"""A Plan as one row of a table."""

from sparkserve.cli.views.plan import format_rate
from sparkserve.core.plan import Plan
from sparkserve.core.units import size
from sparkserve.resolve import speeds

PLAN_COLUMNS = ("SIZE", "FORMAT", "CONTEXT", "USERS", "TOK/S")


def format_plan_cells(plan: Plan) -> list[str]:
    checkpoint, gpus = plan.facts.checkpoint, plan.settings.gpus
    weights = size(sum(file.size for file in checkpoint.snapshot.files.values()))
    largest = max(checkpoint.tensors, key=lambda tensors: tensors.bytes, default=None)  # pickled weights list none
    dtype = largest.dtype.lower() if largest else "-"
    stored = plan.settings.quantization or "+".join(checkpoint.quantization.schemes[:2]) or dtype
    known = [f"{weights} on {gpus} GPUs" if gpus > 1 else weights, stored]
    if plan.verdict == "no":
        return [*known, "-", "-", "-"]
    users = min(plan.memory.max_concurrency, plan.effective.sequences or plan.memory.max_concurrency)
    return [*known, f"{plan.effective.context or 0:,}", f"{round(users, 1):g}", _format_speed(plan)]


def _format_speed(plan: Plan) -> str:
    if not (speed := speeds.expect_speed(plan)):
        return "-"
    if speed.basis == "measured":
        return f"{format_rate(speed.tok_s)}, measured"
    return f"~{format_rate(speed.tok_s)}{' + draft' if plan.settings.speculation else ''}"
