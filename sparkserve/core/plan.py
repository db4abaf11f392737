"""The facts and the request that go into planning, and the Plan that comes out."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from sparkserve.core import conversion
from sparkserve.core.build import Shortfall
from sparkserve.core.checkpoint import Adapter, Checkpoint, Snapshot
from sparkserve.core.finding import Finding
from sparkserve.core.machine import VISIBLE, Machine
from sparkserve.core.options import PlannerOptions
from sparkserve.core.project import Project
from sparkserve.core.release import Release
from sparkserve.core.rules import Rulebook
from sparkserve.core.settings import Given, Settings

if TYPE_CHECKING:
    from sparkserve.core.engine import Engine
    from sparkserve.core.sleep import SleepMethod
    from sparkserve.core.traits import FlagNames

POLICY = "default policy"  # the source of most decisions
HOST_GB_S = 60  # assumed: what a desktop's two channels of DDR5 give a CPU
Verdict = Literal["fits", "tight", "no"]
VERDICTS: tuple[Verdict, ...] = ("fits", "tight", "no")  # the best first


@dataclass(frozen=True)
class Facts:
    checkpoint: Checkpoint
    machine: Machine
    engine: Engine
    release: Release
    rulebook: Rulebook = field(repr=False)
    draft: Checkpoint | None = None
    library_model_types: tuple[str, ...] = field(default=(), repr=False)  # those that transformers has configs for
    first_release: str | None = None  # a later release that has the architecture, if this one lacks it
    is_too_old: bool = False  # the table of this release, or of a later one, lacks the architecture
    overhead_correction: int = 0  # what earlier starts on this machine took beyond the estimate
    gpu_is_known: bool = True
    adapters: tuple[Adapter, ...] = ()
    workload: str | None = None  # as the user gave it, for rules to go by
    runnable_release: str | None = None  # the newest that the driver can run, if it cannot run all of this one
    project: Project = field(kw_only=True, repr=False)
    image: str | None = None  # the container image that the plan runs the engine in

    @cached_property
    def shortfall(self) -> Shortfall | None:
        """Return what the machine's driver cannot run of the engine's build."""
        return self.release.build.find_shortfall(self.machine)

    @property
    def engine_label(self) -> str:
        return f"{self.engine.title} {self.release.version}"

    @property
    def install_command(self) -> str:
        return shlex.join(["sparkserve", "engine", "install", f"{self.engine.name}=={self.release.version}"])


@dataclass(frozen=True)
class Decision:
    setting: str
    value: Any
    why: str
    source: str


@dataclass(frozen=True)
class Share:
    """A model's part of a machine that other models use too. Sizes are per GPU."""

    memory_bytes: int | None  # None where the amount is fixed, by the user or for want of a KV pool
    gpus: tuple[int, ...] = ()  # empty where the machine leaves no choice
    free_bytes: int | None = None  # what the others will leave free at its start; None to take what is free now
    refusal: Finding | None = None  # replaces the findings about memory, should the model not fit
    kv_ram_bytes: int = 0  # of the host's RAM, in which it may keep KV while it sleeps

    @property
    def variables(self) -> dict[str, str]:
        """The variables that keep an engine to the share's GPUs."""
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", VISIBLE: ",".join(map(str, self.gpus))} if self.gpus else {}


@dataclass(frozen=True)
class Request(PlannerOptions):
    """All that the planner is asked for."""

    given: Given = field(default_factory=Given)
    learned: tuple[Decision, ...] = ()  # on this machine; they outrank rules, and later ones win
    tuned: tuple[Decision, ...] = ()  # what `tune` chose, so that the plan can cite it
    share: Share | None = None
    sleep_level: int = 0  # at which the engine is to be able to sleep
    name: str | None = None  # of the server
    findings: tuple[Finding, ...] = ()  # made before planning; they count towards the verdict
    decisions: tuple[Decision, ...] = ()  # made before planning, such as the engine
    refusal_advice: str = ""  # put first in the fix, should the verdict be no
    disk_bytes_s: float | None = None  # these two are looked up only for `keep_kv`
    gpu_tflops: float | None = None

    @property
    def share_bytes(self) -> int | None:
        return self.share.memory_bytes if self.share else None

    @property
    def node_count(self) -> int:
        return self.nodes or 1


