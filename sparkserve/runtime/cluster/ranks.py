"""What the leader is told about the other ranks."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sparkserve.emit import portable
from sparkserve.resolve import nodes, sites
from sparkserve.resolve.nodes import Node
from sparkserve.runtime import launch
from sparkserve.runtime.cluster import ssh
from sparkserve.runtime.launch import Launch
from sparkserve.store import servers

SILENCE_SECONDS = 20  # after this, both ends take the link for cut
FOLLOWER = (  # with all that it imports, each after its own imports
    *(f"core.{name}" for name in ("finding", "errors", "units", "command")),
    *(f"runtime.{name}" for name in ("guard", "journal", "keeper", "cluster.follower")),
)


def peers(first: Launch, job: dict[str, Any], cluster: Sequence[Node]) -> Iterator[dict[str, Any]]:
    """`job` is the first rank's. Each other rank's goes by ssh's input, which keeps its secrets off ssh's argv."""
    for rank, node in enumerate(cluster[1:], 1):
        own = job | _command(first, rank, cluster) | {"silence": SILENCE_SECONDS}
        yield {
            "host": node.host,
            "argv": ssh.argv(node.host),
            "input": ssh.program(FOLLOWER, "main") + json.dumps(own) + "\n",
            "log": str(servers.node_log(servers.log_of(first.name), node.host)),
            "silence": SILENCE_SECONDS,
        }


def _command(first: Launch, rank: int, cluster: Sequence[Node]) -> dict[str, Any]:
    plan, site = first.plan, nodes.site(first.site, rank)
    command = nodes.moved(plan.facts.engine.command(sites.movable(plan), site), cluster[0], cluster[rank])
    if not first.image:
        env = {**portable.variables(plan), **command.env, **command.secret_env}
        return {"argv": command.argv, "env": env, "path": portable.path(plan)}
    own = launch.contained(replace(first, site=site, command=command, private_files={}), first.image)
    return {"argv": own.command.argv, "env": dict(command.secret_env), "path": (), "stop_command": own.stop_command}
