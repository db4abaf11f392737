"""Carries entries with `command`, `url` or `hosts` into a job for llama-swap."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sparkserve.core import secrets
from sparkserve.core.command import LOOPBACK, format_url
from sparkserve.core.entry_kinds import PORT, PeerEntry, ProgramEntry
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.emit.job import Job, Server, Variable
from sparkserve.emit.up_command import locate_program
from sparkserve.engines import routes
from sparkserve.placement import sites
from sparkserve.resolve import entries, gateway_entries
from sparkserve.store import config, config_search, trust

_START_SECONDS, _STOP_SECONDS = 1800, 30
_THEIR_PORT = "${PORT}"


def split_names(names: Sequence[str], overrides: Options) -> tuple[list[str], list[str]]:
    """Divide the named entries, or else all, into those that are planned for one machine and the others."""
    found = config.load(overrides.project)
    keys = {word: entries.find_entry(word, found, overrides.project) for word in names or found.models}
    others = [word for word, key in keys.items() if key and trust.describe_act(found.models[key])]
    return [word for word in keys if word not in others], others


def extend_job(
    job: Job, names: Sequence[str], overrides: Options
) -> tuple[Job, dict[str, SparkserveError], list[Finding]]:
    """Return the job with these entries, the faults of those that are left out, and what llama-swap cannot do."""
    faults, findings = {}, list[Finding]()
    for name in names:
        try:
            entry = gateway_entries.find_trusted(name, overrides) or _describe_cluster(name, overrides)
            if isinstance(entry, PeerEntry):
                findings += _check_peer(entry)
                job = replace(job, peers=job.peers if entry.all_models else (*job.peers, entry))
            else:
                findings += _check_program(entry)
                job = replace(job, servers=(*job.servers, _describe_program(entry)))
        except SparkserveError as error:
            faults[name] = error
    return job, faults, findings


def _describe_cluster(name: str, overrides: Options) -> ProgramEntry:
    """Return a `hosts` entry as the program that starts it on every node."""
    options = entries.resolve_model(name, overrides)[1]
    command = (*locate_program(), "up", name, "--host", LOOPBACK, "--port", PORT)
    own = replace(options, env={config_search.VARIABLE: str(options.project.config)}, port=None)
    return ProgramEntry(name=options.name or name, options=own, command=command, health=routes.HEALTH)


def _describe_program(entry: ProgramEntry) -> Server:
    options, port = entry.options, str(entry.options.port or _THEIR_PORT)
    if secrets.find_in_program([*entry.command, *entry.stop_command], options.env):
        raise InputError("Its entry holds a key, which emit never writes.", "Export it, and name it in pass_env.")

    def fill(word: str) -> str:
        if PORT in word and "${" in word:
            raise InputError("llama-swap would take ${ in one of its words for a macro.", "Change that word.")
        return (
            word
            if PORT not in word
            else word.replace(PORT, port)
            if options.port
            else Variable(word.replace(PORT, port))
        )

    in_folder = ("/usr/bin/env", "-C", str(options.project.config.parent))
    return Server(
        name=entry.name,
        slug=sites.make_slug(entry.name),
        served_name=entry.remote_name or entry.name,
        argv=(*in_folder, *map(fill, entry.command)),
        env={"PATH": os.environ.get("PATH", os.defpath)} | {name: fill(value) for name, value in options.env.items()},
        url=format_url(LOOPBACK, port),
        start_seconds=_START_SECONDS,
        stop_seconds=_STOP_SECONDS,
        sequences=0,
        secrets=entry.pass_env,
        stop_argv=(*in_folder, *map(fill, entry.stop_command)) if entry.stop_command else (),
        ttl=options.ttl,
        aliases=options.aliases,
        resident=options.resident,
        health=entry.health,
    )


def _check_program(entry: ProgramEntry) -> Iterator[Finding]:
    if entry.options.resident:
        message = f"{entry.name} is resident, and the models are not sized to leave room for it."
        yield Finding("warning", "cannot-carry", message, "Give each model a `memory`, or use: sparkserve serve")
    if not entry.health:
        message = f"llama-swap waits for {entry.name} to answer 200 at /health."
        yield Finding("note", "cannot-carry", message, "If it has no such path, set `health`.")
    if entry.interface_port:
        yield Finding("note", "cannot-carry", f"llama-swap has the pages of {entry.name} at /upstream/{entry.name}/.")


def _check_peer(entry: PeerEntry) -> Iterator[Finding]:
    if entry.all_models:
        message = f"{entry.name} is left out: llama-swap needs the name of each of a peer's models."
        yield Finding("warning", "cannot-carry", message, "Give each model an entry with `url`.")
        return
    if set(entry.names) != {name := entry.remote_name or entry.name}:
        yield Finding(
            "warning", "cannot-carry", f"llama-swap cannot rename a peer's model: ask for {entry.name} as {name}."
        )
    if entry.urls[1:]:
        yield Finding(
            "warning", "cannot-carry", f"llama-swap takes one URL for {entry.name}, so it has only the first."
        )
    if any("${" in text for text in (entry.name, name, *entry.urls)):
        raise InputError("llama-swap would take ${ in its name or url for a macro.", "Change it.")
