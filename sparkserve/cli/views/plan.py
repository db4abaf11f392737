"""Shows a Plan on one screen, or as one row of a table."""

import shlex
from collections.abc import Iterator

import click

from sparkserve.cli import output
from sparkserve.core.command import Command
from sparkserve.core.plan import HOST_GB_S, Decision, Plan, Verdict
from sparkserve.core.settings import KEPT_KV_SETTINGS, SETTING_NAMES
from sparkserve.core.units import size
from sparkserve.reporting import speeds

EXIT_CODES = {"fits": 0, "tight": 0, "no": 3}
PLAN_COLUMNS = ("SIZE", "FORMAT", "CONTEXT", "USERS", "TOK/S")
_VERDICT_COLOURS = {"fits": "green", "tight": "yellow", "no": "red"}
_LONGEST_VALUE = 28
_ORDER = ("engine", "task", *SETTING_NAMES)


def summarize_plan(plan: Plan) -> Iterator[str]:
    facts, memory, gpus = plan.facts, plan.memory, plan.settings.gpus
    verdict = format_verdict(plan.verdict)
    machine = f"{gpus} x {facts.machine.name}" if gpus > 1 else facts.machine.name
    yield f"{verdict}: {output.sanitize(facts.checkpoint.snapshot.label)} on {machine} with {facts.engine_label}"
    yield from _draw_memory_bar(plan)
    if memory.host_bytes:
        weights = (
            f", with {size(memory.offloaded_bytes)} of weights that the CPU runs" if memory.offloaded_bytes else ""
        )
        yield f"  Host RAM: up to {size(memory.host_bytes)}{weights}."
    capacity = f"{memory.max_concurrency:.1f} requests of {plan.effective.context:,} tokens fit"
    if not memory.request_bytes and memory.kv_bytes >= 0:
        reason = "An encoder needs no KV cache" if facts.checkpoint.is_encoder else "The GPU holds no KV cache"
        capacity = f"{reason}; a request may have {plan.effective.context:,} tokens"
    yield f"  {capacity}."
    if speed := _describe_speed(plan):
        yield from output.hang_text("  ", speed)


def format_verdict(verdict: Verdict) -> str:
    return click.style(verdict, fg=_VERDICT_COLOURS[verdict], bold=True)


def format_rate(tok_s: float) -> str:
    return f"{tok_s:,.{int(tok_s < 10)}f}"


def format_decisions(plan: Plan) -> Iterator[str]:
    """Yield each decision with its reason, the variables last. A reason that neighbours share is given once."""
    ordered = sorted(plan.decisions, key=lambda decision: (*_ORDER, decision.setting).index(decision.setting))
    rows = [(decision.setting, _format_value(plan, decision), decision.why) for decision in ordered]
    left = max((len(setting) + len(value) for setting, value, _ in rows), default=0) + 3
    for (setting, value, why), before in zip(rows, [("", "", ""), *rows], strict=False):
        label = f"  {setting} {click.style(value, bold=True)}{' ' * (left - len(setting) - len(value) - 1)}"
        yield from [label.rstrip()] if why == before[2] else output.hang_text(label, why)


def format_command(command: Command) -> Iterator[str]:
    """Yield the command's lines, ready to paste: wrapped between flags, with continuations."""
    pieces = [f"{name}={shlex.quote(value)}" for name, value in command.shown_env.items()]
    for position, word in enumerate(command.shown_argv):
        if position and not word.startswith("--"):
            pieces[-1] += f" {shlex.quote(word)}"
        else:
            pieces.append(shlex.quote(word))
    line = " "
    for piece in map(output.sanitize, pieces):
        if line.strip() and len(line) + len(piece) > output.measure_width() - 3:
            yield f"{line} \\"
            line = "   "
        line += f" {piece}"
    yield line


