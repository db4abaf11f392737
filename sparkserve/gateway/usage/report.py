"""The answer of /usage: recent requests, and the sums by key."""

import re
from collections.abc import Mapping
from datetime import date, timedelta

import msgspec

from sparkserve.core.background import run_in_thread
from sparkserve.core.errors import SparkserveError
from sparkserve.gateway.access import Caller
from sparkserve.gateway.errors import Refusal
from sparkserve.store import usage


async def describe_usage(caller: Caller, query: Mapping[str, str]) -> bytes:
    """Return the latest `limit` requests and the sums of the last `days`, as JSON. Only an admin sees others'."""
    key = None if caller.may_manage else caller.key.name
    limit, days = _read_number(query, "limit", 50, 1000), _read_number(query, "days", 30, 36500)
    since = (date.today() - timedelta(days - 1)).isoformat()

    def read() -> bytes:
        sums = {"keys": usage.sum_up(["key"], since=since, key=key), "since": since}
        return msgspec.json.encode({"recent": usage.list_recent(limit, key), **sums})

    try:
        return await run_in_thread(read)
    except SparkserveError as error:
        raise Refusal.from_failure(error) from None


def _read_number(query: Mapping[str, str], name: str, default: int, most: int) -> int:
    text = query.get(name, str(default))
    if not re.fullmatch("[0-9]{1,6}", text) or not 1 <= int(text) <= most:
        raise Refusal(400, "bad-request", f"`{name}` must be a whole number from 1 to {most}.")
    return int(text)
