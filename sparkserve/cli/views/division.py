"""Shows a gateway's models: who fits beside whom, and what each swap costs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.cli.views.lineup import fold_draft_notes
from sparkserve.cli.views.plan import EXIT_CODES
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.plan import Verdict, find_worst_verdict
from sparkserve.core.units import size
from sparkserve.engines import routes
from sparkserve.reporting import reports
from sparkserve.sharing.allotments import Allotment, Division, ProgramShare
from sparkserve.sharing.swap_costs import estimate_swaps
from sparkserve.store.servers import ServerRecord


class _Gpu(Struct):
    index: int
    room_bytes: int


class _Model(Struct):
    name: str
    resident: bool
    ttl: float | None
    sleep_level: int
    sleep_reason: str
    awake_bytes: int
    asleep_bytes: int
    beside: Sequence[str]
    swap_seconds: Mapping[str, float]
    report: reports.PlanReport
    embeds = ("report",)


class _Program(Struct):
    name: str
    resident: bool
    ttl: float | None
    awake_bytes: int
    basis: str
    interface_port: int | None


class _Peer(Struct):
    name: str
    urls: Sequence[str]
    all_models: bool


class DivisionReport(Struct):
    verdict: Verdict
    gpus: list[_Gpu]
    models: list[_Model]
    programs: list[_Program]
    peers: list[_Peer]
    findings: Sequence[Finding]


class GatewayReport(Struct):
    url: str
    port: int
    log: str
    division: DivisionReport
    embeds = ("division",)


def describe_division(division: Division) -> Result[DivisionReport]:
    report = _report_division(division)
    return Result(report, [*_format_division(division), *_format_findings(division)], (), EXIT_CODES[report.verdict])


def describe_gateway(
    record: ServerRecord, division: Division, findings: Sequence[Finding], *, detached: bool
) -> Result[GatewayReport]:
    lines = [
        *_format_division(division),
        "",
        f"The API is at {record.url}/v1, and the status page at {record.url}/",
        f"  curl {record.url}{routes.MODELS}",
        "Stop it with: sparkserve down" if detached else "Ctrl-C stops it.",
        *_format_findings(division, findings),
    ]
    return Result(GatewayReport(record.url, record.port, str(record.log), _report_division(division, findings)), lines)


def _report_division(division: Division, first: Sequence[Finding] = ()) -> DivisionReport:
    plans = {name: allotment.model.plan for name, allotment in division.allotments.items()}
    own = [replace(each, message=f"{name}: {each.message}") for name, plan in plans.items() for each in plan.findings]
    return DivisionReport(
        "no" if division.faults else find_worst_verdict(plans.values()),
        [_Gpu(index, room) for index, room in division.room.items()],
        [_report_model(division, allotment) for allotment in division.allotments.values()],
        [
            _Program(e.name, e.resident, e.ttl, e.awake_bytes, e.basis, e.entry.interface_port)
            for e in division.programs.values()
        ],
        [_Peer(each.name, each.urls, each.all_models) for each in division.peers.values()],
        [*first, *sort_findings([*_list_faults(division), *own])],
    )


def _report_model(division: Division, allotment: Allotment) -> _Model:
    swaps, report = estimate_swaps(division, allotment), reports.report_model(allotment.model)
    sleep = allotment.level, allotment.sleep_reason, allotment.awake_bytes, allotment.asleep_bytes
    return _Model(allotment.name, allotment.resident, allotment.ttl, *sleep, swaps.beside, swaps.swap_seconds, report)


def _list_faults(division: Division) -> list[Finding]:
    return [error.finding(f"{name}: ") for name, error in division.faults.items()]


def _format_findings(division: Division, first: Sequence[Finding] = ()) -> list[str]:
    """Return the findings' lines. One that several models share is given once, with their names."""
    models = [allotment.model for allotment in division.allotments.values()]
    named = []
    for finding in sort_findings(each for model in models for each in model.plan.findings):
        names = [model.name for model in models if any(each.message == finding.message for each in model.plan.findings)]
        named.append(replace(finding, message=f"{', '.join(names)}: {finding.message}"))
    return output.format_findings([*first, *sort_findings([*_list_faults(division), *fold_draft_notes(named, models)])])


