"""The `check` command: reviews each server that a typed command or a launch file starts."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.catalog import profiles
from sparkserve.checkpoint import reference
from sparkserve.core import secrets
from sparkserve.core.command import Command
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import VERDICTS, Facts, Plan
from sparkserve.core.planned import IDLE
from sparkserve.core.project import Project
from sparkserve.core.settings import Given
from sparkserve.engines.installed import images, releases
from sparkserve.launchfiles import check_unknowns, named_builds, reading
from sparkserve.launchfiles.formats import own_commands
from sparkserve.launchfiles.formats.source import Source
from sparkserve.launchfiles.launch import ParsedLaunch, find_version, list_obstacles, name_snapshot, parse_launch
from sparkserve.launchfiles.shell import caveats, unknowns
from sparkserve.launchfiles.shell.invocation import Call, Invocation, Reading
from sparkserve.placement import sites
from sparkserve.reporting import reports
from sparkserve.resolve import drafts, engines, gather, lineup, machines
from sparkserve.resolve.snapshots import unpinned

_PATH = re.compile(r"[./][^\n{]*|[\w/-]+\.(jinja|py|json|pem)")
_MOST_FAILURES = 8


@dataclass(frozen=True)
class Checked:
    """One server's review: the plan of its command as typed, and the corrected plan and command."""

    typed: Plan
    corrected: Plan
    command: Command  # the corrected one
    name: str = ""
    is_mended: bool = False  # the file has damage, so the command is the one that its author meant


def check_command(words: Sequence[str], options: Options) -> Checked:
    """Review a command or a launch file, and return the review of its worst server."""
    return choose_worst(check_servers(words, options))


def report_check(checked: Checked) -> reports.CheckReport:
    """Return the JSON report of a review."""
    return reports.CheckReport(
        **reports.list_fields(checked.typed, checked.command), corrected_verdict=checked.corrected.verdict
    )


def choose_worst(servers: Sequence[Checked]) -> Checked:
    """Return the server with the worst verdict, the last one if several share it."""
    return max(reversed(servers), key=lambda server: VERDICTS.index(server.typed.verdict))


def check_servers(words: Sequence[str], options: Options) -> list[Checked]:
    """Review each server that a command or a launch file starts.

    A server that cannot be judged becomes a warning on the others, or the error if there are none.
    """
    file = _read_input(words, options.project.folder)
    others = [source for source in file.sources if not source.invocation]
    if len(others) == len(file.sources):
        reasons = [f"{f'{each.name}: ' if each.name else ''}{reason}" for each in others for reason in each.lost]
        message = file.redact(" ".join(["No engine's command was found.", *reasons]))
        raise InputError(message, reading.FORMATS, code="no-command")
    chosen = [file.pick_source(options.name)] if options.name else file.sources
    servers, failures = [], []
    for source, found in ((source, source.invocation) for source in chosen if source.invocation):
        name = file.redact(reading.list_names(source)[0])
        try:
            with file.redact_errors():
                servers.append(replace(_check_launch(found, replace(options, name=None), file.reading), name=name))
        except SparkserveError as error:
            failures.append((name, error))
    if not servers:
        first = failures[0][1]
        others_too = [f"{name} was not judged either. {error.message}" for name, error in failures[1:_MOST_FAILURES]]
        raise _extend_error(first, others_too)
    notes = [error.finding(f"{name} was not judged. ", "warning") for name, error in failures]
    notes += [] if options.name else _describe_others(len(servers), others)
    return [_add_findings(server, notes, file) for server in servers]


def _extend_error(error: SparkserveError, lines: Iterable[str]) -> SparkserveError:
    error.message = "\n".join([error.message, *lines])
    error.args = (error.message,)
    return error


def _read_input(words: Sequence[str], folder: Path) -> reading.LaunchFile:
    """Read the arguments of `check` as a command's words, a file's path, or a command in one string."""
    call = Call((), {}, {**os.environ, "HOME": str(Path.home()), "PWD": str(folder)}, str(folder))
    if len(words) != 1:
        return reading.read_words(words, call)
    if os.path.exists(words[0]) or not re.search(r"\s", words[0]):
        return reading.read_file(Path(words[0]), call.inherited, folder)
    return reading.read_text(words[0].replace("\r\n", "\n"), folder / "the command", call)


def _describe_others(count: int, others: Sequence[Source]) -> Iterator[Finding]:
    """Yield findings that the file has several engine commands, or services that were not judged."""
    if count > 1:
        message = f"There are {count} engine commands, and each is judged as if it ran alone."
        yield Finding("note", "several-commands", message, "Pick one with --name.")
    yield from (
        Finding("warning", "not-judged", f"{each.name} was not judged. {' '.join(each.lost)}")
        for each in others
        if each.lost
    )
    if names := [each.name for each in others if each.name and not each.lost]:
        yield Finding("note", "not-judged", f"No engine's command was found in {', '.join(names[:20])}.")


