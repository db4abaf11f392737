"""What `up --hosts` does first: look at every node, plan for the one with least memory, and copy the model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sparkserve.core.errors import InputError
from sparkserve.core.events import Copying, NodeFound, Reporter
from sparkserve.core.options import Options
from sparkserve.core.planned import Node, PlannedModel
from sparkserve.placement import nodes
from sparkserve.resolve import entries, lineup, plans
from sparkserve.runtime import launch
from sparkserve.runtime.cluster import ssh, survey
from sparkserve.startup import borrowing, free_memory, provide
from sparkserve.startup.start import StartOptions
from sparkserve.store import config, trust


def find_entry_hosts(name: str, overrides: Options) -> str | None:
    """Return the `hosts` of an entry as --hosts takes them. Raises if the entry lacks a yes."""
    found = config.load(overrides.project)
    key = entries.find_entry(name, found, overrides.project) or found.find_entry(name.partition("@")[0])
    if not key or not (hosts := found.models[key].get("hosts")):
        return None
    trust.require_trusted(found, key)
    return ",".join(hosts)


def prepare_cluster(
    name: str, overrides: Options, host_list: str, start_options: StartOptions, reporter: Reporter
) -> PlannedModel:
    """Plan a model for the hosts and copy it to them. `host_list` is as the user typed it, such as `a,b`."""
    hosts = ssh.order_hosts(host_list)
    (model,) = lineup.plan_models([name], replace(overrides, nodes=overrides.nodes or len(hosts)))
    model = free_memory.replan_if_memory_freed(borrowing.plan_as_borrower(model), reporter)
    if not nodes.is_spread([model], together=False) or nodes.count_nodes(model.plan) != len(hosts):
        count_flag = model.plan.facts.engine.flag_for("nodes", model.plan.facts.release.table)
        fix = f"Leave out --nodes, {count_flag} and {model.plan.flags.rank}."
        raise InputError("--hosts sets the number of nodes and their ranks.", fix)

    return provide_on_nodes(model, find_nodes(model, hosts, reporter), start_options, reporter)


def find_nodes(model: PlannedModel, hosts: Sequence[str], reporter: Reporter) -> tuple[Node, ...]:
    cluster = survey.survey_cluster(model.plan, hosts, model.options.env)
    for node in cluster:
        interface = node.variables.get(nodes.INTERFACE_VARIABLES[0])
        reporter.report(NodeFound(node.host, node.address, interface, node.free_bytes))
    return cluster


def provide_on_nodes(
    model: PlannedModel, cluster: tuple[Node, ...], start_options: StartOptions, reporter: Reporter
) -> PlannedModel:
    """Plan a model for the node with least memory, and see that every node has its files."""
    model = plans.replan(model, inputs=replace(model.inputs, cluster=cluster))
    lineup.require_fit([model], force=start_options.force)

    launch.choose_site(model)  # a taken name or port should not wait for a download
    if provide.provide_model(model, reporter, install=start_options.install, force=start_options.force):
        model = plans.replan(model)
    _copy_missing_files(model, [node.host for node in cluster[1:]], reporter)
    return model


def _copy_missing_files(model: PlannedModel, hosts: Sequence[str], reporter: Reporter) -> None:
    # Every node is checked first, so that an unfit one is found before a long copy.
    missing = {host: survey.list_missing_files(model.plan, model.options.image, host) for host in hosts}
    for host, paths in missing.items():
        if paths:
            reporter.report(Copying(host, len(paths), sum(Path(path).stat().st_size for path in paths)))
            survey.copy_files(paths, host)
