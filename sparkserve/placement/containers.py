"""The container for a plan, and the command that runs it. `emit` and `up --image` both build it here."""

import ipaddress
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.command import LOOPBACK, Command, Container, Site
from sparkserve.core.errors import InputError
from sparkserve.core.plan import Plan
from sparkserve.engines import middleware
from sparkserve.engines.installed import images
from sparkserve.hardware import named
from sparkserve.placement import environment, nodes, sites

STOP_SECONDS = 30

CACHE = "/root/.cache"  # vLLM and FlashInfer compile into it unasked
_CACHE_VARIABLES = {
    "TRITON_CACHE_DIR": f"{CACHE}/triton",
    "TORCHINDUCTOR_CACHE_DIR": f"{CACHE}/inductor",
    "CUDA_CACHE_PATH": f"{CACHE}/cuda",  # what the driver compiles from PTX, which it would keep in ~/.nv
}
_INNER_PORT = 8000


def build_engine_command(plan: Plan, site: Site) -> Command:
    """Return the engine's command as it runs inside a container. `site` is where it is reached from outside."""
    inner = site if site.head else replace(site, host="0.0.0.0", port=_choose_inner_port(site))
    return plan.facts.engine.command(sites.drop_host_and_port(plan), inner)


def build_container(command: Command, plan: Plan, site: Site, image: str, name: str) -> Container:
    machine, own = plan.facts.machine, images.find_entrypoint(image)
    profile = named.find_profile(machine)
    if own is not None and command.argv[: len(own)] == own:
        entrypoint, words = None, command.argv[len(own) :]
    else:
        entrypoint, words = command.argv[0], command.argv[1:]
    return Container(
        image=image,
        name=name,
        entrypoint=entrypoint,
        command=words,
        env={**(_CACHE_VARIABLES if machine.gpus else {}), **environment.list_shell_variables(plan), **command.env},
        passed=tuple(dict.fromkeys([*command.secret_env, "HF_TOKEN"])),
        mounts=list_mounts(plan, plan.snapshots, has_middleware=middleware.NAME in command.argv),
        # One for each image: a new volume starts with what the image has there, such as prebuilt kernels.
        volumes={f"sparkserve-cache-{sites.make_slug(image.rpartition('/')[2])}": CACHE},
        publish=f"{_format_address(site.host)}:{site.port}:{_choose_inner_port(site)}",
        gpus=bool(machine.gpus),
        runtime=profile.container_runtime if profile else None,
        stop_seconds=STOP_SECONDS,
        host_network=bool(site.head),
        rdma=bool(site.head) and (nodes.RDMA_VARIABLE in command.env or bool(profile and profile.rdma)),
        has_python=not plan.facts.engine.packaging,
    )


def build_run_argv(container: Container, tool: str) -> tuple[str, ...]:
    # With --init a signal reaches the engine even before it has set a handler, which PID 1 would ignore.
    argv = [tool, "run", "--rm", "--init", "--name", container.name, "--stop-timeout", str(container.stop_seconds)]
    if tool == "podman":
        argv += ["--security-opt", "label=disable", *(["--device", "nvidia.com/gpu=all"] if container.gpus else [])]
    elif container.gpus:
        argv += ["--runtime", container.runtime] if container.runtime else ["--gpus", "all"]
    argv += ["--ipc", "host", *(["--network", "host"] if container.host_network else ["-p", container.publish])]
    if not container.has_python:  # its own check would ask another port
        argv += ["--no-healthcheck"]
    if container.rdma:
        argv += ["--device", "/dev/infiniband", "--ulimit", "memlock=-1"]
    for path in container.mounts:
        # Unlike -v, this fails where the folder is missing, and does not make it as root.
        argv += [
            "--mount",
            f"type=bind,{_quote_csv_field(f'source={path}')},{_quote_csv_field(f'target={path}')},readonly",
        ]
    for volume, path in container.volumes.items():
        argv += ["-v", f"{volume}:{path}"]
    for setting in (*(f"{name}={value}" for name, value in container.env.items()), *container.passed):
        argv += ["-e", setting]
    argv += ["--entrypoint", container.entrypoint] if container.entrypoint else []
    return *argv, images.qualify_name(container.image) if tool == "podman" else container.image, *container.command


def build_removal_argv(container: Container, tool: str) -> tuple[str, ...]:
    """Return the command that kills and removes a container at once, as the memory guard needs.

    Podman would otherwise ask it to stop first, and wait.
    """
    return tool, "rm", "--force", *(["--time", "0"] if tool == "podman" else []), container.name


def _choose_inner_port(site: Site) -> int:
    return site.port if isinstance(site.port, int) else _INNER_PORT


def _quote_csv_field(text: str) -> str:
    """Quote a field for --mount, which takes a line of CSV."""
    return '"{}"'.format(text.replace('"', '""')) if re.search(r'[,"]|\s$', text) else text


def _format_address(host: str) -> str:
    try:
        address = ipaddress.ip_address(LOOPBACK if host == "localhost" else host)
    except ValueError:
        raise InputError(f"A container cannot be published on {host!r}.", "Give --host an IP address.") from None
    return f"[{address}]" if address.version == 6 else str(address)


def list_mounts(plan: Plan, snapshots: Iterable[Snapshot], *, has_middleware: bool = False) -> tuple[str, ...]:
    """List the paths that a container needs for these snapshots, and for the files that the plan's flags name."""
    paths = [path for snapshot in snapshots for path in _list_snapshot_paths(snapshot)]
    paths += [middleware.locate_folder()] if has_middleware else []
    for flag, path in environment.list_named_files(plan):
        if not path.is_absolute():
            raise InputError(f"{flag} {path} is relative, and a container has its own folders.", "Give the full path.")
        paths.append(path)
    paths = list(dict.fromkeys(paths))
    if broken := next((path for path in paths if re.search("[\n\r]", str(path))), None):
        raise InputError(f"{str(broken)!r} has a line break, and cannot be mounted.", "Rename it.", code="cannot-carry")
    return tuple(str(path) for path in paths if not any(other in path.parents for other in paths))


def _list_snapshot_paths(snapshot: Snapshot) -> Iterator[Path]:
    """Yield a snapshot's folder, and whatever its links lead to. Its files are links into its repo's blobs."""
    if snapshot.gguf_parts and not snapshot.repo_folder:  # a file may lie anywhere, such as in the user's home
        yield from (snapshot.folder / name for name in snapshot.files)
        return
    yield (top := snapshot.repo_folder or snapshot.folder)
    for path in (snapshot.folder / name for name in snapshot.files):
        while path.is_relative_to(top) and path.is_symlink() and path.exists():
            path = Path(os.path.normpath(path.parent / path.readlink()))
        yield path
