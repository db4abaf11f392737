"""What a plan and a check say to the outside: the Python API returns these, and `--json` prints their fields."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sparkserve.core.checkpoint import Task
from sparkserve.core.command import Command
from sparkserve.core.finding import SCHEMA, Finding, Level, sort_findings
from sparkserve.core.plan import Decision, Plan, Verdict
from sparkserve.core.planned import PlannedModel
from sparkserve.placement import nodes, sites
from sparkserve.planning.speed import Speed
from sparkserve.reporting import speeds


@dataclass(frozen=True)
class MemoryReport:
    """An estimate for one GPU."""

    total_bytes: int
    free_bytes: int
    weights_bytes: int
    overhead_bytes: int
    kv_bytes: int
    state_bytes: int
    request_bytes: int
    error_bytes: int
    max_concurrency: float
    loading_bytes: int = 0
    host_bytes: int = 0  # of the host's RAM beside a discrete GPU; 0 where the estimate does not count it
    offloaded_bytes: int = 0  # of those, the weights that the CPU runs


@dataclass(frozen=True)
class FindingReport:
    """An error, warning or note, with its fix."""

    level: Level
    code: str
    message: str
    fix: str


@dataclass(frozen=True)
class NodeReport:
    """The command of one of a cluster's machines."""

    rank: int
    argv: list[str]
    env: dict[str, str]


@dataclass(frozen=True)
class _Judgement:
    """The fields that a plan and a check share."""

    verdict: Verdict
    model: str
    commit: str | None
    engine: str
    engine_version: str
    hardware: str
    context: int | None
    argv: list[str]
    env: dict[str, str]
    memory: MemoryReport
    decode_ceiling_tok_s: float | None
    decisions: tuple[Decision, ...]
    findings: tuple[FindingReport, ...]

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in asdict(self).items() if name != "nodes" or value}
        if not self.memory.host_bytes:
            del fields["memory"]["host_bytes"], fields["memory"]["offloaded_bytes"]
        return {"schema": SCHEMA, **fields}


@dataclass(frozen=True)
class PlanReport(_Judgement):
    """How a model would be served, and why."""

    nodes: tuple[NodeReport, ...] = ()  # only for several machines; `argv` and `env` are then the first one's
    task: Task = "generate"
    expected_speed: Speed | None = None


@dataclass(frozen=True)
class CheckReport(_Judgement):
    """The verdict and memory are of the command as typed; `argv` and `env` are the corrected one."""

    corrected_verdict: Verdict
    expected_speed: Speed | None = None


def report_plan(plan: Plan, command: Command) -> PlanReport:
    return PlanReport(**list_fields(plan, command), task=plan.facts.checkpoint.task)


def report_models(models: Sequence[PlannedModel]) -> list[PlanReport]:
    return [report_plan(m.plan, command) for m, command in zip(models, sites.build_commands(models), strict=True)]


def report_model(model: PlannedModel) -> PlanReport:
    """Report a model's plan, with a command for each node if it spans machines."""
    (report,) = report_models([model])
    if nodes.count_nodes(model.plan) == 1:
        return report
    commands = sites.build_rank_commands(model)
    ranks = tuple(NodeReport(rank, each.shown_argv, each.shown_env) for rank, each in enumerate(commands))
    return replace(report, nodes=ranks, findings=report_findings(list_cluster_findings(model.plan)))


def report_findings(findings: Iterable[Finding]) -> tuple[FindingReport, ...]:
    return tuple(FindingReport(each.level, each.code, each.message, each.as_json()["fix"]) for each in findings)


def list_cluster_findings(plan: Plan) -> tuple[Finding, ...]:
    """Return the findings of a plan for several machines, with a note on what each node must set."""
    if plan.verdict == "no":
        return plan.findings
    message = (
        f"{nodes.HEAD} stands for node 0's address on the link that joins the nodes. "
        f"On each node, set {', '.join(nodes.list_link_variables(plan))} for its own end of it."
    )
    fix = "Or have them found, and every node started: sparkserve up MODEL --hosts A,B"
    return sort_findings([*plan.findings, Finding("note", "per-node", message, fix)])


def list_fields(plan: Plan, command: Command) -> dict[str, Any]:
    facts, memory, ceiling = plan.facts, plan.memory, plan.decode_ceiling
    return {
        "verdict": plan.verdict,
        "model": facts.checkpoint.name,
        "commit": facts.checkpoint.snapshot.commit,
        "engine": facts.engine.name,
        "engine_version": facts.release.version,
        "hardware": facts.machine.name,
        "context": plan.effective.context,
        "argv": command.shown_argv,
        "env": command.shown_env,
        "memory": MemoryReport(
            total_bytes=memory.total_bytes,
            free_bytes=memory.free_bytes,
            weights_bytes=memory.weights_bytes,
            overhead_bytes=memory.overhead_bytes,
            kv_bytes=max(memory.kv_bytes, 0),
            state_bytes=memory.state_bytes,
            request_bytes=memory.request_bytes,
            error_bytes=memory.error_bytes,
            max_concurrency=round(memory.max_concurrency, 3),
            loading_bytes=max(memory.loading_bytes + memory.buffer_bytes, memory.weights_bytes),
            host_bytes=memory.host_bytes,
            offloaded_bytes=memory.offloaded_bytes,
        ),
        "decode_ceiling_tok_s": ceiling and round(ceiling, 1),
        "expected_speed": speeds.expect_speed(plan),
        "decisions": plan.decisions,
        "findings": report_findings(plan.findings),
    }
