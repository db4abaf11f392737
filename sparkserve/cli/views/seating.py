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
from sparkserve.sharing.outlook import foresee_swaps
from sparkserve.sharing.seats import Seat, Seating
from sparkserve.store.servers import ServerRecord


def show_seating(seating: Seating) -> Verdict:
    output.print_result(_encode_seating(seating), _format_seating(seating), _list_findings(seating))
    return _judge_seating(seating)


def show_gateway(record: ServerRecord, seating: Seating, findings: Sequence[Finding], *, detached: bool) -> None:
    lines = [
        *_format_seating(seating),
        "",
        f"The API is at {record.url}/v1, and the status page at {record.url}/",
        f"  curl {record.url}{routes.MODELS}",
        "Stop it with: sparkserve down" if detached else "Ctrl-C stops it.",
    ]
    fields = {"url": record.url, "port": record.port, "log": str(record.log), **_encode_seating(seating)}
    output.print_result(fields, lines, [*findings, *_list_findings(seating)])


def _judge_seating(seating: Seating) -> Verdict:
    return "no" if seating.faults else find_worst_verdict(seat.model.plan for seat in seating.seats.values())


def _list_findings(seating: Seating) -> tuple[Finding, ...]:
    faults = [error.finding(f"{name}: ") for name, error in seating.faults.items()]
    own = [
        replace(each, message=f"{name}: {each.message}")
        for name, seat in seating.seats.items()
        for each in seat.model.plan.findings
    ]
    return sort_findings([*faults, *own])


def _encode_seating(seating: Seating) -> dict[str, Any]:
    return {
        "verdict": _judge_seating(seating),
        "gpus": [{"index": gpu, "room_bytes": room} for gpu, room in seating.room.items()],
        "models": [_encode_seat(seating, seat) for seat in seating.seats.values()],
    }


def _encode_seat(seating: Seating, seat: Seat) -> dict[str, Any]:
    outlook = foresee_swaps(seating, seat)
    return {
        "name": seat.name,
        "resident": seat.resident,
        "ttl": seat.ttl,
        "sleep_level": seat.level,
        "sleep_reason": seat.why_level,
        "awake_bytes": seat.awake_bytes,
        "asleep_bytes": seat.asleep_bytes,
        "beside": outlook.beside,
        "swap_seconds": outlook.swap_seconds,
        **reports.report_model(seat.model).as_json(),
    }


def _format_seating(seating: Seating) -> Iterator[str]:
    if not seating.seats:
        return
    seats = list(seating.seats.values())
    yield f"{seats[0].model.plan.facts.machine.name}: models may take {' and '.join(map(size, seating.room.values()))}."
    yield ""
    yield from output.format_table(("MODEL", "CONTEXT", "AWAKE", "ASLEEP", "GIVES WAY BY"), map(_format_row, seats))
    for seat in seats:
        if not seat.resident:
            yield from ["", *output.hang_text(output.sanitize(f"{seat.name}: "), _explain_seat(seating, seat))]


def _format_row(seat: Seat) -> tuple[str, ...]:
    way = "never: resident" if seat.resident else f"sleep, level {seat.level}" if seat.level else "a stop"
    context, asleep = f"{seat.model.plan.effective.context or 0:,}", size(seat.asleep_bytes) if seat.level else "-"
    return seat.name, context, size(seat.awake_bytes), asleep, way


def _explain_seat(seating: Seating, seat: Seat) -> str:
    outlook = foresee_swaps(seating, seat)
    lines = [f"It fits beside {', '.join(outlook.beside) or 'no other model'}."]
    if swaps := [f"{seconds:g} s from {name}" for name, seconds in outlook.swap_seconds.items()]:
        lines.append(f"A swap to it takes about {', '.join(swaps)}.")
    return "\n".join([*lines, seat.why_level])
