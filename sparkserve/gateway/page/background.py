"""Carries out orders whose senders do not wait. A browser has only six connections, and a load can take minutes."""

import asyncio
from collections.abc import Awaitable, Callable

from sparkserve.gateway.errors import Refusal


class BackgroundOrders:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[str, asyncio.Task[Refusal | None]]] = {}  # by entry, with its route

    def begin(self, name: str, route: str, obey: Callable[[], Awaitable[None]]) -> None:
        """Begin an order in place of the entry's last, unless that is the same one and still runs."""
        if name in self._latest:
            last_route, task = self._latest[name]
            if last_route == route and not task.done():
                return
            task.cancel()
        self._latest[name] = route, asyncio.create_task(_catch_refusal(obey))

    def describe_refusals(self) -> dict[str, dict[str, str]]:
        """Return why each entry's last order was refused, for those whose was."""
        ended = {
            name: task.result() for name, (_, task) in self._latest.items() if task.done() and not task.cancelled()
        }
        return {name: {"code": each.code, "message": each.message} for name, each in ended.items() if each}


async def _catch_refusal(obey: Callable[[], Awaitable[None]]) -> Refusal | None:
    try:
        await obey()
    except Refusal as refusal:
        return refusal
    return None
