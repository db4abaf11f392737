"""Compares each measured model with the first, and builds the fields of the result."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from msgspec import structs

from sparkserve.bench import fidelity, noise
from sparkserve.bench.evaluation import Score
from sparkserve.bench.load import CellResult
from sparkserve.bench.measure import Measurements
from sparkserve.bench.subjects import Subject
from sparkserve.core.fidelity import Fidelity


def compare_subjects(measured: Measurements) -> dict[str, Any]:
    """Return the fields of `bench`'s result, with each model's speed and scores compared with the first's."""
    subjects, sweep = measured.subjects, measured.sweep
    results, scores = [], []
    for subject in subjects:
        first = None if subject is subjects[0] else subjects[0]
        name = {"model": subject.name}
        results += [name | each.row(subject.ceiling) | _compare_speed(each, first) for each in subject.results]
        scores += [name | asdict(each) | _compare_score(each, first) for each in subject.scores]
    method = {"repeats": sweep.repeats, "warmup": sweep.warmup, "corpus": sweep.corpus, "workload": sweep.workload}
    return {
        "models": [_describe_subject(subject) for subject in subjects],
        **method,
        "results": results,
        "scores": scores,
        "fidelity": list(_compare_fidelity(measured)),
    }


def _compare_fidelity(measured: Measurements) -> Iterator[dict[str, Any]]:
    """Yield a row of fidelity for each model against the baseline. The figures are null for another tokenizer."""
    readings = {subject.name: subject.readings for subject in measured.subjects if subject.readings}
    if not (baseline := readings.pop(measured.baseline or "", None)):
        return
    rows = [(name, "variant", each) for name, each in readings.items()]
    if measured.second_readings:
        rows.append((str(measured.baseline), "restart" if measured.restarted else "repeat", measured.second_readings))
    for name, kind, each in rows:
        found = fidelity.compare_readings(each, baseline)
        figures = structs.asdict(found) if found else dict.fromkeys(Fidelity.__struct_fields__)
        yield {"model": name, "baseline": measured.baseline, "kind": kind, **figures}


def _describe_subject(subject: Subject) -> dict[str, Any]:
    facts = subject.plan.facts if subject.plan else None
    return {
        "model": subject.name,
        "commit": facts and facts.checkpoint.snapshot.commit,
        "size_bytes": facts and sum(tensors.bytes for tensors in facts.checkpoint.tensors),
        "engine": subject.server and subject.server.engine,
        "engine_version": subject.server and subject.server.engine_version,
        "hardware": facts and facts.machine.name,
        "decode_ceiling_tok_s": subject.ceiling and round(subject.ceiling, 1),
    }


def _compare_speed(result: CellResult, first: Subject | None) -> dict[str, Any]:
    ours = result.values("output_tok_s")
    theirs = next(
        (each.values("output_tok_s") for each in (first.results if first else ()) if each.cell == result.cell), []
    )
    if not ours or len(ours) != len(theirs):
        return {"speedup": None, "tie": None}
    return {"speedup": round(sum(ours) / sum(theirs), 4), "tie": noise.ties(ours, theirs)}


def _compare_score(ours: Score, first: Subject | None) -> dict[str, Any]:
    known = {(each.task, each.metric): each for each in (first.scores if first else ())}
    if not (theirs := known.get((ours.task, ours.metric))):
        return {"recovery": None, "tie": None}
    over, under = (ours.score, theirs.score) if ours.higher_is_better else (theirs.score, ours.score)
    tie = noise.scores_tie(ours.score - theirs.score, ours.error or 0, theirs.error or 0)
    return {"recovery": round(over / under, 4) if under else None, "tie": tie}