def format_plan_cells(plan: Plan) -> list[str]:
    """Return a plan as one row of a table, under PLAN_COLUMNS."""
    checkpoint, gpus = plan.facts.checkpoint, plan.settings.gpus
    weights = size(sum(file.size for file in checkpoint.snapshot.files.values()))
    largest = max(checkpoint.tensors, key=lambda tensors: tensors.bytes, default=None)  # pickled weights list none
    dtype = largest.dtype.lower() if largest else "-"
    stored = plan.settings.quantization or "+".join(checkpoint.quantization.schemes[:2]) or dtype
    known = [f"{weights} on {gpus} GPUs" if gpus > 1 else weights, stored]
    if plan.verdict == "no":
        return [*known, "-", "-", "-"]
    users = min(plan.memory.max_concurrency, plan.effective.sequences or plan.memory.max_concurrency)
    return [*known, f"{plan.effective.context or 0:,}", f"{round(users, 1):g}", _format_speed_cell(plan)]


def _format_speed_cell(plan: Plan) -> str:
    if not (speed := speeds.expect_speed(plan)):
        return "-"
    if speed.basis == "measured":
        return f"{format_rate(speed.tok_s)}, measured"
    return f"~{format_rate(speed.tok_s)}{' + draft' if plan.settings.speculation else ''}"


def _describe_speed(plan: Plan) -> str:
    speed, ceiling = speeds.expect_speed(plan), plan.decode_ceiling
    undrafted = " before the draft" if plan.settings.speculation else ""
    if not speed:
        return f"Memory bandwidth caps one stream at {format_rate(ceiling)} tok/s{undrafted}." if ceiling else ""
    rate, spread = format_rate(speed.tok_s), f"{format_rate(speed.low_tok_s)} to {format_rate(speed.high_tok_s)}"
    if speed.basis == "measured":
        return f"One stream: {rate} tok/s ({spread}), measured here with {speed.workload}."
    cap = f"; bandwidth caps it at {format_rate(ceiling)}" if ceiling else ""
    cap += f", if the host's RAM gives an assumed {HOST_GB_S} GB/s" if plan.memory.offloaded_bytes else ""
    return f"One stream: about {rate} tok/s{undrafted} ({spread}, estimated){cap}."


def _format_value(plan: Plan, decision: Decision) -> str:
    value = decision.value
    if decision.setting == "draft_model" and plan.draft:
        value = plan.draft.name.rpartition("/")[2]
    elif decision.setting == "projector":
        value = value.rpartition("/")[2]
    elif decision.setting == "quantization_options":
        value = "by layer"
    elif decision.setting in KEPT_KV_SETTINGS and value:
        value = size(value)
    elif decision.setting == "adapters":
        value = ",".join(value)
    elif isinstance(value, dict):
        value = ",".join(f"{key}={each}" for key, each in value.items())
    elif value is None or isinstance(value, bool):
        value = "on" if value else "off"
    text = output.sanitize(str(value))
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"


def _draw_memory_bar(plan: Plan) -> Iterator[str]:
    memory = plan.memory
    short = memory.kv_bytes < memory.request_bytes
    parts = [
        ("weights", memory.weights_bytes, "█", "blue"),
        ("engine", memory.overhead_bytes, "▓", "magenta"),
        ("state", memory.state_bytes, "▚", "cyan"),
        ("KV needed" if short else "KV", max(memory.kv_bytes, memory.request_bytes), "▒", "red" if short else "green"),
        ("in use", memory.total_bytes - memory.free_bytes, "░", "yellow"),
    ]
    rest = "left to the host" if plan.facts.machine.unified else "free"
    parts.append((rest, memory.total_bytes - sum(part[1] for part in parts), "·", "bright_black"))
    parts = [part for part in parts if part[1] > memory.total_bytes / 2000]
    scale = (min(output.measure_width(), 100) - 16) / max(sum(part[1] for part in parts), 1)
    bar = "".join(click.style(mark * max(round(count * scale), 1), fg=colour) for _, count, mark, colour in parts)
    yield f"  {bar} {size(memory.total_bytes)}"
    yield "  " + "  ".join(
        f"{click.style(mark, fg=colour)} {name} {size(count)}" for name, count, mark, colour in parts
    )
