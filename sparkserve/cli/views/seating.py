"""Shows a gateway's models: who fits beside whom, and what each swap costs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sparkserve.cli import output
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.plan import Verdict, find_worst_verdict
from sparkserve.core.units import size
from sparkserve.engines import routes
from sparkserve.resolve import reports
from sparkserve.sharing.allotments import Allotment, Division
from sparkserve.sharing.swap_costs import estimate_swaps
from sparkserve.store.servers import ServerRecord


def show_seating(seating: Division) -> Verdict:
    output.print_result(_encode_seating(seating), _format_seating(seating), _list_findings(seating))
    return _judge_seating(seating)


def show_gateway(record: ServerRecord, seating: Division, findings: Sequence[Finding], *, detached: bool) -> None:
    lines = [
        *_format_seating(seating),
        "",
        f"The API is at {record.url}/v1, and the status page at {record.url}/",
        f"  curl {record.url}{routes.MODELS}",
        "Stop it with: sparkserve down" if detached else "Ctrl-C stops it.",
    ]
    fields = {"url": record.url, "port": record.port, "log": str(record.log), **_encode_seating(seating)}
    output.print_result(fields, lines, [*findings, *_list_findings(seating)])


def _judge_seating(seating: Division) -> Verdict:
    return "no" if seating.faults else find_worst_verdict(seat.model.plan for seat in seating.allotments.values())


def _list_findings(seating: Division) -> tuple[Finding, ...]:
    faults = [error.finding(f"{name}: ") for name, error in seating.faults.items()]
    own = [
        replace(each, message=f"{name}: {each.message}")
        for name, seat in seating.allotments.items()
        for each in seat.model.plan.findings
    ]
    return sort_findings([*faults, *own])


def _encode_seating(seating: Division) -> dict[str, Any]:
    return {
        "verdict": _judge_seating(seating),
        "gpus": [{"index": gpu, "room_bytes": room} for gpu, room in seating.room.items()],
        "models": [_encode_seat(seating, seat) for seat in seating.allotments.values()],
    }


def _encode_seat(seating: Division, seat: Allotment) -> dict[str, Any]:
    outlook = estimate_swaps(seating, seat)
    return {
        "name": seat.name,
        "resident": seat.resident,
        "ttl": seat.ttl,
        "sleep_level": seat.level,
        "sleep_reason": seat.sleep_reason,
        "awake_bytes": seat.awake_bytes,
        "asleep_bytes": seat.asleep_bytes,
        "beside": outlook.beside,
        "swap_seconds": outlook.swap_seconds,
        **reports.report_model(seat.model).as_json(),
    }


def _format_seating(seating: Division) -> Iterator[str]:
    if not seating.allotments:
        return
    seats = list(seating.allotments.values())
    yield f"{seats[0].model.plan.facts.machine.name}: models may take {' and '.join(map(size, seating.room.values()))}."
    yield ""
    yield from output.format_table(("MODEL", "CONTEXT", "AWAKE", "ASLEEP", "GIVES WAY BY"), map(_format_row, seats))
    for seat in seats:
        if not seat.resident:
            yield from ["", *output.hang_text(output.sanitize(f"{seat.name}: "), _explain_seat(seating, seat))]


def _format_row(seat: Allotment) -> tuple[str, ...]:
    way = "never: resident" if seat.resident else f"sleep, level {seat.level}" if seat.level else "a stop"
    context, asleep = f"{seat.model.plan.effective.context or 0:,}", size(seat.asleep_bytes) if seat.level else "-"
    return seat.name, context, size(seat.awake_bytes), asleep, way


def _explain_seat(seating: Division, seat: Allotment) -> str:
    outlook = estimate_swaps(seating, seat)
    lines = [f"It fits beside {', '.join(outlook.beside) or 'no other model'}."]
    if swaps := [f"{seconds:g} s from {name}" for name, seconds in outlook.swap_seconds.items()]:
        lines.append(f"A swap to it takes about {', '.join(swaps)}.")
    return "\n".join([*lines, seat.sleep_reason])
