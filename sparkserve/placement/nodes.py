"""One plan over several machines: what differs from node to node."""

from collections.abc import Sequence
from dataclasses import replace

from sparkserve.core.command import LOOPBACK, Command, Site
from sparkserve.core.errors import InputError
from sparkserve.core.plan import Plan
from sparkserve.core.planned import Node, PlannedModel

HEAD = "HEAD"  # stands for the first node's address until that is known
INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
RDMA_VARIABLE = "NCCL_IB_HCA"


def count_nodes(plan: Plan) -> int:
    """Return how many nodes sparkserve places for a plan.

    A user who gives a rank after `--` is placing the nodes, and this is just one of them.
    """
    return 1 if plan.given.value(plan.flags.rank) is not None else plan.settings.nodes or 1


def is_spread(models: Sequence[PlannedModel], together: bool) -> bool:
    """Return True if a plan spans several machines. Raise InputError if it is not alone, or its engine cannot."""
    spread = next((model.plan for model in models if count_nodes(model.plan) > 1), None)
    if spread and (together or len(models) > 1):
        message = f"{spread.facts.checkpoint.name} spans several machines, so it is planned alone."
        raise InputError(message, "Name only that model, and leave out --together.")
    if spread and not spread.facts.engine.traits.abilities.cluster:
        raise InputError(f"{spread.facts.engine_label} cannot span machines.", "Use vLLM or SGLang.")
    return bool(spread)


def require_placed(model: PlannedModel) -> None:
    """Raise InputError if a plan needs more machines than were named.

    A first node that started alone would wait for the others until its time ran out.
    """
    plan = model.plan
    if count_nodes(plan) > max(len(model.inputs.cluster), 1):
        message = f"{plan.facts.checkpoint.name} is planned for {count_nodes(plan)} machines, and none is named."
        raise InputError(message, "Name them, this one included: sparkserve up MODEL --hosts A,B")


def place_rank(first: Site, rank: int) -> Site:
    """Return the site of one rank, given the first node's.

    Only the first node serves the API. SGLang's others listen too, but only for health checks.
    """
    return replace(first, rank=rank, host=LOOPBACK) if rank else first


def list_link_variables(plan: Plan, interface: str = "", address: str = "", rdma: str = "") -> dict[str, str]:
    """Return the variables that tell an engine which network link joins the nodes."""
    found = dict.fromkeys(INTERFACE_VARIABLES, interface) | ({RDMA_VARIABLE: rdma} if rdma else {})
    if name := plan.facts.engine.traits.variables.node_address:
        found[name] = address
    return found


def move_command(command: Command, first: Node, other: Node) -> Command:
    """Return the first node's command with another node's link variables in place of its own."""
    shared = {name: value for name, value in command.env.items() if name not in first.variables}
    return replace(command, env={**shared, **other.variables})
