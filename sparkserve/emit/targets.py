"""Finds a target's emitter and runs it.

An emitter is a module or an object with `emit(job)`, which returns text by file name. It may also have `CONTAINER`,
the tool that runs the containers which it needs. The built-in ones have three more: `GUARD = False` where the output
cannot run sparkserve, `ON_DEMAND` where the target picks the ports and starts models in any order, and `PODS` where
the containers run on a cluster's nodes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparkserve.catalog import plugins
from sparkserve.core.command import LOOPBACK, Site
from sparkserve.core.errors import InputError, SparkserveError, suggest
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.plan import Plan
from sparkserve.core.planned import IDLE, PlannedModel
from sparkserve.emit import key_variables, pods, servers, systemd
from sparkserve.emit.job import Job, Server
from sparkserve.engines.installed import images
from sparkserve.placement import keys, nodes, sites
from sparkserve.resolve import lineup
from sparkserve.sharing import allotting, together

_FILE_NAME = re.compile(r"\w[\w.@-]*")
_FOR_NODES = ("shell", "systemd", "docker", "podman", "kubernetes")


@dataclass(frozen=True)
class Target:
    """An output format of `emit`, with its emitter."""

    name: str
    emitter: Any

    @property
    def _on_demand(self) -> bool:
        return getattr(self.emitter, "ON_DEMAND", False)

    @property
    def _in_pods(self) -> bool:
        return getattr(self.emitter, "PODS", False)

    def plan_models(self, names: Sequence[str], overrides: Options, *, at_once: bool, force: bool) -> lineup.Lineup:
        """Plan the models for this target, sharing the memory among those that will run at once."""
        alone = lineup.plan_entries(names, overrides, IDLE, contained=hasattr(self.emitter, "CONTAINER"))
        if not (names or at_once or force):
            alone = lineup.leave_out_misfits(alone)
        return replace(alone, models=self._share_memory(alone.models, at_once))

    def _share_memory(self, models: list[PlannedModel], at_once: bool) -> list[PlannedModel]:
        if nodes.is_spread(models, at_once) and self.name not in _FOR_NODES:
            message = f"{models[0].name} spans several machines, and the {self.name} target is for one."
            raise InputError(message, f"Use one of: {', '.join(_FOR_NODES)}.")
        if at_once and self._in_pods:
            raise InputError(
                "Kubernetes gives each pod GPUs of its own, so models share none.", "Leave out --together."
            )
        if at_once:
            return together.divide_memory(models, any_order=self._on_demand)
        has_residents = self._on_demand and any(model.options.resident for model in models)
        return (
            allotting.share_with_residents(models) if has_residents and lineup.judge_lineup(models) != "no" else models
        )

    def build_job(
        self, models: Sequence[PlannedModel], *, at_once: bool, guard: bool, system: bool
    ) -> tuple[Job, list[Finding]]:
        """Return the emitter's job for these models, and findings on what must be done before it runs."""
        if guard and not getattr(self.emitter, "GUARD", True):
            fix = "Use --guard with shell, systemd or llama-swap, and name the container with --image."
            raise InputError(f"The {self.name} target cannot run sparkserve, so it cannot be guarded.", fix)
        tool = getattr(self.emitter, "CONTAINER", None) or images.choose_tool()
        if self._in_pods:
            return _build_pod_job(models, tool)
        made, findings = [], list[Finding]()
        for model, local in zip(models, sites.place_side_by_side(models), strict=True):
            site = self._adapt_site(model.plan, local)
            if site.head and guard:
                raise InputError("--guard is for one machine.", "For a guard on each node, use: sparkserve up --hosts")
            stored = systemd.list_stored(sites.make_slug(model.name), system=system) if self.name == "systemd" else []
            exported, reasons = key_variables.choose_variable(model, stored)
            ranks = _build_ranks(model, site, tool, guard=guard, exported=exported)
            made += ranks
            findings += reasons
            findings += servers.find_remaining_steps(model, ranks, site.host, guard=guard, exported=exported)
            if self._on_demand and (model.options.port or model.options.host):
                message = f"{self.name} gives {model.name} a port on {LOOPBACK}, so its own host and port are unused."
                findings.append(Finding("note", "own-port", message, "To insist, give --host and --port after --."))
        return Job(tuple(made), at_once and len(made) > 1, system), findings

    def emit(self, job: Job) -> dict[str, str]:
        """Return the job's texts by file name. The nodes of a cluster each get files of their own."""
        is_cluster = not (self._in_pods or all(server.url for server in job.servers))
        jobs = [replace(job, servers=(server,)) for server in job.servers] if is_cluster else [job]
        return {name: text for each in jobs for name, text in self._emit_files(each).items()}

    def _emit_files(self, job: Job) -> dict[str, str]:
        try:
            files = dict(self.emitter.emit(job))
            are_sound = (isinstance(text, str) and _FILE_NAME.fullmatch(name) for name, text in files.items())
            if not files or not all(are_sound):
                raise TypeError("emit must return text by file name")
        except SparkserveError:
            raise
        except Exception as error:
            message = f"The emitter for {self.name} failed: {error!r}."
            raise SparkserveError(message, "Upgrade the plug-in, or tell its author.", code="plugin") from None
        return files

    def _adapt_site(self, plan: Plan, site: Site) -> Site:
        """Return the site on loopback and the target's port, if the target picks ports and no engine flag sets them."""
        if not self._on_demand:
            return site
        port = site.port if plan.given.value(plan.flags.port) else servers.PORT
        return replace(site, host=plan.given.value(plan.flags.host) or LOOPBACK, port=port)


def _build_ranks(model: PlannedModel, site: Site, tool: str, *, guard: bool, exported: str | None) -> list[Server]:
    places = [nodes.place_rank(site, rank) for rank in range(nodes.count_nodes(model.plan))]
    return [servers.build_server(model, place, tool, guard=guard, exported=exported) for place in places]


def _build_pod_job(models: Sequence[PlannedModel], tool: str) -> tuple[Job, list[Finding]]:
    """Return a job with a pod for each rank of each model. The whole cluster can reach a pod, so each has a key."""
    made, findings = list[Server](), list[Finding]()
    for model in models:
        site = replace(sites.place_locally(model), host=pods.HOST)
        exported = None if key_variables.has_own_key(model.plan) else keys.KEY_VARIABLE
        contained = _build_ranks(model, site, tool, guard=False, exported=exported)
        ranks = [pods.move_into_pod(server, model, rank) for rank, server in enumerate(contained)]
        made += ranks
        findings += pods.find_remaining_steps(model, ranks)
    return Job(tuple(made)), findings


def find_target(name: str) -> Target:
    known = plugins.list_names("emitters")
    if name not in known:
        raise InputError(f"{name} is not a target.", suggest(name, known), code="no-such-target")
    if not (emitter := plugins.load("emitters", name, _check_emitter)):
        raise SparkserveError(f"The target {name} cannot be used.", "Mend its plug-in.", code="plugin")
    return Target(name, emitter)


def _check_emitter(emitter: Any) -> Any:
    if not callable(emitter.emit):
        raise TypeError("its emit is not a function")
    return emitter