def _add_findings(server: Checked, findings: Sequence[Finding], file: reading.LaunchFile) -> Checked:
    """Return the review with these findings added, and with every secret of the whole file hidden."""
    command, known = server.command, file.reading.secrets
    hidden = {name: value for name, value in command.env.items() if secrets.holds_secret(value, known)}
    values = (word.partition("=")[2] if word.startswith("-") else word for word in command.argv[2:])
    command = Command(
        command.argv,
        {name: value for name, value in command.env.items() if name not in hidden},
        {**command.secret_env, **hidden},
        command.secret_words | {value for value in values if secrets.holds_secret(value, known)},
    )
    typed = replace(server.typed, findings=sort_findings(map(file.redact_finding, [*server.typed.findings, *findings])))
    return replace(server, typed=typed, command=command)


def _check_launch(found: Invocation, options: Options, shared: Reading) -> Checked:
    """Review one engine command against the machine and the engine's release."""
    if not found.engine:
        return _check_own_command(found, options)
    notes = list(_check_obstacles(found))
    machine = machines.describe_machine(options)
    engine, release = choice = _choose_release(found.engine, found, options, machine)
    launch = parse_launch(engine, found.call, release.table, shared)
    launch = named_builds.settle_model(launch, is_offline=unpinned.is_offline(options))
    model, given = launch.find_model(), check_unknowns.read_given(launch, release.table)
    damage = list(caveats.list_findings(each for each in launch.call.caveats if each.kind == "damage"))
    is_ray_cluster = _needs_ray_cluster(engine, given, machine) and not found.is_spread and not options.nodes
    try:
        facts = _collect_facts(launch, given, found.is_spread or is_ray_cluster, machine, choice, options)
    except SparkserveError as error:  # the damage should not come to light only after a long download
        raise _extend_error(error, (f"{each.message} {each.fix}" for each in damage)) from None
    if is_ray_cluster:
        message = f"Each machine has one GPU, so this is judged for a Ray cluster of {given.settings.gpus}."
        notes.append(Finding("warning", "assumed-cluster", message, "Start Ray on each machine first."))
    notes += caveats.list_findings(launch.call.caveats)
    notes += _check_release(found, facts, options)
    if not machine.gpus and not options.hardware:
        message = "No NVIDIA GPU is visible, so this is judged for the CPU."
        notes.append(Finding("warning", "no-gpu", message, "Name the machine that it is for with --hardware."))
    notes += _check_pin_and_host(launch, given, model, facts.checkpoint.snapshot.commit)
    notes += _check_files(launch)
    result, unresolved = check_unknowns.review_launch(launch, facts, given)
    notes += unresolved
    typed = replace(result.typed, findings=sort_findings([*result.typed.findings, *notes]))
    corrected = result.corrected.given
    command = engine.conceal([*map(unknowns.show, found.launcher)], corrected.arguments, corrected.env)
    return Checked(typed, result.corrected, command, is_mended=bool(damage))


def _check_obstacles(found: Invocation) -> Iterator[Finding]:
    """Yield a warning for each doubt about the kind of server, or raise InputError if it cannot be judged at all."""
    for obstacle in list_obstacles(found):
        if not obstacle.can_be_judged:
            raise InputError(
                f"sparkserve has no plan for it, since {obstacle.reason}.", obstacle.fix, code="not-judged"
            )
        message = f"This is judged for a CUDA or CPU build, though {obstacle.reason}."
        yield Finding("warning", "other-backend", message, "Compare the memory with what its log shows.")


def _check_release(found: Invocation, facts: Facts, options: Options) -> Iterator[Finding]:
    """Yield a note if the release that was judged may not be the one that the command starts."""
    install, program = facts.release.install, found.launcher[0]
    if options.engine_version or options.engine_path or find_version(found.call.container):
        return
    if facts.engine.packaging and "/" in program and not found.call.container:
        if not install or os.path.realpath(program) != os.path.realpath(install.executable):
            message = f"{program} was not run to learn its flags, so this is judged for {facts.engine_label}."
            yield Finding("note", "assumed-release", message, "To ask it, give it as --engine-path.")
    elif not install:
        message = f"The engine's release is not known, so this is judged for {facts.engine_label}."
        yield Finding("note", "assumed-release", message, "Give --engine-version for another.")


def _needs_ray_cluster(engine: Engine, given: Given, machine: Machine) -> bool:
    is_ray = given.value(engine.traits.flags.executor or "?") == "ray"
    return is_ray and machine.unified and given.settings.gpus > 1 and not given.settings.nodes


