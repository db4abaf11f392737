"""Everything that the supervisor needs to run one plan."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sparkserve.core.command import LOOPBACK, Command, Site, bypass_proxy, format_socket_url, format_url
from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import VISIBLE
from sparkserve.core.options import Options
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.release import Install
from sparkserve.core.secrets import is_secret_variable
from sparkserve.engines import middleware
from sparkserve.engines.installed import images
from sparkserve.placement import containers, environment, keys, pages, sites
from sparkserve.runtime import api_key, ports, privacy
from sparkserve.store import servers


@dataclass(frozen=True)
class Launch:
    name: str
    plan: Plan
    site: Site
    command: Command
    grace_seconds: float = 8  # between SIGTERM and SIGKILL; vLLM takes about 5 to stop its workers
    floor_bytes: int | None = None  # the memory guard's, if it is on
    stop_command: tuple[str, ...] = ()  # run however the engine ends, for what is not our child, such as a container
    image: str | None = None  # the engine is in it, and `command` runs its container
    key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)  # for sleep and wake, in place of `key`
    private_files: Mapping[Path, str] = field(default_factory=dict, repr=False)  # they exist while the engine runs
    cleaner: tuple[str, ...] = ()  # for an engine that keeps KV: runs beside it, and clears up after it
    weights_digest: str = ""  # for such an engine: of the files that its KV is from
    socket: Path | None = None  # it listens there, and not at the site's host and port
    is_private: bool = False  # only the gateway may reach it

    @property
    def url(self) -> str:
        url = sites.build_url(self.plan, self.site)
        return format_socket_url(url, str(self.socket)) if self.socket else url

    @property
    def secrets(self) -> list[str]:
        """List the values that must not reach the log."""
        # A short value in the shell, such as SORT_KEY=name, is no secret, and masking it would garble the log.
        inherited = [value for name, value in os.environ.items() if is_secret_variable(name) and len(value) >= 12]
        return [
            self.key or "",
            self.admin_key or "",
            *self.command.secret_env.values(),
            *self.command.secret_words,
            *inherited,
        ]

    @property
    def start_seconds(self) -> float:
        """Return the seconds that the start may take."""
        return environment.choose_start_timeout(self.plan)

    @property
    def install(self) -> Install | None:
        """Return the engine's install on this machine, or None if it runs in an image."""
        return None if self.image else self.plan.facts.release.install

    @property
    def environment(self) -> dict[str, str]:
        variables, visible = {**self.command.env, **self.command.secret_env}, self.plan.facts.project.visible_gpus
        env = build_environment(self.install, variables)
        if prefix := self.plan.facts.engine.traits.variables.flag_prefix:
            env = {name: value for name, value in env.items() if name in variables or not name.startswith(prefix)}
        if VISIBLE not in variables:  # a restart keeps the GPUs of the first start, whatever this shell sees
            env.pop(VISIBLE, None)
            env |= {} if visible is None else {VISIBLE: visible}
        # SGLang warms up by calling itself, which no proxy can do for it. Podman hands these variables on.
        return env | bypass_proxy(format_url(LOOPBACK if self.image else self.site.host, self.site.port), env)


def build_environment(install: Install | None, variables: Mapping[str, str]) -> dict[str, str]:
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **variables}
    # Left unset, PyTorch moves it during a first start but not during a second, which then compiles it all again.
    env["TRITON_CACHE_DIR"] = str(locate_triton_cache(env))
    # Run-time compiles look for ninja beside the engine, and for nvcc.
    first = [str(install.executable.parent)] if install else []
    cuda = Path(env.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return env | {"PATH": os.pathsep.join([*first, *os.get_exec_path(env), *([str(cuda)] if cuda.is_dir() else [])])}


def locate_triton_cache(env: Mapping[str, str]) -> Path:
    home = env.get("TRITON_HOME") or env.get("HOME") or Path.home()
    return Path(env.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))


def choose_site(model: PlannedModel) -> Site:
    """Return the model's site with a free port, or raise if its name or port is taken.

    They stay free only while `servers.hold_lock` is held.
    """
    if twin := next((server for server in servers.list_running() if server.name == model.server_name), None):
        raise explain_twin(twin)
    site, wanted = sites.place_locally(model), sites.find_wanted_port(model)
    if model.inputs.is_private and not wanted:
        return replace(site, port=ports.choose_private_port(site.host))
    plan, image = model.plan, model.options.image
    is_guarded = pages.needs_guard(plan, image) and not (api_key.find_own_key(plan) or api_key.read_from_environment())
    shuns_closing = not (image or is_guarded) and plan.facts.release.lacks(plan.flags.reuse_port)
    return replace(site, port=ports.choose_port(site.host, wanted, shuns_closing=shuns_closing))