@dataclass(frozen=True)
class Memory:
    """An estimate for one GPU, in bytes."""

    total_bytes: int
    free_bytes: int
    weights_bytes: int
    overhead_bytes: int  # activations, CUDA graphs and buffers, `outside_bytes` included
    kv_bytes: int  # below zero where the rest is already too much
    request_bytes: int  # of the pool, for one full-length request
    error_bytes: int
    outside_bytes: int = 0  # overhead that the engine's fraction does not cover
    state_bytes: int = 0  # a pool of recurrent state beside the KV pool
    sequence_bytes: int = 0  # of the pool, for a sequence however short
    sequence_limit: int | None = None  # the most that the engine starts with or runs
    sequences_at_once: int = 0  # of an encoder, whose requests take nothing from a pool
    loading_bytes: int = 0  # the peak while the weights load, before there is a pool
    buffer_bytes: int = 0  # the loader's, on top of that peak, where they come out of the same memory
    optional_bytes: int = 0  # of the overhead, caches that a plan has only where there is room
    host_bytes: int = 0  # of the host's RAM beside a discrete GPU, where the engine's estimate counts it
    offloaded_bytes: int = 0  # of those, the weights that the CPU runs in place of a GPU
    offloaded_read_bytes: int = 0  # and of these, what one token reads

    @property
    def used_bytes(self) -> int:
        return self.weights_bytes + self.overhead_bytes + self.state_bytes + max(self.kv_bytes, 0)

    @property
    def max_concurrency(self) -> float:
        return max(self.kv_bytes, 0) / self.request_bytes if self.request_bytes else self.sequences_at_once


@dataclass(frozen=True)
class Plan:
    facts: Facts
    given: Given
    settings: Settings  # the given ones included
    env: Mapping[str, str]
    effective: Settings  # with the engine's defaults filled in
    memory: Memory
    findings: tuple[Finding, ...]
    decisions: tuple[Decision, ...] = ()
    expected_kernels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # for settings left to the engine
    tuned: frozenset[str] = frozenset()  # the settings that come from `tune`
    sleep: SleepMethod | None = None  # if sleep was asked for, and is safe with these settings
    without_draft: Plan | None = field(default=None, repr=False)  # the plan to which the policy added a draft

    @property
    def verdict(self) -> Verdict:
        if any(finding.level == "error" for finding in self.findings):
            return "no"
        return "tight" if any(finding.tight for finding in self.findings) else "fits"

    @property
    def parses_tools(self) -> bool | None:
        """Return True if the server will turn the model's tool calls into the API's, or None if that is unknown."""
        if self.facts.engine.traits.abilities.needs_tool_parser:
            return bool(self.effective.tool_parser)
        return None if self.effective.chat_template else "tools" in (self.facts.checkpoint.chat_template or "")

    @property
    def flags(self) -> FlagNames:
        return self.facts.engine.traits.flags

    @property
    def draft(self) -> Checkpoint | None:
        """The separate draft checkpoint, if the plan uses one."""
        return self.facts.draft if self.settings.draft_model else None

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        """The models that the engine loads."""
        return (self.facts.checkpoint, self.draft) if self.draft else (self.facts.checkpoint,)

    @property
    def snapshots(self) -> tuple[Snapshot, ...]:
        """All the files that the engine loads."""
        return *(each.snapshot for each in self.checkpoints), *(each.snapshot for each in self.facts.adapters)

    @property
    def decode_ceiling(self) -> float | None:
        """Return one stream's tokens a second with no draft, if reading the active weights were the only cost."""
        machine, checkpoint, shape = self.facts.machine, self.facts.checkpoint, self.facts.checkpoint.shape
        bandwidth = machine.gpus[0].bandwidth_gb_s if machine.gpus and checkpoint.task == "generate" else None
        weights = conversion.convert_weights(checkpoint, self.settings)
        experts = weights.experts * shape.active_experts / shape.experts if shape.active_experts else weights.experts
        layers = (weights.dense + experts) / self.settings.tp + weights.replicated
        read = layers * shape.visits / shape.layers + (weights.head or weights.embedding) / self.settings.tp
        if not (bandwidth and read):
            return None
        on_host = min(self.memory.offloaded_read_bytes, read)
        return bandwidth * 1e9 / (read - on_host + on_host * bandwidth / HOST_GB_S)


def find_worst_verdict(plans: Iterable[Plan]) -> Verdict:
    return max((plan.verdict for plan in plans), key=VERDICTS.index, default=VERDICTS[0])