def _check_own_command(found: Invocation, options: Options) -> Checked:
    """Review a `sparkserve up` command by planning it, as `up` does at each start."""
    model, values, _ = own_commands.read_options(found)
    overrides = replace(Options.parse(values, options.project), **options.given)
    (planned,) = lineup.plan_models([model], overrides, IDLE)
    return Checked(planned.plan, planned.plan, sites.build_commands([planned])[0])


def _collect_facts(
    launch: ParsedLaunch, given: Given, is_spread: bool, machine: Machine, choice: engines.Choice, options: Options
) -> Facts:
    rulebook, settings = profiles.load_rulebook(), given.settings
    model = _locate_model(
        launch, launch.find_model(), given.value(launch.engine.traits.flags.revision), options.project
    )
    checkpoint = unpinned.load_checkpoint(model, options, rulebook)
    nodes = settings.nodes or options.nodes or (settings.gpus if is_spread and machine.unified else 1)
    machine = machine.using(options.gpus or (1 if machine.unified else max(settings.gpus // nodes, 1)))
    if nodes > 1 and not settings.nodes:  # as under Ray, the command does not say that its GPUs are on several machines
        machine = replace(machine, gpus=machine.gpus * min(nodes, 64))
    facts = gather.collect_facts(checkpoint, machine, choice, rulebook, options.project)
    if not settings.draft_model:
        return facts
    draft = _locate_model(launch, settings.draft_model, drafts.get_revision(given), options.project)
    try:
        return replace(facts, draft=unpinned.load_checkpoint(draft, options, rulebook))
    except SparkserveError as error:
        raise _extend_error(error, ["It is the command's draft model."]) from None


def _choose_release(engine: Engine, found: Invocation, options: Options, machine: Machine) -> engines.Choice:
    if (container := found.call.container) and not options.engine_path:
        version = options.engine_version or find_version(container)
        release = releases.describe_version(engine, version or releases.choose_default(engine, machine))
        is_official = bool(images.read_tagged_version(container.image or ""))  # others may hold other kernels
        return engine, replace(release, build_known=release.build_known and is_official)
    executable = found.launcher[0]
    options = replace(options, engine=engine.name)
    is_readable = "/" in executable and os.path.exists(executable) and not engine.packaging  # or it would be run
    if is_readable and not options.engine_version and not options.engine_path:
        with contextlib.suppress(InputError):
            return engines.list_choices(replace(options, engine_path=Path(executable)), machine)[0]
    return engines.list_choices(options, machine)[0]


def _locate_model(launch: ParsedLaunch, text: str, revision: object, project: Project) -> str:
    """Return the folder or `repo@revision` that a command names as a model.

    A snapshot in another machine's cache stands for its repo.
    """
    model = launch.locate_path(text)
    if not os.path.isdir(project.folder / model) and (snapshot := name_snapshot(model)):
        return snapshot
    model = unknowns.show(model)
    return f"{model}@{revision}" if revision and not isinstance(reference.parse(model, project.folder), Path) else model


def _check_pin_and_host(launch: ParsedLaunch, given: Given, model: str, commit: str | None) -> Iterator[Finding]:
    """Yield findings for a model that is not pinned, and for a server that listens on every interface."""
    traits, call = launch.engine.traits, launch.call
    is_pinned = reference.is_commit(given.value(traits.flags.revision) or model.partition("@")[2])
    if commit and not is_pinned and not name_snapshot(model):
        message = f"{model} is not pinned, so its publisher can change what this command loads."
        ours = f"{launch.engine.title} cannot pin it. This does: sparkserve up {model}@{commit}"
        yield Finding(
            "warning", "unpinned", message, f"Add {traits.flags.revision} {commit}." if traits.flags.revision else ours
        )
    host = given.value(traits.flags.host) or traits.default_host
    if host in ("0.0.0.0", "::") and not call.container:
        fix = f"Use {traits.flags.host} 127.0.0.1 unless other machines should reach it."
        yield Finding("note", "open-to-network", "The server listens on every network interface.", fix)


def _check_files(launch: ParsedLaunch) -> Iterator[Finding]:
    """Yield a warning for each file that a flag names and that is not on this machine."""
    flags, rules = launch.engine.traits.flags, launch.engine.launch_rules
    for argument in (each for each in launch.arguments if each not in launch.filed):
        if not re.search(flags.takes_file, argument.flag) or argument.flag == flags.config_file:
            continue
        named = rules.split_paths(argument)[::2] if rules else filter(_PATH.fullmatch, [argument.value])
        for path in filter(None, map(launch.locate_on_host, named)):
            if not os.path.exists(path) and path not in launch.reading.written:
                message = f"{argument.flag} names {path}, which is not on this machine."
                yield Finding("warning", "missing-file", message, "Put it there before the start, or correct the path.")