def explain_twin(server: servers.ServerRecord, changes: Sequence[str] = ()) -> SparkserveError:
    """Return the error for a name that a running server has, with the settings in which that server differs."""
    name = shlex.quote(server.name)
    differs = f", with other settings: {', '.join(changes)}" if changes else ""
    message = f"{server.name} is already {server.state} at {server.gateway or server.url}{differs}."
    fix = (
        f"To take up changes to its entry: sparkserve restart {name}. To stop it: sparkserve down {name}. "
        "To run a second, give it another --name."
    )
    return SparkserveError(message, fix, code="already-running")


def prepare_launch(model: PlannedModel, site: Site | None = None) -> Launch:
    """Return the model's launch, at a free port unless a site is given."""
    plan, options, name = model.plan, model.options, model.server_name
    site, is_private = site or choose_site(model), model.inputs.is_private
    socket = privacy.choose_socket(model) if is_private else None
    secret = privacy.make_secret(plan) if is_private and not socket else None
    if secret:  # typed keys would show in the process list
        plan = sites.drop_flags(plan, plan.flags.api_key, plan.facts.engine.traits.keys.admin_flag, plan.flags.socket)
    if options.image:
        command = containers.build_engine_command(plan, site)
    elif socket:
        command = privacy.build_socket_command(plan, site, socket)
    elif pages.needs_guard(plan, None):  # the guard finds the address in flags, but not in variables
        command = plan.facts.engine.command(sites.drop_host_and_port(plan), site)
    else:
        command = plan.facts.engine.command(plan, site)
    if is_private and _lacks_cache_report(plan):
        command = replace(command, argv=(*command.argv, plan.flags.cache_report))
    command, key, key_flags = api_key.pass_key(plan, command, secret)
    admin_key, admin_flags = api_key.choose_admin_key(plan) if plan.sleep else (None, {})
    command, files = api_key.hide_flags(plan, command, key_flags | admin_flags, servers.locate_key_file(name))
    inherited = os.environ.get(middleware.PATH_VARIABLE, "")
    if key:
        command = keys.close_routes(plan, site, command, options.image, inherited)
    elif plan.facts.engine.traits.keys.has_open_cors:
        command = keys.extend_python_path(command, pages.GUARD_FOLDER, options.image, inherited)
    elif not socket:
        command = pages.refuse_pages(plan, command, options.image)
    prepared = Launch(
        name,
        model.plan,
        site,
        command,
        floor_bytes=choose_floor(plan, options),
        key=key,
        admin_key=admin_key,
        private_files=files,
        socket=socket,
        is_private=is_private,
    )
    return wrap_in_container(prepared, options.image) if options.image else prepared


def _lacks_cache_report(plan: Plan) -> bool:
    """Return True if the engine can report cached tokens for the gateway's usage, and the user has not chosen."""
    flag = plan.flags.cache_report
    is_chosen = any(each.flag in (flag, flag.replace("--", "--no-")) for each in plan.given.arguments)
    return flag in plan.facts.release.table.flags and not is_chosen


def wrap_in_container(prepared: Launch, image: str) -> Launch:
    # A name of its own, so that removing it can never hit a container that someone else started.
    tool, name = images.choose_tool(), f"sparkserve-{sites.make_slug(prepared.name)}-{os.urandom(3).hex()}"
    container = containers.build_container(prepared.command, prepared.plan, prepared.site, image, name)
    is_guarded = container.env.get(middleware.PATH_VARIABLE, "").startswith(str(pages.GUARD_FOLDER))
    mounts = (*container.mounts, *map(str, [*prepared.private_files, *([pages.GUARD_FOLDER] if is_guarded else [])]))
    container = replace(container, mounts=mounts, env={"PYTHONUNBUFFERED": "1", **container.env})
    command = replace(prepared.command, argv=containers.build_run_argv(container, tool), env={})
    return replace(prepared, command=command, image=image, stop_command=containers.build_removal_argv(container, tool))


def choose_floor(plan: Plan, options: Options) -> int | None:
    """Return the available memory at which the guard stops the engine, or None if the guard is off."""
    machine = plan.facts.machine
    return options.min_free or (machine.host_floor_bytes if machine.unified else None)
