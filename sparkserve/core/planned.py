"""A plan together with all that it was made from, so that it can be made again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct

from sparkserve.core.lesson import Lesson
from sparkserve.core.loans import SUFFIX, LoanTerms
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import Plan, Share


class Node(Struct, frozen=True):
    host: str  # as ssh knows it
    address: str  # on the link that joins the nodes
    free_bytes: int  # per GPU
    variables: Mapping[str, str] = {}  # that name its end of the link


@dataclass(frozen=True)
class PlanInputs:
    """What a command gives the planner beside the user's options."""

    idle: bool = False  # plan as if nothing ran here, and with nothing from the shell's environment
    cluster: tuple[Node, ...] = ()  # what `up` found at its hosts, this machine first
    share: Share | None = None  # its part of the machine, beside other models
    sleep_level: int = 0  # at which the gateway will put its engine to sleep
    is_private: bool = False  # only the gateway may reach its engine
    lessons: Mapping[Path, Lesson] = field(default_factory=dict)  # on trial, each in place of the file that it names
    tuning: Mapping[str, Any] | None = None  # settings on trial, in place of the stored ones
    machine: Machine | None = None  # as it was detected earlier, before the command's own engines took memory
    releases: Mapping[str, str] = field(default_factory=dict)  # on trial, each in place of an engine's pinned one
    terms: LoanTerms | None = None  # on which it borrows the memory of a running gateway


DEFAULT_INPUTS = PlanInputs()
IDLE = PlanInputs(idle=True)


@dataclass(frozen=True)
class PlannedModel:
    """A plan, with the options and inputs that it was made from."""

    plan: Plan
    options: Options
    inputs: PlanInputs = DEFAULT_INPUTS

    @property
    def name(self) -> str:
        """The name of the model in its API."""
        return self.options.name or self.plan.facts.checkpoint.name.rpartition("/")[2]

    @property
    def server_name(self) -> str:
        """The name of its server and its log, which is its own unless one of the gateway's engines has that."""
        return self.name + SUFFIX if self.inputs.terms and self.name in self.inputs.terms.names else self.name
