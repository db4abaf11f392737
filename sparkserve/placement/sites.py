"""Where a plan runs on this machine."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from sparkserve import disk
from sparkserve.core.command import DEFAULT_PORT, LOOPBACK, Command, Site, format_url
from sparkserve.core.errors import InputError
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.placement import nodes


def place_locally(model: PlannedModel) -> Site:
    """Return a model's site on this machine: its path, served name, address and port.

    Flags after `--` outrank the options, so that sparkserve looks for the server where it really is.
    """
    plan, options, cluster = model.plan, model.options, model.inputs.cluster
    path = str(plan.facts.checkpoint.snapshot.path)
    served = plan.given.value(plan.flags.served_name) or options.name or plan.facts.checkpoint.name
    return Site(
        model=path,
        served_name=served if plan.facts.engine.traits.abilities.served_name else path,
        draft=str(plan.draft.snapshot.path) if plan.draft else None,
        host=plan.given.value(plan.flags.host) or options.host or LOOPBACK,
        port=find_wanted_port(model) or DEFAULT_PORT,
        head=cluster[0].address if cluster else nodes.HEAD if nodes.count_nodes(plan) > 1 else None,
        aliases=options.aliases,
    )


def place_side_by_side(models: Sequence[PlannedModel]) -> list[Site]:
    """Return a local site for each model, each on a port of its own."""
    ports = assign_ports([find_wanted_port(model) for model in models])
    return [replace(place_locally(model), port=port) for model, port in zip(models, ports, strict=True)]


def build_commands(models: Sequence[PlannedModel]) -> list[Command]:
    """Return each model's engine command. For a model that spans machines, it is the first node's."""
    is_placed_by_us = len(models) > 1 or any(nodes.count_nodes(model.plan) > 1 for model in models)
    plans = [drop_host_and_port(model.plan) if is_placed_by_us else model.plan for model in models]
    return [plan.facts.engine.command(plan, site) for plan, site in zip(plans, place_side_by_side(models), strict=True)]


def build_rank_commands(model: PlannedModel) -> list[Command]:
    plan, first = drop_host_and_port(model.plan), place_locally(model)
    return [plan.facts.engine.command(plan, nodes.place_rank(first, rank)) for rank in range(nodes.count_nodes(plan))]


def build_url(plan: Plan, site: Site) -> str:
    plain = format_url(site.host, site.port)
    return plain.replace("http", "https", 1) if plan.given.value(plan.flags.certificate) else plain


def find_wanted_port(model: PlannedModel) -> int | None:
    text = model.plan.given.value(model.plan.flags.port)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 6 and 0 < int(text) < 2**16):
        raise InputError(f"--port {text} is not a port.", "Give a number from 1 to 65535.")
    return int(text) if text else model.options.port


def make_slug(name: str) -> str:
    """Return a form of a name that files, units and containers all accept, and that no other name shares."""
    safe = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-._")[:80]
    return safe if safe == name else f"{safe or 'model'}-{disk.digest_key(name)[:6]}"


def assign_ports(wanted: Sequence[int | None]) -> list[int]:
    """Return a port for each of several servers: the one that it wants, or else the next that no other wants."""
    given: list[int] = []
    for port in wanted:
        if port is None or port in given:
            others = itertools.chain(range(port or DEFAULT_PORT, 2**16), range(DEFAULT_PORT, 2**16))
            port = next(other for other in others if other not in given and other not in wanted)
        given.append(port)
    return given


def drop_host_and_port(plan: Plan) -> Plan:
    """Return the plan without the user's own --host and --port, so that a site may put others in their place."""
    return drop_flags(plan, plan.flags.host, plan.flags.port)


def drop_flags(plan: Plan, *dropped: str) -> Plan:
    """Return the plan without these flags among the user's own."""
    arguments = tuple(argument for argument in plan.given.arguments if argument.flag not in filter(None, dropped))
    return replace(plan, given=replace(plan.given, arguments=arguments))
