"""Follows `docker run`, `docker exec` and Apptainer to the command inside the container."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sparkserve.core import secrets
from sparkserve.core.engine import Engine
from sparkserve.core.launch_rules import ImageStart
from sparkserve.engines import registry
from sparkserve.engines.installed import images, releases
from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.caveats import Caveat
from sparkserve.launchfiles.shell.invocation import Call, ContainerRun, Invocation, Reading

_SWITCH = re.compile(
    r"-[ditPqT]+|--(rm|detach|interactive|tty|init|privileged|read-only|publish-all|quiet|replace|no-healthcheck"
    r"|oom-kill-disable|sig-proxy|disable-content-trust|service-ports|no-deps|no-TTY|no-tty|use-aliases|build"
    r"|remove-orphans|quiet-pull)"
)
_SHORT = {"-e": "--env", "-v": "--volume", "-p": "--publish", "-w": "--workdir", "--net": "--network"}
_IMAGE_LIKE = re.compile(r"(?=[^=]*(vllm|sglang|llama.?cpp))\w[\w.-]*[/:][\w./:@-]+")
_VARIABLE_LINE = re.compile(r"""(?m)^[ \t]*+(?:export +)?(\w+) *= *(?:"((?:\\.|[^"\\\n])*+)"|'([^'\n]*+)'|(.*))""")
# An image sets its own search paths.
IMAGE_VARIABLES = {"HOME": "/root"} | {name: unknowns.mark_unknown(f"${name}") for name in ("PATH", "LD_LIBRARY_PATH")}
_APPTAINER_SHORT = {"-B": "--bind", "-H": "--home", "-o": "--overlay", "-S": "--scratch", "-W": "--workdir"}
_APPTAINER_VALUED = re.compile(
    r"--(bind|mount|env|env-file|home|overlay|scratch|workdir|pwd|cwd|no-mount|app|hostname|network|network-args|dns"
    r"|security|add-caps|drop-caps|cpus|memory|device)"
)
_APPTAINER_CLEAN = re.compile(r"--(cleanenv|containall|compat)|-[a-zA-Z]*[eC][a-zA-Z]*")
_APPTAINER_VARIABLE = re.compile(r"(?:APPTAINER|SINGULARITY)ENV_(\w+)")


def read_run(call: Call, reading: Reading, *, is_compose: bool = False) -> list[Invocation]:
    """Return the launches of a `docker run`, given the words after `run`.

    For Compose, a service stands in the place of the image.
    """
    options, rest, call = _split_options(call)
    if not rest:
        return []
    if is_compose:
        text = f"runs the Compose service {rest[0]}, whose image, variables and mounts were not read"
        call = call.add_caveat("missing variables", text)
    named = dict(options)
    env, call = _read_variables(options, call, reading)
    container = ContainerRun(None if is_compose else rest[0], dict(_list_mounts(options, call)), tuple(options))
    inside = enter(call, container, env, named.get("--workdir"))
    if not is_compose:
        reading.containers[named.get("--name", "")] = inside
    entrypoint = named.get("--entrypoint")
    return start_image(inside, None if entrypoint is None else entrypoint.split(), rest[1:], reading)


def read_exec(call: Call, reading: Reading) -> list[Invocation]:
    """Return the launches of a `docker exec`, given the words after `exec`."""
    options, rest, call = _split_options(call)
    env, call = _read_variables(options, call, reading)
    running = reading.containers.get(rest[0]) if rest else None
    container = running.container if running and running.container else ContainerRun(None)
    folder = dict(options).get("--workdir") or (running.folder if running else None)
    inside = enter(call, container, {**(running.env if running else {}), **env}, folder)
    return reading.start(replace(inside, words=tuple(rest[1:])), reading)


