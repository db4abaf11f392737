"""All that the routes, the roster and the status know of an entry, whatever its kind."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct

from sparkserve.core.entry_kinds import EntryKind
from sparkserve.gateway.bodies import Body
from sparkserve.gateway.proxy import Exchange
from sparkserve.gateway.scheduling.messages import State


class EntryStatus(Struct, kw_only=True):
    """An entry's part of /status. The defaults are those of one that takes nothing of this machine."""

    state: State
    phase: str = ""
    progress: dict[str, Any] | None = None  # of its download or its start
    model: str | None = None
    task: str | None = None
    hosts: tuple[str, ...] = ()
    url: str | None = None  # of a peer
    interface_port: int | None = None
    draining: bool = False
    resident: bool = False
    sleep_level: int = 0
    ttl: float | None = None
    context: int | None = None
    gpus: tuple[int, ...] = ()
    memory_bytes: int = 0
    in_flight: int = 0
    queued: int = 0
    last_failure: dict[str, Any] | None = None
    retry_seconds: int = 0


class Upstream(abc.ABC):
    kind: ClassVar[EntryKind]
    name: str

    @abc.abstractmethod
    def list_names(self) -> Mapping[str, str | None]:
        """Return the names that a request may use, each with its server's name for it if that is not the usual one."""

    def list_found_names(self) -> Mapping[str, str | None]:
        """Return the names that its server lists, in the same form. They count only where they are free."""
        return {}

    def match_name(self, name: str) -> str | None:
        """Return its server's name for a name that is its own though it is not listed, or else None."""
        return None

    @abc.abstractmethod
    def require_route(self, route: str, body: Body) -> None:
        """Refuse a request that cannot succeed, before anything is loaded or sent for it."""

    @abc.abstractmethod
    async def deliver(self, exchange: Exchange) -> None:
        """Send a request to the server and relay its answer, or raise a Refusal."""

    @abc.abstractmethod
    async def load(self) -> None: ...

    @abc.abstractmethod
    async def unload(self, *, restarts: bool) -> None: ...

    @abc.abstractmethod
    def describe_model(self, inner_name: str | None) -> dict[str, Any]:
        """Return its `state`, and what else /v1/models says of it."""

    @abc.abstractmethod
    def describe_status(self) -> EntryStatus: ...
