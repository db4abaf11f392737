"""Holds the results of against_plain.py against their targets."""

import statistics

import msgspec

from sparkserve.bench import fidelity
from sparkserve.core.fidelity import PassageScores
from sparkserve.core.units import plural

NEVER_BELOW, RESTART_GOAL, TURN_GOAL = 0.98, 0.6, 5
WORK = {"prose": "prose", "copy": "copying", "edit": "edits"}
COPIED = {"prose": (0, 0.1), "copy": (0.85, 1), "edit": (0.35, 0.65)}  # outside these, a row is not what it is named
HEADER = ("Plan", "Work", "Plain", "sparkserve", "Times plain", "Target", "", "Notes")


def render_table(results, given):
    """The text, and whether every target that was asked for is met. It also shows what earlier commands measured."""
    found = [(row, cells) for row, cells in list_rows(results, given.streams) if row in given.rows or cells[3]]
    lines = [HEADER, ("---",) * len(HEADER), *(cells for _, cells in found)]
    failures = [f"- {key}: {value}" for key, value in results.items() if key.endswith("/failed")]
    text = "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *describe_fidelity(results), *failures])
    return f"{text}\n", all(cells[6] in ("met", "") for row, cells in found if row in given.rows)


def list_rows(results, streams):
    for kind in ("prose", "copy"):
        for count in streams:
            yield "default", ("default", *compare_cells(results, "whole", "default", kind, count, NEVER_BELOW))
    for kind, goals in {"copy": (3, None), "edit": (1.5, 1.5), "prose": (None, None)}.items():
        for count, goal in zip(streams, goals, strict=False):
            yield "code", ("`--workload code`", *compare_cells(results, "shared", "code", kind, count, goal))
    for count in streams[:2]:
        yield "fp8", ("`--quantize fp8`", *compare_cells(results, "shared", "fp8", "prose", count, 1.4))
    yield "restart", ("default", "a restart from disk, s", *compare_restarts(results))
    yield "hybrid", ("`--workload code`, hybrid", "the second turn's first token, ms", *compare_turns(results))


def compare_cells(results, stage, side, kind, streams, goal):
    work = f"{WORK[kind]}, {plural(streams, 'stream')}, tok/s"
    plain, ours = (results.get(f"{stage}/{each}/{kind} {streams}") for each in ("plain", side))
    if not plain or not ours:
        return work, *leave_open(goal)
    notes = [f"copied {plain['copied']:.0%} and {ours['copied']:.0%}", f"in order {ours['in_order']:.0%}"]
    notes += [f"repeated {ours['repeated']:.0%}"]
    notes += [f"{ours['acceptance']:.2f} tokens a step"] if ours["acceptance"] else []
    if not COPIED[kind][0] <= ours["copied"] <= COPIED[kind][1]:
        notes.append("**not the intended share**")
    ratio = statistics.fmean(ours["rates"]) / statistics.fmean(plain["rates"])
    notes += sorted({*plain["doubts"], *ours["doubts"]})
    return work, summarize(plain), summarize(ours), *judge(ratio, goal, not goal or ratio >= goal), "; ".join(notes)


def compare_restarts(results):
    plain, ours = (results.get(f"whole/{side}/restart") for side in ("plain", "default"))
    if not plain or not ours:
        return leave_open(RESTART_GOAL)
    ratio, cached = ours["seconds"] / plain["seconds"], max(plain["still_cached"], ours["still_cached"])
    note = f"to a first answer; `up` had checked it at {ours['checked_seconds']:.1f}; {cached:.0%} stayed cached"
    figures = f"{plain['seconds']:.1f}", f"{ours['seconds']:.1f}"
    return *figures, *judge(ratio, RESTART_GOAL, ratio <= RESTART_GOAL and cached < 0.05), note


def compare_turns(results):
    plain, ours = (results.get(f"hybrid/hybrid-{side}/turns") for side in ("plain", "code"))
    if not plain or not ours:
        return leave_open(TURN_GOAL)
    ratio = plain["second_ms"] / ours["second_ms"]
    note = f"times sooner; {ours['tokens']:,} tokens; first turn {plain['first_ms']:.0f} and {ours['first_ms']:.0f}"
    return f"{plain['second_ms']:.0f}", f"{ours['second_ms']:.0f}", *judge(ratio, TURN_GOAL, ratio >= TURN_GOAL), note


def judge(ratio, goal, is_met):
    return f"{ratio:.3f}", str(goal or ""), ("met" if is_met else "**MISS**") if goal else ""


def leave_open(goal):
    return "", "", "", str(goal or ""), "not measured", ""


def describe_fidelity(results):
    def read(key):
        return msgspec.convert(results.get(f"{key}/readings", ()), tuple[PassageScores, ...])

    for title, key in (("`--quantize fp8`", "shared/fp8"), ("Noise, a second start of plain", "whole/plain")):
        if read("shared/plain") and read(key):
            found = fidelity.compare_readings(read(key), read("shared/plain"))
            more = f"{found.decode_logprob_change} in decoding; perplexity {found.perplexity_change:+.2%}"
            yield f"- {title}, on {found.tokens:,} tokens: {found} ({more})."


def summarize(result):
    match result:
        case {"rates": [*rates]}:
            spread = f" ± {statistics.stdev(rates):,.1f}" if len(rates) > 1 else ""
            return f"{statistics.fmean(rates):,.1f}{spread}"
        case {"seconds": seconds}:
            return f"{seconds:.1f} s"
        case list() | tuple():
            return ""
    return str(result)