def read_apptainer(call: Call, reading: Reading) -> list[Invocation]:
    """Return the launches of an Apptainer `run` or `exec`.

    Unlike Docker's, its container has the caller's folder and, unless it is told otherwise, variables.
    """
    start = next((n for n, word in enumerate(call.words[:4]) if word in ("run", "exec")), None)
    if start is None:
        return []
    options, rest = _split_apptainer_options(call.words[start + 1 :])
    if not rest:
        return []
    is_clean = any(_APPTAINER_CLEAN.fullmatch(option) for option, _ in options)
    passed = {match[1]: value for name, value in call.env.items() if (match := _APPTAINER_VARIABLE.fullmatch(name))}
    kept = {name: value for name, value in call.env.items() if not is_clean and not _APPTAINER_VARIABLE.fullmatch(name)}
    env, call = _read_variables(options, call, reading)
    image = rest[0].removeprefix("docker://") if rest[0].startswith("docker://") else None  # a .sif is no image name
    network = () if {"--net", "-n"} & dict(options).keys() else (("--network", "host"),)
    container = ContainerRun(image, dict(_list_mounts(options, call)), network)
    inside = replace(
        call, env=kept | passed | env, inherited=IMAGE_VARIABLES if is_clean else call.inherited, container=container
    )
    command = rest[2:] if "instance" in call.words[:start] else rest[1:]  # an instance has a name
    return start_image(inside, () if call.words[start] == "exec" else None, command, reading)


