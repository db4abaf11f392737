"""Turns a plan into the Server that an emitter receives."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sparkserve.checkpoint import files
from sparkserve.core.command import Site
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Decision, Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import size
from sparkserve.emit import key_variables, preamble, quoting, up_command
from sparkserve.emit.job import Server, Variable
from sparkserve.engines.installed import images
from sparkserve.placement import containers, environment, keys, nodes, sites

PORT = "\0"  # stands for the port where the target chooses it; no user's word can hold it
HEAD_VARIABLE = "SPARKSERVE_HEAD"
_HEAD = "\0\0"  # likewise, for the first node's address
_Secrets = dict[tuple[str, str], str]  # the variable, by the flag as typed and its value
_MOST_SEQUENCES = 256
_LONGEST_VALUE = 40
_HOST = re.compile(r"[\w.:-]+", re.ASCII)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def build_server(planned: PlannedModel, site: Site, tool: str, *, guard: bool, exported: str | None) -> Server:
    """Return the Server for one model on one node.

    `exported` names the variable from which the server is to take a key, unless its plan has one.
    """
    plan, options, slug = planned.plan, planned.options, sites.make_slug(planned.name)
    if not _HOST.fullmatch(site.host):
        raise InputError(f"{site.host!r} is not an address.", "Give --host one such as 127.0.0.1.")
    link = [name for name in nodes.list_link_variables(plan) if site.head and name not in plan.env]
    if site.head:
        slug, site = f"{slug}-node{site.rank}", replace(site, head=_HEAD)
    secrets = _name_secrets(plan)
    container, stop_argv, path = None, tuple[str, ...](), tuple[str, ...]()
    if guard:
        command = key_variables.require(up_command.build_up_command(planned, site, tool), exported)
        argv, env = command.argv, environment.list_shell_variables(plan) | dict(command.env)
    elif options.image:
        command = key_variables.add_key(containers.build_engine_command(plan, site), planned, site, exported)
        container = containers.build_container(command, plan, site, options.image, f"sparkserve-{slug}")
        container = replace(container, passed=(*container.passed, *secrets.values(), *link))
        argv, env, stop_argv = containers.build_run_argv(container, tool), {}, (tool, "stop", container.name)
    else:
        command = plan.facts.engine.command(sites.drop_host_and_port(plan), site)
        command = key_variables.add_key(command, planned, site, exported)
        argv, env, path = (
            command.argv,
            environment.list_shell_variables(plan) | dict(command.env),
            environment.list_path_folders(plan),
        )
    if any(_HEAD in word for word in argv):
        link.append(HEAD_VARIABLE)
    is_open = plan.facts.engine.traits.keys.has_open_cors and not (exported or key_variables.has_own_key(plan))

    def fill(words: Sequence[str]) -> tuple[str, ...]:
        words, hidden = _insert_variables(words, secrets), (*command.secret_env, *secrets.values())
        return words if guard else preamble.add_preamble(words, hidden, refuses_pages=is_open and not site.rank)

    heading = [f"Node {site.rank} of {nodes.count_nodes(plan)}."] if site.head else []
    made = Server(
        name=planned.name,
        slug=slug,
        served_name=planned.name if guard and site.served_name == plan.facts.checkpoint.name else site.served_name,
        argv=fill(argv),
        env=env,
        url="" if site.rank else _insert_variables([sites.build_url(plan, site)], {})[0],
        start_seconds=environment.choose_start_timeout(plan),
        stop_seconds=containers.STOP_SECONDS + 30,
        sequences=plan.effective.sequences or _MOST_SEQUENCES,
        notes=(
            *heading,
            *_explain_plan(plan, options.image),
        ),
        path=path,
        secrets=(*command.secret_env, *secrets.values(), *link),
        stop_argv=stop_argv,
        ttl=options.ttl,
        aliases=options.aliases,
        resident=options.resident,
        supervised=guard,
        container=container and replace(container, command=fill(container.command)),
    )
    texts = [*made.argv, *made.env.values(), *made.path]
    quoting.refuse_matches(texts, _NOT_TEXT, made, "it is not UTF-8 text", "Rename it, or write it in UTF-8.")
    return made


def find_remaining_steps(
    planned: PlannedModel, made: Sequence[Server], host: str, *, guard: bool, exported: str | None
) -> Iterator[Finding]:
    """Yield what must still be done before the output will run. `made` has a server for each node."""
    plan, facts = planned.plan, planned.plan.facts
    for snapshot in plan.snapshots:
        if not guard and files.list_missing(snapshot):
            fix = f"Before the first start, run: sparkserve pull {snapshot.exact_name}"
            yield Finding("warning", "not-downloaded", f"{snapshot.label} is not downloaded yet.", fix)
    if not facts.release.install:
        fix = f"Put it on PATH, or run: {facts.install_command}"
        yield Finding("warning", "no-engine", f"{facts.engine_label} is not installed here.", fix)
    for flag, path in environment.list_named_files(plan):
        if not path.is_absolute():
            message = f"{flag} {path} is relative, and the output may run in another folder."
            yield Finding("warning", "relative-path", message, "Give the full path.")
    if exported or key_variables.has_own_key(plan):
        yield from keys.check_routes(plan, host)
    else:
        yield from keys.check_address(planned.name, host, key_variables.FIX)
    needed = dict.fromkeys(name for server in made for name in server.secrets)
    link = [name for name in needed if name in (HEAD_VARIABLE, *nodes.list_link_variables(plan))]
    if secrets := [name for name in needed if name not in link]:
        message = f"Secrets are left out. {planned.name} needs {' and '.join(secrets)} set when it starts."
        yield Finding("note", "secrets", message)
    if link:
        fix = f"Set {HEAD_VARIABLE} to node 0's address on the link between the nodes, and the rest to each one's own."
        yield Finding("note", "per-node", f"Each node needs {', '.join(link)} set when it starts.", fix)


def _name_secrets(plan: Plan) -> _Secrets:
    """Return a variable's name for each secret that the engine takes only as an argument."""
    names: _Secrets = {}
    for argument in plan.given.arguments:
        if argument.words and plan.facts.engine.conceal([], [argument], {}).secret_words:
            stem = re.sub(r"\W+", "_", f"{plan.facts.engine.name}{argument.flag}").upper()
            for value in argument.values:
                taken = sum(name.startswith(stem) for name in names.values())
                names.setdefault((argument.words[0].partition("=")[0], value), f"{stem}_{taken + 1}" if taken else stem)
    return names