def _format_division(division: Division) -> Iterator[str]:
    yield from _format_tenants(division)
    for peer in division.peers.values():
        what = "Every model" if peer.all_models else f"The model {peer.remote_name or peer.name}"
        yield from [
            "",
            *output.hang_text(output.sanitize(f"{peer.name}: "), f"{what} of {', or else '.join(peer.urls)}"),
        ]


def _format_tenants(division: Division) -> Iterator[str]:
    if not (machine := division.machine) or not division.tenants:
        return
    allotments = list(division.allotments.values())
    yield f"{machine.name}: models that are loaded together share {' and '.join(map(size, division.room.values()))}."
    if large := [each.name for each in allotments if each.awake_bytes > max(division.room.values())]:
        yield f"A model that runs alone may take more: {', '.join(large)}."
    yield ""
    rows = [*map(_format_row, allotments), *map(_format_program, division.programs.values())]
    yield from output.format_table(("MODEL", "CONTEXT", "AWAKE", "ASLEEP", "UNLOADS BY"), rows)
    names_by_reason: dict[str, list[str]] = {}
    swapped = [each for each in allotments if not each.resident]
    for each in swapped:
        names_by_reason.setdefault(each.sleep_reason, []).append(each.name)
    for each in swapped:
        own_reason = each.sleep_reason if names_by_reason[each.sleep_reason] == [each.name] else ""
        text = "\n".join([*_describe_swaps(division, each), own_reason])
        yield from ["", *output.hang_text(output.sanitize(f"{each.name}: "), text)]
    for reason, names in names_by_reason.items():
        if len(names) > 1:
            yield from ["", *output.hang_text("", f"For each of {', '.join(names)}: {reason}")]
    for share in division.programs.values():
        yield from ["", *output.hang_text(output.sanitize(f"{share.name}: "), _describe_program(share))]


def _format_program(share: ProgramShare) -> tuple[str, ...]:
    awake = {"alone": "all", "unmeasured": "unknown"}.get(share.basis) or size(share.awake_bytes)
    return share.name, "-", awake, "-", "never: resident" if share.resident else "stopping"


def _describe_program(share: ProgramShare) -> str:
    memory = {
        "declared": "with the memory that its entry gives",
        "measured": "with the memory that it was seen to take, and a margin",
        "unmeasured": "whose memory is measured as it starts",
        "alone": "alone until its memory has been measured" if share.is_to_be_measured else "alone",
    }[share.basis]
    port = share.entry.interface_port
    return f"It runs {share.entry.command[0]}, {memory}." + (f" Its own pages are on port {port}." if port else "")


def _format_row(allotment: Allotment) -> tuple[str, ...]:
    way = f"sleep, level {allotment.level}" if allotment.level else "stopping"
    context, asleep = (
        f"{allotment.model.plan.effective.context or 0:,}",
        size(allotment.asleep_bytes) if allotment.level else "-",
    )
    return (
        allotment.name,
        context,
        size(allotment.awake_bytes),
        asleep,
        "never: resident" if allotment.resident else way,
    )


def _describe_swaps(division: Division, allotment: Allotment) -> Iterator[str]:
    swaps = estimate_swaps(division, allotment)
    if swaps.beside or len(division.allotments) > 1:
        yield f"It fits beside {', '.join(swaps.beside) or 'no other model'}."
    if seconds := sorted(swaps.swap_seconds.values()):
        yield f"A swap to it takes about {' to '.join(dict.fromkeys(map(_round_time, (seconds[0], seconds[-1]))))}."


def _round_time(seconds: float) -> str:
    """Format an estimate no more finely than it is known."""
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
