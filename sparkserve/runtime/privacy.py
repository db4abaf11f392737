"""Keeps an engine behind the gateway out of other users' reach."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve.core.command import Command, Site
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.placement import keys, sites
from sparkserve.runtime import api_key
from sparkserve.store import servers

_LONGEST_SOCKET_BYTES = 107  # the kernel's 108 include a closing zero


def choose_socket(model: PlannedModel) -> Path | None:
    """Return the unix socket for a private engine, or None if it cannot listen on one.

    In a container it cannot: the socket would belong to the container's user, and we could not connect to it.
    Nor in a cluster, whose other nodes get the same flags and lack the folder.
    """
    path, plan = servers.locate_socket(model.name), model.plan
    is_possible = plan.flags.socket in plan.facts.release.table.flags and not (
        model.options.image or model.inputs.cluster
    )
    return path if is_possible and len(os.fsencode(path)) <= _LONGEST_SOCKET_BYTES else None


def build_socket_command(plan: Plan, site: Site, socket: Path) -> Command:
    """Return the command of an engine that listens on a unix socket."""
    if plan.flags.socket == plan.flags.host:
        return plan.facts.engine.command(sites.drop_host_and_port(plan), replace(site, host=str(socket)))
    command = plan.facts.engine.command(plan, site)
    return replace(command, argv=(*command.argv, plan.flags.socket, str(socket)))


def make_secret(plan: Plan) -> str | None:
    """Return a new key for a private engine that listens on a port, or None if the process list would show it."""
    return f"secret-{os.urandom(24).hex()}" if api_key.can_hide_key(plan) else None


def check_reach(plan: Plan, name: str, *, has_socket: bool, has_key: bool) -> Iterator[Finding]:
    """Yield a warning if other users of this machine can run a private engine's model without the gateway."""
    if has_socket:
        gap = next((f"{flag} opens a port" for flag in plan.flags.other_ports if plan.given.value(flag)), None)
    else:
        gap = keys.find_gap(plan) or (None if has_key else f"{plan.facts.engine.title} cannot be given a secret key")
    if gap:
        message = f"{gap}, so any user of this machine can reach {name} without the gateway."
        yield Finding("warning", "engine-not-private", message, "On a shared machine, use another engine or setting.")