def _insert_variables(argv: Sequence[str], secrets: _Secrets) -> tuple[str, ...]:
    """Return the words with each secret, the port and the first node's address replaced by a variable."""
    found: list[str] = []
    flag = ""
    for word in argv:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            if equals and (flag, value) in secrets:
                found, word = [*found, flag], value
        if (flag, word) in secrets:
            word = Variable(f"${{{secrets[flag, word]}}}")
        elif word.startswith(_HEAD):
            word = Variable(word.replace(_HEAD, f"${{{HEAD_VARIABLE}}}"))
        elif re.fullmatch(rf"[\w.:/\[\]-]*{PORT}(:\d+)?", word, re.ASCII):
            word = Variable(word.replace(PORT, "${PORT}"))
        found.append(word)
    return tuple(found)


def _explain_plan(plan: Plan, image: str | None) -> Iterator[str]:
    """Yield the comment lines that explain a plan: the model, the verdict and the reason for each choice."""
    facts, memory, snapshot = plan.facts, plan.memory, plan.facts.checkpoint.snapshot
    model = snapshot.exact_name if snapshot.repo else snapshot.name
    release = images.read_tagged_version(image or "") or facts.release.version
    yield f"{model} on {facts.machine.name} with {facts.engine.title} {release}"
    held = f"{memory.max_concurrency:.1f} requests of {plan.effective.context:,} tokens"
    yield f"Verdict: {plan.verdict}. It takes {size(memory.used_bytes)} and holds {held}."
    reasons: dict[str, list[str]] = {}
    for decision in plan.decisions:
        if decision.setting != "engine":  # how the engine was found depends on the shell
            reasons.setdefault(decision.why, []).append(_name_decision(decision))
    yield from (f"{', '.join(settings)}: {why}" for why, settings in reasons.items())


def _name_decision(decision: Decision) -> str:
    """Return a decision's setting and value.

    A path, a table or a long text is left out, since the command itself shows it better.
    """
    value = decision.value
    if value is None or isinstance(value, bool):
        value = "on" if value else "off"
    is_short = isinstance(value, str | int | float) and len(str(value)) <= _LONGEST_VALUE and "/" not in str(value)
    return f"{decision.setting} {value}" if is_short else decision.setting
