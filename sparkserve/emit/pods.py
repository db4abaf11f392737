"""Moves a container into a pod, which has none of this machine's files and downloads its own."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sparkserve import disk
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.machine import VISIBLE
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import GIB, round_up
from sparkserve.emit import servers
from sparkserve.emit.job import HubFiles, Pod, Server, Variable
from sparkserve.engines import middleware
from sparkserve.placement import containers, keys, nodes

HOST = "0.0.0.0"
SECRET = "sparkserve"
HUB_CACHE = f"{containers.CACHE}/huggingface/hub"
MIDDLEWARE_FOLDER = "/etc/sparkserve/middleware"

_INTERFACE = "eth0"  # of every pod
_COMPILED_GIB = 20
_LONGEST_NAME = 26  # a label has 63 letters, and a StatefulSet's holds our prefix, a rank and a hash too


def move_into_pod(server: Server, model: PlannedModel, rank: int) -> Server:
    """Return the server with its Pod, and with the pod's paths, GPUs and network in place of this machine's."""
    plan, container = model.plan, server.container
    assert container
    model_name, count = _make_name(model.name), nodes.count_nodes(plan)
    hosted = [each for each in plan.snapshots if each.repo]
    env = {name: value for name, value in container.env.items() if name not in (VISIBLE, "CUDA_DEVICE_ORDER")}
    env |= {"HF_HUB_CACHE": HUB_CACHE} if hosted else {}
    has_middleware = middleware.NAME in container.command
    if has_middleware:
        own = middleware.remove_from_variables(env).get(middleware.PATH_VARIABLE)
        env[middleware.PATH_VARIABLE] = os.pathsep.join(filter(None, (MIDDLEWARE_FOLDER, own)))
    link = {
        name: value for name, value in nodes.list_link_variables(plan, _INTERFACE).items() if name in server.secrets
    }
    env |= {name: value for name, value in link.items() if value}
    env |= {servers.HEAD_VARIABLE: f"{model_name}-node0-0.{model_name}-ranks"} if count > 1 else {}
    pod = Pod(
        name=f"{model_name}-node{rank}" if count > 1 else model_name,
        model_name=model_name,
        port=int(container.publish.rpartition(":")[2]),
        gpus=plan.effective.gpus // count if container.gpus else 0,
        cache_gib=round_up(sum(f.size for each in hosted for f in each.files.values()) // GIB + _COMPILED_GIB, 10),
        downloads=tuple(HubFiles(str(each.repo), str(each.commit), tuple(sorted(each.files))) for each in hosted),
        files=middleware.read_files() if has_middleware else {},
        address_variables=tuple(name for name, value in link.items() if not value),
    )
    not_secret = {*link, servers.HEAD_VARIABLE}
    container = replace(
        container,
        command=tuple(_move_paths(word, plan) for word in container.command),
        env=env,
        passed=tuple(name for name in container.passed if name not in not_secret),
        mounts=containers.list_mounts(plan, [each for each in plan.snapshots if not each.repo]),
    )
    secrets = tuple(name for name in server.secrets if name not in not_secret)
    return replace(server, container=container, secrets=secrets, pod=pod)


def find_remaining_steps(model: PlannedModel, made: Sequence[Server]) -> Iterator[Finding]:
    """Yield what the cluster must have before the pods will start. Raise if a key would not guard the model."""
    try:
        yield from keys.check_routes(model.plan, HOST)
    except SparkserveError as error:
        fix = "Every pod can reach a Service, so choose an engine, a release and flags that check the key."
        raise SparkserveError(error.message, fix, code=error.code) from None
    if mounts := made[0].container and made[0].container.mounts:
        message = f"{model.name} reads {', '.join(mounts)} from the node that runs it."
        yield Finding("warning", "node-path", message, "Copy that to every node. A model on the Hub needs no copy.")
    needed = dict.fromkeys(name for server in made for name in server.secrets)
    message = f"The pods do not start until the Secret {SECRET} holds {' and '.join(needed)}."
    fix = f"Write NAME=value lines to a file, and run: kubectl create secret generic {SECRET} --from-env-file FILE"
    yield Finding("note", "secrets", message, fix)


def locate_snapshot(repo: str, commit: str) -> str:
    return f"{HUB_CACHE}/models--{repo.replace('/', '--')}/snapshots/{commit}"


def _make_name(name: str) -> str:
    """Return a form of a model's name that every kind of object accepts, and that no other name shares."""
    safe = re.sub(r"[^a-z0-9]+", "-", name.lower())[:_LONGEST_NAME].strip("-")
    return f"sparkserve-{safe}" if safe == name else f"sparkserve-{safe or 'model'}-{disk.digest_key(name)[:6]}"


def _move_paths(word: str, plan: Plan) -> str:
    """Return a word of the command with the pod's folder for each Hub snapshot, unless the user typed the word."""
    if isinstance(word, Variable) or any(word in argument.words for argument in plan.given.arguments):
        return word
    for snapshot in (each for each in plan.snapshots if each.repo):
        here = str(snapshot.folder)
        there = locate_snapshot(str(snapshot.repo), str(snapshot.commit))
        word = word.replace(here, there).replace(json.dumps(here)[1:-1], there)
    return word
