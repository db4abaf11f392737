"""Who used what, in SQLite: a row for each recent request, and sums by day for all time. It holds no prompt."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from sparkserve import disk
from sparkserve.core.errors import SparkserveError
from sparkserve.store import formats

Grouping = Literal["key", "model", "day"]
KEPT_ROWS = 1_000_000
_VERSION = 1
_BUSY_SECONDS = 5
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS requests (
    time REAL, key TEXT, model TEXT, route TEXT, status INTEGER,
    input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    wait_seconds REAL, first_token_seconds REAL, seconds REAL, prefill_rate REAL, decode_rate REAL
);
CREATE INDEX IF NOT EXISTS requests_by_key ON requests (key);
CREATE TABLE IF NOT EXISTS days (
    day TEXT, key TEXT, model TEXT, requests INTEGER, errors INTEGER,
    input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    PRIMARY KEY (day, key, model)
) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS sum_up AFTER INSERT ON requests BEGIN
    INSERT INTO days VALUES (
        date(new.time, 'unixepoch', 'localtime'), new.key, new.model, 1, new.status >= 400,
        ifnull(new.input_tokens, 0), ifnull(new.cached_tokens, 0), ifnull(new.output_tokens, 0)
    ) ON CONFLICT (day, key, model) DO UPDATE SET
        requests = requests + 1,
        errors = errors + excluded.errors,
        input_tokens = input_tokens + excluded.input_tokens,
        cached_tokens = cached_tokens + excluded.cached_tokens,
        output_tokens = output_tokens + excluded.output_tokens;
END;
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_ROWS_AT_ONCE = 50  # in one statement, during which other threads can run


class RequestRow(Struct, gc=False):
    """One request. A figure that the engine did not give, or that could not be timed, is None."""

    time: float
    key: str  # empty where the gateway needs none
    model: str  # empty if the request named none that exists
    route: str
    status: int = 499  # the client left
    input_tokens: int | None = None  # the cached ones included
    cached_tokens: int | None = None
    output_tokens: int | None = None
    wait_seconds: float | None = None  # for its model to load, and for a seat
    first_token_seconds: float | None = None  # after the wait
    seconds: float | None = None  # after the wait
    prefill_rate: float | None = None  # tokens a second
    decode_rate: float | None = None


class UsageSum(Struct):
    """The sums of one group. A field that it was not grouped by is UNSET."""

    day: str | msgspec.UnsetType = msgspec.UNSET
    key: str | msgspec.UnsetType = msgspec.UNSET
    model: str | msgspec.UnsetType = msgspec.UNSET
    requests: int = 0
    errors: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


FIGURES = UsageSum.__struct_fields__[3:]


def locate_file() -> Path:
    return disk.locate_state_folder() / "usage.sqlite"


def append_rows(rows: Sequence[RequestRow]) -> None:
    """Store all of the rows or none, and drop the oldest past the limit, whose sums stay."""
    blanks = f"({','.join('?' * len(RequestRow.__struct_fields__))})"
    with _connect() as database, database:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            values = [value for row in part for value in msgspec.structs.astuple(row)]
            database.execute(f"INSERT INTO requests VALUES {','.join([blanks] * len(part))}", values)
        database.execute("DELETE FROM requests WHERE rowid <= (SELECT max(rowid) FROM requests) - ?", [KEPT_ROWS])


def list_recent(count: int, key: str | None = None) -> list[RequestRow]:
    """List the latest requests, of one key or of all, the newest first."""
    where, values = _build_filter({"key =": key})
    return [
        RequestRow(*row)
        for row in _query(f"SELECT * FROM requests {where} ORDER BY rowid DESC LIMIT ?", *values, count)
    ]


def sum_up(
    by: Sequence[Grouping], *, since: str | None = None, key: str | None = None, model: str | None = None
) -> list[UsageSum]:
    """Sum the usage by these fields. `since` is the first day, such as 2030-01-31."""
    where, values = _build_filter({"day >=": since, "key =": key, "model =": model})
    groups, sums = ", ".join(by), ", ".join(f"sum({name})" for name in FIGURES)
    rows = _query(f"SELECT {groups}, {sums} FROM days {where} GROUP BY {groups} ORDER BY {groups}", *values)
    return [UsageSum(**dict(zip((*by, *FIGURES), row, strict=True))) for row in rows]


def set_aside() -> Path:
    """Rename a damaged file, so that a new one can begin, and return its new path."""
    path = locate_file()
    return path.rename(path.with_name(f"usage-damaged-{time.strftime('%Y%m%d-%H%M%S')}.sqlite"))


def _build_filter(tests: dict[str, str | None]) -> tuple[str, list[str]]:
    given = {test: value.encode(errors="replace").decode() for test, value in tests.items() if value is not None}
    return ("WHERE " + " AND ".join(f"{test} ?" for test in given) if given else ""), list(given.values())


def _query(statement: str, *values: object) -> list[Any]:
    if not locate_file().exists():
        return []
    with _connect() as database:
        return database.execute(statement, values).fetchall()


@contextlib.contextmanager
def _connect() -> Iterator[sqlite3.Connection]:
    """Open the file, or make it. A failure is a SparkserveError, with the code `usage-damaged` if it is lasting."""
    path = locate_file()
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
        with contextlib.closing(sqlite3.connect(path, _BUSY_SECONDS)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            formats.require_known({"version": version}, _VERSION, path)
            if not version:
                database.executescript(_SCHEMA)
            yield database
    except (sqlite3.Error, OSError) as error:
        message = f"The usage in {path} cannot be used: {error}."
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            fix = "Restore the file. Otherwise the gateway sets it aside at its next request, and begins a new one."
            raise SparkserveError(message, fix, code="usage-damaged") from None
        raise SparkserveError(
            message, "Check the disk's free space and the file's permissions.", code="system"
        ) from None