def _split_apptainer_options(typed: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Return Apptainer's options as `docker run` spells them, and the words from the image on."""
    words, options = list(reversed(typed)), list[tuple[str, str]]()
    while words and words[-1].startswith("-"):
        name, equals, value = words.pop().partition("=")
        name = _APPTAINER_SHORT.get(name, name)
        if words and not equals and _APPTAINER_VALUED.fullmatch(name):
            value = words.pop()
        values = re.split(r",(?=\w+=)" if name == "--env" else ",", value) if name in ("--bind", "--env") else [value]
        options += [("--volume" if name == "--bind" else name, each) for each in values]
    return options, words[::-1]


def enter(call: Call, container: ContainerRun, env: Mapping[str, str], folder: str | None = None) -> Call:
    """Return the call as it is inside the container, with these variables and this folder."""
    return replace(call, env=env, inherited=IMAGE_VARIABLES, folder=folder or "/", container=container)


def start_image(
    inside: Call, entrypoint: Sequence[str] | None, command: Sequence[str], reading: Reading
) -> list[Invocation]:
    """Return the launches that an image starts with this entrypoint and command. None is the image's own entrypoint."""
    image = (inside.container and inside.container.image) or ""
    if entrypoint and entrypoint[0].startswith("-"):
        text = "has flags in the place of the program, and they were taken for arguments of the image's own"
        inside = inside.add_caveat("guess", text, "Kubernetes wants them under args, and Compose under command.")
        command, entrypoint = [*entrypoint, *command], None
    if start := find_start(image, command):
        inside = replace(inside, folder=start.folder) if inside.folder == "/" else inside
        if entrypoint is None:
            return _start_own_image(inside, start, command, reading)
    if not entrypoint and not command and guess_engine(image, ()):
        text = f"gives {image} no command, and what an image starts by itself is not read"
        reading.unread.append(Caveat(inside.place, "guess", text))
    found = reading.start(replace(inside, words=(*(entrypoint or ()), *command)), reading)
    if entrypoint is not None or not command:
        return found
    own = images.find_entrypoint(image)
    if found and own:
        text = f"starts a command of its own in {image}, whose entrypoint is already {' '.join(own)}"
        fix = "Give only the model and the flags, or set the entrypoint."
        return [replace(each, call=each.call.add_caveat("damage", text, fix)) for each in found]
    if found:
        return found
    own = own or images.guess_entrypoint(image)
    if not own and (own := _guess_launcher(image, command)):
        inside = inside.add_caveat("guess", f"has flags and no program, so its image was taken to run {' '.join(own)}")
    is_shell = command[0].rpartition("/")[2] in ("bash", "sh", "sleep", "tail", "python", "python3")
    if not own or is_shell:
        return []
    return reading.start(replace(inside, words=(*own, *(command[1:] if command[0] == own[-1] else command))), reading)


def find_start(image: str, command: Sequence[str]) -> ImageStart | None:
    """Return what an image does with a command, if it is the image of an engine whose launch rules say so."""
    rules = (engine.launch_rules for engine in registry.load_engines().values() if engine.launch_rules)
    return next(filter(None, (each.start_image(unknowns.show(image), command) for each in rules)), None)


def _start_own_image(inside: Call, start: ImageStart, command: Sequence[str], reading: Reading) -> list[Invocation]:
    """Return the launches of an image whose variables may be all that its server needs."""
    is_program = bool(command) and not command[0].startswith("-")
    if is_program and (found := reading.start(replace(inside, words=tuple(command)), reading)):
        text = "starts a command of its own in an image whose entrypoint is another"
        fix = "Give only the flags, or set the entrypoint."
        return [replace(each, call=each.call.add_caveat("damage", text, fix)) for each in found]
    return reading.start(replace(inside, words=start.words), reading)


def read_variable_file(name: str, call: Call, reading: Reading) -> tuple[dict[str, str], Call]:
    """Return the variables in a file of NAME=value lines, and the call with a caveat if the file is missing."""
    text = reading.read_file(reading.locate_file(name, call))
    if text is None:
        return {}, call.add_caveat("missing variables", f"reads {name}, which is not here, so what it sets is missing")
    return parse_variables(text), call


def parse_variables(text: str) -> dict[str, str]:
    found = {}
    for name, double, single, bare in _VARIABLE_LINE.findall(text):
        found[name] = double.replace('\\"', '"') or single or bare.partition(" #")[0].strip()
    return found


def guess_engine(name: str, command: Sequence[str]) -> Engine | None:
    """Guess the engine that an image or a user's program runs, from its name or the flags that it gets."""
    for engine in registry.list_production_engines():
        table = releases.load_newest_table(engine)
        own = [engine.flag_for(setting, table) for setting in ("context", "memory_fraction")]
        if engine.name in name.lower() or any(word.partition("=")[0] in own for word in command):
            return engine
    return None


def _guess_launcher(image: str, command: Sequence[str]) -> tuple[str, ...]:
    engine = guess_engine(image, command) if any(word.startswith("--") for word in command[:3]) else None
    return engine.launcher(None) if engine else ()


def _split_options(call: Call) -> tuple[list[tuple[str, str]], list[str], Call]:
    """Return Docker's options, the words from the image on, and the call with a caveat for any unknown options."""
    words, options = list(reversed(call.words)), []
    while words and (words[-1].startswith("-") or _stands_for_options(words)):
        name, equals, value = (word := words.pop()).partition("=")
        if not word.startswith("-"):
            if unknowns.drop_unset(word):
                call = call.add_caveat(
                    "missing variables", f"has the options {word}, which are not known without running it"
                )
        elif name[:2] in _SHORT and name[2:]:
            options.append((_SHORT[name[:2]], word[2:]))
        else:
            takes_next = words and not equals and not _SWITCH.fullmatch(name)
            options.append((_SHORT.get(name, name), words.pop() if takes_next else value))
    return options, words[::-1], call


def _stands_for_options(waiting: list[str]) -> bool:
    """Return True if the next word is an unknown value that holds options, since an image comes after it."""
    return unknowns.is_stand_in(waiting[-1]) and any(map(_IMAGE_LIKE.fullmatch, waiting[-200:]))


def _read_variables(options: list[tuple[str, str]], call: Call, reading: Reading) -> tuple[dict[str, str], Call]:
    env: dict[str, str] = {}
    for name in (value for option, value in options if option == "--env-file"):
        found, call = read_variable_file(name, call, reading)
        env |= found
    for name, equals, value in (value.partition("=") for option, value in options if option == "--env"):
        if equals or name in call.env:
            env[name] = value if equals else call.env[name]
        elif secrets.is_secret_variable(name):  # it comes from the caller's shell
            env.setdefault(name, unknowns.mark_unset(f"${name}"))
    return env, call


def _list_mounts(options: list[tuple[str, str]], call: Call) -> Iterable[tuple[str, str]]:
    for option, value in options:
        if option == "--volume" and ":" in value:
            source, target = value.split(":")[:2]
        elif option == "--mount":
            keys = dict(part.partition("=")[::2] for part in next(csv.reader([" ".join(value.splitlines())]), []))
            source = keys.get("source") or keys.get("src") or "?"
            target = keys.get("target") or keys.get("dst") or keys.get("destination") or "?"
        else:
            continue
        yield target, str(Path(call.folder, source)) if source.startswith(".") else source
