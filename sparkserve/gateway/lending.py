"""Lends the gateway's memory to other commands, for as long as they or their servers live."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web

from sparkserve.core.errors import SparkserveError
from sparkserve.core.loans import Loan, LoanTerms
from sparkserve.core.units import size
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.scheduling.messages import Borrowed
from sparkserve.sharing.evictions import Footprint, subtract_memory
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord

_POLL_SECONDS = 0.25


@dataclass(eq=False)
class _OpenLoan:
    loan: Loan
    ticket: contextlib.AsyncExitStack  # closing it gives the memory back
    survivors: Sequence[ServerRecord] | None = None  # its servers that still ran when its borrower hung up


class Lender:
    """A borrower keeps its request open, so the kernel ends the loan however the borrower ends."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._open: list[_OpenLoan] = []
        self._watching: asyncio.Task[None] | None = None

    @property
    def loans(self) -> tuple[Loan, ...]:
        return tuple(each.loan for each in self._open)

    async def show_terms(self, *_: object) -> web.Response:
        await self._collect_ended()  # a restart asks straight after it has stopped its server
        scheduler = self._dispatcher.scheduler
        evictable, kept = dict.fromkeys(scheduler.room, 0), dict.fromkeys(scheduler.room, 0)
        for model in scheduler.models.values():
            for gpu in scheduler.room.keys() & model.running.gpus:
                (evictable if model.is_evictable else kept)[gpu] += model.held_bytes
        names = frozenset(name for name in scheduler.models if isinstance(name, str))
        terms = LoanTerms(evictable, kept, names, self.loans)
        return web.Response(body=msgspec.json.encode(terms), content_type="application/json")

    async def lend(self, request: web.BaseRequest, *_: object) -> web.StreamResponse:
        """Begin the answer once the memory is free, and never end it."""
        loan = await self._read_loan(request)
        await self._collect_ended()
        wanted = Footprint(name=loan.borrower, gpus=loan.gpus, awake_bytes=loan.memory_bytes)
        opened = _OpenLoan(loan, contextlib.AsyncExitStack())
        await opened.ticket.enter_async_context(self._dispatcher.hold(lambda ticket: Borrowed(ticket, wanted)))
        self._open.append(opened)
        self._dispatcher.history.note(f"{loan.borrower} has borrowed {size(loan.memory_bytes)}.")
        try:
            response = web.StreamResponse()
            await response.prepare(request)
            await asyncio.Event().wait()
            return response
        finally:
            opened.survivors = [each for each in _list_running() if each.name in loan.servers and not each.gateway]
            await self._collect_ended()
            if not self._watching or self._watching.done():
                self._watching = asyncio.create_task(self._watch_survivors())

    async def _read_loan(self, request: web.BaseRequest) -> Loan:
        """Read the loan that is asked for. One for more than the gateway can spare is a loan of all of that."""
        try:
            loan = msgspec.json.decode(await request.read(), type=Loan)
        except msgspec.DecodeError as error:
            raise Refusal(400, "bad-body", f"The body describes no loan: {error}.") from None
        room, models = self._dispatcher.scheduler.room, self._dispatcher.scheduler.models.values()
        if not room.keys() >= set(loan.gpus):
            raise Refusal(400, "bad-body", f"The gateway has only these GPUs: {list(room)}.")
        kept = [(each.running, each.held_bytes) for each in models if not each.is_evictable]
        spare = min(map(subtract_memory(room, kept).__getitem__, loan.gpus))
        return msgspec.structs.replace(loan, memory_bytes=min(loan.memory_bytes, max(spare, 0)))

    async def _watch_survivors(self) -> None:
        while any(each.survivors for each in self._open):
            await asyncio.sleep(_POLL_SECONDS)
            await self._collect_ended()

    async def _collect_ended(self) -> None:
        """Take back each loan whose borrower and servers are all gone."""
        running = {(each.name, each.started) for each in _list_running()}
        for opened in [each for each in self._open if each.survivors is not None]:
            if not any((each.name, each.started) in running for each in opened.survivors or ()):
                self._open.remove(opened)
                self._dispatcher.history.note(f"{opened.loan.borrower} has given the memory back.")
                self._dispatcher.expect_freed_memory()
                await opened.ticket.aclose()


def _list_running() -> list[ServerRecord]:
    with contextlib.suppress(SparkserveError):  # then a loan ends early, and measuring finds the memory in use
        return servers.list_running()
    return []
