"""Makes sure that the other nodes can run a plan: their GPUs, their link, their engine and their files."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from sparkserve.core.errors import SparkserveError
from sparkserve.core.plan import Plan
from sparkserve.core.planned import Node
from sparkserve.engines.installed import images
from sparkserve.placement import nodes
from sparkserve.runtime.cluster import network, node_probe, ssh

# An engine's version, and its commit where the build recorded one. It does not import the engine.
_RELEASE = r"""
import importlib.util, pathlib, re, sys
source = pathlib.Path(importlib.util.find_spec(sys.argv[1]).origin).with_name("_version.py")
commits = re.findall(r"commit_id.* = .(g?[0-9a-f]{7,})", source.read_text() if source.exists() else "")
found = (each for name in sys.argv[1:] for at in sys.path for each in pathlib.Path(at).glob(f"{name}-*.dist-info"))
print(next(found).stem.partition("-")[2], *commits[:1])
"""


def survey_cluster(plan: Plan, hosts: Sequence[str], env: Mapping[str, str]) -> tuple[Node, ...]:
    """Return each host as a Node, with its address on the fastest link and its free memory.

    The first host is this machine. `env` has the user's own variables, which hold on every node.
    """
    seen = {hosts[0]: node_probe.describe_machine()} | {
        host: ssh.ask_node(host, "describe_machine") for host in hosts[1:]
    }
    interfaces = {host: [network.Interface(**each) for each in facts["interfaces"]] for host, facts in seen.items()}
    ends = network.choose_fastest_link(interfaces, env.get(nodes.INTERFACE_VARIABLES[0], ""))
    found = []
    for host, end in zip(hosts, ends, strict=True):
        variables = nodes.list_link_variables(plan, end.name, end.ip, ",".join(end.rdma))
        free = measure_free_bytes(plan, host, seen[host], seen[hosts[0]])
        found.append(Node(host, end.ip, free, {name: value for name, value in variables.items() if name not in env}))
    return tuple(found)


def measure_free_bytes(plan: Plan, host: str, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> int:
    """Return the free bytes per GPU on a node. Raise if its GPUs differ from those with the same numbers here."""
    machine = plan.facts.machine
    used = [str(gpu.index) for gpu in machine.gpus] if machine.detected else []
    here, there = ([gpu for gpu in facts["gpus"] if gpu[0] in used] for facts in (ours, theirs))
    if [gpu[:2] for gpu in here] != [gpu[:2] for gpu in there]:
        has, wanted = (", ".join(f"GPU {n} ({name})" for n, name, _ in gpus) for gpus in (theirs["gpus"], here))
        message = f"The node {host} has {has or 'no GPU that nvidia-smi shows'}, and the plan is for {wanted}."
        raise SparkserveError(message, "Use machines with the same GPUs.", code="node-unfit")
    if machine.shares_host_memory:
        return int(theirs["available"])
    return min((int(free) * 2**20 for _, _, free in there if free.isdigit()), default=machine.free_bytes)


def list_missing_files(plan: Plan, image: str | None, host: str) -> list[str]:
    """List the model's files that a node lacks.

    Raise if it has another engine, or other files under the model's names: those are never overwritten.
    """
    snapshots = plan.snapshots
    paths = [str(snapshot.folder / name) for snapshot in snapshots for name in snapshot.files]
    version_argv = _build_version_command(plan, image)
    ours, theirs = (
        node_probe.describe_engine_and_files(version_argv, paths),
        ssh.ask_node(host, "describe_engine_and_files", version_argv, paths),
    )
    if ours["engine"] != theirs["engine"]:
        raise _explain_other_engine(plan, image, host, ours["engine"], theirs["engine"])
    if other := next((path for path, mark in theirs["files"].items() if mark != ours["files"].get(path)), None):
        fix = f"Move it away on {host}, and this machine's will be copied."
        raise SparkserveError(f"On the node {host}, {other} is not the same file as here.", fix, code="node-files")
    return [path for path in ours["files"] if path not in theirs["files"]]


def copy_files(paths: Sequence[str], host: str) -> None:
    """Copy files to the same paths on a host. A file appears only when whole, and a cut copy resumes."""
    words = ["rsync", "--copy-links", "--no-implied-dirs", "--partial-dir=.partial", "--from0", "--files-from=-"]
    done = ssh.run([*words, "--rsh", shlex.join(ssh.PROGRAM), "/", f"{host}:/"], "\0".join(paths))
    if done.returncode:
        fix = f"Check that {host} has rsync, free disk, and the right to write {paths[0]}"
        message = f"Cannot copy the model to the node {host}: {ssh.quote_last_lines(done.stderr)}"
        raise SparkserveError(message, fix, code="node-files")


def _build_version_command(plan: Plan, image: str | None) -> list[str]:
    """Return a command that prints the same on two nodes only if they have the same engine."""
    if image:
        return [images.choose_tool(), "image", "inspect", "--format", "{{.Id}}", image]
    install = plan.facts.release.install
    assert install
    if install.package == install.executable:  # a wrapper script, whose environment we cannot see
        return ["sh", "-c", '"$0" --version | tail -n 1', str(install.executable)]
    return [str(install.python), "-c", _RELEASE, install.engine, f"{install.engine}_cpu"]


def _explain_other_engine(plan: Plan, image: str | None, host: str, ours: str, theirs: str) -> SparkserveError:
    if image:
        tool = images.choose_tool()
        message = f"The node {host} {'has another build of' if theirs else 'lacks'} the image {image}."
        fix = f"Copy it: {tool} save {image} | ssh {host} {tool} load"
    else:
        install, title = plan.facts.release.install, plan.facts.engine.title
        assert install
        has = f"{title} {theirs}" if theirs else f"no {title}"
        message = f"The node {host} has {has} at {install.executable}, and this machine has {ours}."
        fix = "Install the same release at the same path on every node, or use --image."
    return SparkserveError(message, fix, code="node-engine")
