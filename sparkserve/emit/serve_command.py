"""Jobs that run sparkserve's own gateway: one systemd unit, or llama-swap entries that swap by sleep."""

from collections.abc import Sequence
from dataclasses import replace

from sparkserve.checkpoint import cache
from sparkserve.core.command import DEFAULT_PORT, LOOPBACK, format_url
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.serving import ServeSettings
from sparkserve.emit import key_variables, systemd
from sparkserve.emit.job import Job, Server
from sparkserve.emit.up_command import locate_program, spell_option
from sparkserve.placement import containers, environment, keys, sites
from sparkserve.sharing import sleep_levels
from sparkserve.sharing.allotments import Allotment, Division, ProgramShare
from sparkserve.store import config, config_search, gateway_keys

_BEHIND_LLAMA_SWAP_PORT = 5799  # just below those that llama-swap gives out
_STOP_SECONDS = containers.STOP_SECONDS + 30


def build_gateway_job(names: Sequence[str], overrides: Options, *, system: bool) -> Job:
    """Return the job for one unit that runs the gateway.

    The gateway reads sparkserve.toml itself, so the unit need not change with it.
    """
    notes = (
        f"Every model of {overrides.project.config} on one address." if not names else "Several models on one address.",
    )
    server = _describe_gateway(names, overrides)
    server = replace(server, argv=(*server.argv, "--systemd"), notifies=True)
    if keys.KEY_VARIABLE in systemd.list_stored(server.slug, system=system):
        server = replace(server, secrets=(keys.KEY_VARIABLE,))
    return Job((replace(server, notes=notes),), system=system)


def build_holding_job(seating: Division, names: Sequence[str], overrides: Options) -> Job:
    """Return the job for llama-swap entries that swap by sleep.

    Each entry's command wakes its model in a shared gateway, and puts it to sleep when llama-swap stops it.
    """
    address = _settle_address(overrides)  # llama-swap's config holds it, so the command must too
    fixed = replace(overrides, host=address.host, port=address.port or _BEHIND_LLAMA_SWAP_PORT)
    gateway = _describe_gateway(names, fixed)
    holders = [_describe_holder(gateway, seat) for seat in seating.allotments.values()]
    return Job((*holders, *(_hold_tenant(gateway, each) for each in seating.programs.values())))


def require_sleeper(seating: Division) -> None:
    """Raise if swapping by sleep could gain nothing, since no model's engine has one."""
    plans = [seat.model.plan for seat in seating.allotments.values()]
    if plans and all(map(sleep_levels.never_sleeps, plans)):
        message = f"{plans[0].facts.engine.title} cannot be put to sleep."
        raise InputError(message, "Leave out --sleep. llama-swap then stops and starts each model.")


def check_job_exposure(job: Job, overrides: Options) -> list[Finding]:
    """Return findings on the gateway's key, or on who can reach it without one."""
    if any(server.secrets for server in job.servers):
        message = f"Secrets are left out. The gateway needs {keys.KEY_VARIABLE} set when it starts."
        return [Finding("note", "secrets", message)]
    if gateway_keys.is_closed():
        return []
    return keys.check_address("The gateway", _settle_address(overrides).host or LOOPBACK, key_variables.FIX)


def _settle_address(overrides: Options) -> ServeSettings:
    return config.load(overrides.project).serve.override(host=overrides.host, port=overrides.port)


def _describe_gateway(names: Sequence[str], overrides: Options) -> Server:
    """Return the Server that runs `sparkserve serve` with these models and options."""
    given, project = overrides.given, overrides.project
    if given.keys() & {"env", "args"}:
        message = "Variables and engine flags may hold secrets, so they are not written into the gateway's command."
        raise InputError(message, "Put them in sparkserve.toml, under env and args.")
    address = _settle_address(overrides)
    words = [word for name in sorted(given) for word in spell_option(name, given[name])]
    # Any relative path in the command starts from this folder.
    argv = ("/usr/bin/env", "-C", str(project.folder), *locate_program(), "serve", *names, *words)
    url = format_url(address.host or LOOPBACK, address.port or DEFAULT_PORT)
    env = {"HF_HUB_CACHE": str(cache.locate_root())}
    if project.config.exists():  # so that another one cannot come to lie nearer
        env[config_search.VARIABLE] = str(project.config)
    return Server(
        "gateway",
        "gateway",
        "",
        argv,
        env,
        url,
        start_seconds=600,
        stop_seconds=_STOP_SECONDS,
        sequences=0,
        secrets=(keys.KEY_VARIABLE,) if key_variables.is_exported(keys.KEY_VARIABLE) else (),
        supervised=True,
    )


def _describe_holder(gateway: Server, seat: Allotment) -> Server:
    """Return the llama-swap entry that keeps one of the gateway's models awake while it runs."""
    plan = seat.model.plan
    way = f"It sleeps at level {seat.level}." if seat.level else "It does not sleep."
    return replace(
        _hold_tenant(gateway, seat),
        start_seconds=environment.choose_start_timeout(plan),
        sequences=plan.effective.sequences or 1,
        notes=(f"{way} {seat.sleep_reason}",),
    )


def _hold_tenant(gateway: Server, tenant: Allotment | ProgramShare) -> Server:
    return replace(
        gateway,
        name=tenant.name,
        slug=sites.make_slug(tenant.name),
        served_name=tenant.name,
        argv=(*gateway.argv, f"--hold={tenant.name}"),
        ttl=tenant.ttl,
        aliases=tenant.options.aliases,
        resident=tenant.resident,
    )
