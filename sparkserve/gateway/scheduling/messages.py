"""The events that the scheduler takes, and the effects that it asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from sparkserve.core.errors import SparkserveError
from sparkserve.gateway.errors import Refusal
from sparkserve.sharing.evictions import Footprint

State = Literal["stopped", "downloading", "starting", "ready", "sleeping", "asleep", "waking", "stopping", "failed"]
Ticket = int  # stands for one request or order, which gets either an Admit or a Refuse


@dataclass(frozen=True, kw_only=True)
class Spec(Footprint):
    """What the scheduler knows of an entry."""

    least_bytes: int = 0  # with less than this it cannot start at all
    resident: bool = False
    runs_alone: bool = False  # only residents may share its GPUs, however much memory seems free
    ttl: float | None = None
    return_seconds: float = 0  # to load it again, until that has been timed
    is_on_disk: bool = True
    seats: int | None = None  # the requests that its engine runs at once, if that is known
    launch: object = None  # when this changes, a running engine is out of date


class SchedulerEvent(Struct, frozen=True):
    """A bare SchedulerEvent only says that time has passed."""


class Configured(SchedulerEvent, frozen=True):
    room: Mapping[int, int]  # the bytes that models may take, by GPU
    specs: Sequence[Spec]


class Closing(SchedulerEvent, frozen=True):
    """The gateway takes no more requests, and gives those in flight this long."""

    drain_seconds: float


class Requested(SchedulerEvent, frozen=True):
    ticket: Ticket
    name: str
    ends_backoff: bool = False
    key: str | None = None  # whose turn it takes; None for an order, or where the gateway has no named keys


class UnloadOrdered(SchedulerEvent, frozen=True):
    """Its ticket is admitted once the model is asleep or stopped."""

    ticket: Ticket
    name: str
    restarts: bool = False  # stop it even if it can sleep, and keep its waiting requests for the next start


class Borrowed(SchedulerEvent, frozen=True):
    """Another command wants memory, and has it from the ticket's admission until the ticket leaves."""

    ticket: Ticket
    wanted: Footprint


class Left(SchedulerEvent, frozen=True):
    """A ticket's request has ended, or its client has gone."""

    ticket: Ticket


class Measured(SchedulerEvent, frozen=True):
    room: Mapping[int, int]  # as it is now, beside other programs


class EngineEvent(SchedulerEvent, frozen=True):
    name: str


class Downloaded(EngineEvent, frozen=True):
    pass


class RehearsalDue(EngineEvent, frozen=True):
    """Its download is long enough for a start on dummy weights."""


class Rehearsed(SchedulerEvent, frozen=True):
    """The rehearsal is over, and its memory is back."""


class Profiling(EngineEvent, frozen=True):
    """A starting engine begins or ends sizing its KV pool by the free memory, which nothing may change meanwhile."""

    is_on: bool


class Ready(EngineEvent, frozen=True):
    can_sleep: bool = True


class Asleep(EngineEvent, frozen=True):
    pass


class SleepFailed(EngineEvent, frozen=True):
    """It is alive, but did not sleep, did not wake, or answers wrongly since."""

    error: SparkserveError


class Broke(EngineEvent, frozen=True):
    """It is alive, but answers nothing."""


class Ended(EngineEvent, frozen=True):
    """A download or start is over without success, or all of an engine's processes are gone."""

    error: SparkserveError | None = None
    is_out_of_memory: bool = False


class Effect(Struct, frozen=True):
    pass


class Admit(Effect, frozen=True):
    ticket: Ticket


class Refuse(Effect, frozen=True):
    ticket: Ticket
    refusal: Refusal


class Cut(Effect, frozen=True):
    """End a request that was admitted."""

    ticket: Ticket
    refusal: Refusal


class Measure(Effect, frozen=True):
    """Answer with Measured, for these GPUs."""

    held: Mapping[int, int]  # by our own models


class Enter(Effect, frozen=True):
    """A model has a new state. Downloading, starting, sleeping, waking and stopping are work to be done."""

    name: str
    state: State
    granted_bytes: int = 0  # what a start may take


class Rehearse(Effect, frozen=True):
    """Answer with Rehearsed. No model is loaded until then."""

    name: str


class EndRehearsal(Effect, frozen=True):
    name: str


class Failed(Effect, frozen=True):
    name: str
    error: SparkserveError


class Swap(Effect, frozen=True):
    model: str
    by: Literal["start", "wake"]
    gave_way: tuple[str, ...]
    seconds: float
