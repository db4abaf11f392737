import csv
import io
from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from typing import get_args

import click
from msgspec import Struct

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.core.errors import InputError
from sparkserve.store import usage
from sparkserve.store.usage import Grouping, UsageSum

_TITLES = ("REQUESTS", "ERRORS", "TOKENS IN", "CACHED", "TOKENS OUT")


class _Report(Struct):
    usage: list[UsageSum]


@click.command("usage")
@click.option(
    "--by",
    type=click.Choice(get_args(Grouping)),
    multiple=True,
    default=["key"],
    help="What to sum by; by default, key. Repeat it to combine them.",
)
@click.option("--since", metavar="DAY", help="A date such as 2030-01-31, or 7d for today and the six days before.")
@click.option("--key", metavar="NAME", help="Count only this key.")
@click.option("--model", metavar="NAME", help="Count only this entry.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@parameters.as_json
def command(
    by: tuple[Grouping, ...], since: str | None, key: str | None, model: str | None, as_csv: bool
) -> Result[object]:
    """Sum the requests and tokens that went through the gateway. Tokens are the engines' own counts."""
    if as_csv and output.wants_json():
        raise InputError("--csv and --json exclude each other.", "Leave one out.")
    by = tuple(dict.fromkeys(by))
    sums = usage.sum_up(by, since=None if since is None else _parse_day(since), key=key, model=model)
    rows = [[getattr(each, name) for name in (*by, *usage.FIGURES)] for each in sums]
    if as_csv:
        return Result(_Report(sums), raw=_format_csv([(*by, *usage.FIGURES), *rows]))
    shown = ([f"{cell:,}" if isinstance(cell, int) else cell or "(none)" for cell in row] for row in rows)
    lines = output.format_table([*map(str.upper, by), *_TITLES], shown) if rows else ["No usage is recorded."]
    return Result(_Report(sums), lines)


def _parse_day(text: str) -> str:
    try:
        if text.endswith("d") and int(text[:-1]) > 0:
            return (date.today() - timedelta(int(text[:-1]) - 1)).isoformat()
        return datetime.strptime(text, "%Y-%m-%d").date().isoformat()
    except (ValueError, OverflowError):
        raise InputError(f"--since {text[:80]!r} is not a day.", "Give one such as 2030-01-31, or 7d.") from None


def _format_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Format rows as CSV, with a quote before each name that a spreadsheet might take for a formula."""

    def keep_text(cell: object) -> object:
        is_risky = isinstance(cell, str) and cell and not cell[0].isalnum()
        return f"'{output.sanitize(str(cell))}" if is_risky else output.sanitize(str(cell))

    text = io.StringIO()
    csv.writer(text).writerows(map(keep_text, row) for row in rows)
    return text.getvalue().encode()
