"""Carries out orders whose senders do not wait. A browser has only six connections, and a load can take minutes."""

import asyncio
from collections.abc import Awaitable, Callable

from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.history import History


class BackgroundOrders:
    def __init__(self, history: History) -> None:
        self._loads = history.swap_counts
        self._latest: dict[str, tuple[str, asyncio.Task[None]]] = {}  # by entry, with its route
        self._refusals: dict[str, tuple[Refusal, int]] = {}  # by entry, with its count of loads by then

    def begin(self, name: str, route: str, obey: Callable[[], Awaitable[None]]) -> None:
        """Begin an order in place of the entry's last, unless that is the same one and still runs."""
        if name in self._latest:
            last_route, task = self._latest[name]
            if last_route == route and not task.done():
                return
            task.cancel()
        self._refusals.pop(name, None)
        self._latest[name] = route, asyncio.create_task(self._carry_out(name, obey))

    def describe_refusals(self) -> dict[str, dict[str, str]]:
        """Return why an entry's last order was refused, for each that has not been loaded since."""
        return {
            name: {"code": refusal.code, "message": refusal.message}
            for name, (refusal, loads) in self._refusals.items()
            if loads == self._loads[name]
        }

    async def _carry_out(self, name: str, obey: Callable[[], Awaitable[None]]) -> None:
        try:
            await obey()
        except Refusal as refusal:
            self._refusals[name] = refusal, self._loads[name]
