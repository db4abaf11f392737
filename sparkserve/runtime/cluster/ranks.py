"""Builds the jobs of a cluster's other ranks, for the leader to start."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sparkserve.core.planned import Node
from sparkserve.placement import environment, keys, nodes, sites
from sparkserve.runtime import launch
from sparkserve.runtime.cluster import ssh
from sparkserve.runtime.keeper.messages import KeeperJob, Peer
from sparkserve.runtime.launch import Launch
from sparkserve.store import servers

SILENCE_SECONDS = 20  # after this, both ends take the link for cut
FOLLOWER = (  # with all that it imports, each after its own imports
    *(f"core.{name}" for name in ("finding", "errors", "units", "command")),
    *(f"runtime.keeper.{name}" for name in ("messages", "memory_guard", "log_writer", "engine_keeper", "follower")),
)


def list_peers(first: Launch, job: KeeperJob, cluster: Sequence[Node]) -> Iterator[Peer]:
    """Yield the ssh command and the job for each node after the first. `job` is the first rank's."""
    for rank, node in enumerate(cluster[1:], 1):
        yield Peer(
            host=node.host,
            argv=ssh.build_argv(node.host),
            input=ssh.pack_program(FOLLOWER, "main") + json.dumps(_build_job(first, job, rank, cluster)) + "\n",
            log=str(servers.locate_node_log(servers.locate_log(first.name), node.host)),
            silence=SILENCE_SECONDS,
        )


def _build_job(first: Launch, job: KeeperJob, rank: int, cluster: Sequence[Node]) -> KeeperJob:
    plan, site = first.plan, nodes.place_rank(first.site, rank)
    command = plan.facts.engine.command(sites.drop_host_and_port(plan), site)
    command = nodes.move_command(command, cluster[0], cluster[rank])
    command = keys.close_routes(plan, site, command, first.image) if first.key else command
    own: KeeperJob = {**job, "ending_file": None, "silence": SILENCE_SECONDS}
    if not first.image:
        env = {**environment.list_shell_variables(plan), **command.env, **command.secret_env}
        return {**own, "argv": command.argv, "env": env, "path": environment.list_path_folders(plan)}
    contained = launch.wrap_in_container(replace(first, site=site, command=command, private_files={}), first.image)
    argv, stop_command = contained.command.argv, contained.stop_command
    return {**own, "argv": argv, "env": dict(command.secret_env), "path": (), "stop_command": stop_command}
