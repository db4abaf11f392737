"""Shows measurements as a table, CSV, Markdown or a page."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sparkserve import disk
from sparkserve.bench import comparison, plots
from sparkserve.bench.measure import Measurements
from sparkserve.catalog import templates
from sparkserve.cli import INTERRUPTED, output
from sparkserve.cli.output import Result
from sparkserve.core.finding import Finding
from sparkserve.core.units import plural, size
from sparkserve.core.version import __version__

FORMS = ("table", "csv", "markdown", "html")
SUFFIXES = {".csv": "csv", ".md": "markdown", ".html": "html", ".json": "json"}
_COLUMNS = {
    "ttft_s": "first token s",
    "prefill_tok_s": "prefill",
    "prefill_total_tok_s": "prefill, all",
    "decode_tok_s": "decode",
    "decode_total_tok_s": "decode, all",
    "output_tok_s": "output, all",
}
FIDELITY_COLUMNS = ("same top token", "log-prob change", "in decoding", "perplexity")
_NOISE_KINDS = {"restart": "noise: a second start", "repeat": "noise: the same server again"}
Row = Mapping[str, Any]


@dataclass(frozen=True)
class _Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def describe_measurements(measured: Measurements, form: str) -> Result[dict[str, Any]]:
    """Return the result of `bench`. Its rows are dicts, since the sweep decides which columns they have."""
    fields, findings = comparison.compare_subjects(measured), measured.findings
    exit_code = measured.error.exit_code if measured.error else int(not fields["results"])
    lines = _render_text(form, fields, findings).splitlines()
    result = Result(fields, lines, findings, INTERRUPTED if measured.interrupted else exit_code)
    if form != "table" or output.wants_json():
        output.print_progress(*output.format_findings(findings))
    return result if form == "table" or output.wants_json() else replace(result, findings=())


def write_measurements(fields: dict[str, Any], findings: Sequence[Finding], paths: Sequence[Path]) -> None:
    """Write each file in the form that its suffix names. A run with no result leaves earlier files alone."""
    for path in paths if fields["results"] else ():
        disk.write(path, _render_text(SUFFIXES[path.suffix.lower()], fields, findings))


def _render_text(form: str, fields: dict[str, Any], findings: Sequence[Finding]) -> str:
    if form == "json":
        return output.format_json(fields, findings) + "\n"
    if not fields["results"]:
        return ""
    tables = list(_build_tables(fields))
    if form == "csv":
        return _render_csv(fields["results"])
    if form == "html":
        drawn = list(plots.lay_out_plots(fields["results"], fields["scores"]))
        page = {"tables": tables, "plots": drawn, "findings": findings, "version": __version__, "number": format_number}
        return output.sanitize(templates.render("bench.html", **fields, **page))
    if form == "markdown":
        notes = "".join(f"\n- {each.level}: {_escape_markdown(each.message)}" for each in findings)
        return "\n".join(map(_render_markdown, tables)) + (f"{notes}\n" if notes else "")
    return "\n\n".join("\n".join([output.sanitize(t.title), *output.format_table(t.header, t.rows)]) for t in tables)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"


def _build_tables(fields: dict[str, Any]) -> Iterator[_Table]:
    for about in fields["models"]:
        if rows := [row for row in fields["results"] if row["model"] == about["model"]]:
            yield _tabulate_speeds(about, rows, fields["repeats"])
    if len(fields["models"]) > 1 or fields["scores"]:
        yield _tabulate_comparison(fields)
    if fields["fidelity"]:
        yield _tabulate_fidelity(fields["fidelity"])


def _tabulate_speeds(about: Row, rows: Sequence[Row], repeats: int) -> _Table:
    def figure(row: Row, name: str) -> str:
        value, spread = row[name], row[f"{name}_sd"]
        return "" if value is None else format_number(value) + ("" if spread is None else f" ±{spread / value:.0%}")

    columns = {
        "in": [str(row["prompt_tokens"]) for row in rows],
        "out": [str(row["output_tokens"]) for row in rows],
        "depth": [str(row["depth"]) for row in rows] if any(row["depth"] for row in rows) else [],
        "streams": [str(row["streams"]) for row in rows],
        **{title: [figure(row, name) for row in rows] for name, title in _COLUMNS.items()},
        "later turns s": [format_number(wait) if (wait := row["later_ttft_s"]) else "" for row in rows],
        "copied": ["" if (share := row["copied_share"]) is None else f"{share:.0%}" for row in rows],
        "of ceiling": [f"{row['ceiling_share']:.0%}" if row["ceiling_share"] else "" for row in rows],
        "tokens a step": [f"{row['draft_acceptance']:.2f}" if row["draft_acceptance"] else "" for row in rows],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    where = f" on {about['hardware']}" if about["hardware"] else ""
    where += f" with {about['engine']} {about['engine_version']}" if about["engine"] else ""
    deviation = f", ± the deviation of {repeats} repeats" if repeats > 1 else ""
    work = f", {rows[0]['workload']} in {plural(rows[0]['turns'], 'turn')}" if rows[0]["workload"] else ""
    title = f"{about['model']}{where}{work}: tok/s{deviation}"
    return _Table(title, list(columns), list(zip(*columns.values(), strict=True)))


def _tabulate_comparison(fields: dict[str, Any]) -> _Table:
    columns: dict[str, dict[str, str]] = {
        "model": {each["model"]: each["model"] for each in fields["models"]},
        "size": {each["model"]: size(each["size_bytes"]) for each in fields["models"] if each["size_bytes"]},
    }
    shapes = {(row["prompt_tokens"], row["output_tokens"], row["depth"]) for row in fields["results"]}
    for row in fields["results"]:
        title = str(plots.read_cell(row))
        against = " (tie)" if row["tie"] else f" ({row['speedup']:.2f}x)" if row["speedup"] else ""
        cells = columns.setdefault(title if len(shapes) > 1 else title.partition(", ")[0], {})
        cells[row["model"]] = format_number(row["output_tok_s"] or 0) + against
    for row in fields["scores"]:
        error = "" if row["error"] is None else f" ±{row['error']:.3f}"
        marks = [*([f"{row['recovery']:.1%}"] if row["recovery"] is not None else []), *(["tie"] if row["tie"] else [])]
        cells = columns.setdefault(f"{row['task']} {row['metric']}", {})
        cells[row["model"]] = f"{row['score']:.3f}{error}" + (f" ({', '.join(marks)})" if marks else "")
    columns = {title: cells for title, cells in columns.items() if cells}
    rows = [[cells.get(model, "") for cells in columns.values()] for model in columns["model"]]
    scored = ", and scores ± their standard error" if fields["scores"] else ""
    against = "; in brackets, against the first model" if len(rows) > 1 else ""
    return _Table(f"Output tok/s of all streams{scored}{against}", list(columns), rows)


def _tabulate_fidelity(rows: Sequence[Row]) -> _Table:
    header = ("model", *FIDELITY_COLUMNS)
    cells = [[_NOISE_KINDS.get(row["kind"]) or row["model"], *format_fidelity(row)] for row in rows]
    return _Table(f"Fidelity to {rows[0]['baseline']} on fixed text; log-probabilities in nats", header, cells)


def format_fidelity(row: Row) -> list[str]:
    if row["tokens"] is None:
        return ["another tokenizer", "", "", ""]
    decoding = "" if row["decode_logprob_change"] is None else f"{row['decode_logprob_change']:.4f}"
    return [f"{row['top_agreement']:.1%}", f"{row['logprob_change']:.4f}", decoding, f"{row['perplexity_change']:+.2%}"]


def _render_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        # A spreadsheet would run a name such as =1+1.
        writer.writerow({**row, "model": re.sub(r"^(?=[=+@-])", "'", output.sanitize(row["model"]))})
    return text.getvalue()


def _render_markdown(table: _Table) -> str:
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in (table.header, *table.rows)]
    return "\n".join([_escape_markdown(table.title), "", lines[0], "|---" * len(table.header) + "|", *lines[1:], ""])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~])", r"\\\1", " ".join(output.sanitize(text).split()))
