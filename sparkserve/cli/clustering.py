"""What `up --hosts` does first: look at every node, plan for the one with least memory, and copy the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkserve.cli import lineup_view, output, providing, starting
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.units import plural, size
from sparkserve.resolve import lineup, nodes, plans
from sparkserve.resolve.lineup import Member
from sparkserve.runtime import launch
from sparkserve.runtime.cluster import survey


def joined(model: str, values: Mapping[str, Any], hosts: Sequence[str], *, force: bool, yes: bool) -> Member:
    """The first host is this machine."""
    (member,) = lineup.of([model], {**values, "nodes": values.get("nodes") or len(hosts)})
    plan, options = starting.settled(member.plan, member.options), member.options
    if not nodes.is_spread([plan], together=False) or nodes.count(plan) != len(hosts):
        fix = "Leave out --nodes, --nnodes and --node-rank."
        raise InputError("--hosts sets the number of nodes and their ranks.", fix)
    cluster = survey.cluster(plan, hosts, options.env)
    for node in cluster:
        link = " on ".join(filter(None, (node.address, node.variables.get(nodes.INTERFACE_VARIABLES[0]))))
        output.progress(output.plain(f"{node.host}: {link}, {size(node.free_bytes)} free"))
    options = replace(options, cluster=cluster, env={**options.env, **cluster[0].variables})
    plan = plans.again(plan, options)
    least = min(cluster, key=lambda node: node.free_bytes)
    note = Finding(
        "note", "least-memory", f"The node {least.host} has the least memory free: {size(least.free_bytes)}."
    )
    lineup_view.require_fit([Member(options, replace(plan, findings=(*plan.findings, note)))], force, listed=False)
    launch.prepare(plan, options)  # a taken name or port should not wait for a download
    if providing.for_start(plan, options, yes, force):
        plan = plans.again(plan, options)
    missing = {host: survey.missing_files(plan, options.image, host) for host in hosts[1:]}
    for host, paths in missing.items():
        if paths:
            amount = size(sum(Path(path).stat().st_size for path in paths))
            output.progress(f"Copying {plural(len(paths), 'file')} ({amount}) to {host}.")
            survey.copy(paths, host)
    return Member(options, plan)
