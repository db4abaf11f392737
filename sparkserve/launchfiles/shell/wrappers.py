"""Sees through the programs that only start another: sudo, uv run, bash -c, tmux, docker and their like."""

import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from sparkserve.core.table import plain
from sparkserve.engines import registry
from sparkserve.launchfiles.shell import containers, unknowns
from sparkserve.launchfiles.shell.bash import interpreter
from sparkserve.launchfiles.shell.caveats import Caveat, Place
from sparkserve.launchfiles.shell.invocation import Call, ContainerRun, Invocation, Reading, require_shallow
from sparkserve.placement import pages

Wrapper = Callable[[Call, Reading], list[Invocation]]
# Programs that take their own options first, and then a command to run.
_PREFIXES = frozenset(
    "exec command env sudo doas nohup setsid time timeout nice ionice stdbuf unbuffer numactl taskset chrt prlimit "  # noqa: SIM905
    "flock tini dumb-init gosu runuser systemd-run srun uv uvx conda mamba micromamba poetry pixi pipx nsys "
    "screen --".split()
)
# Wrappers that change how or where the engine runs, so `import` reports them as lost.
_REPORTED_WRAPPERS = frozenset(
    "sudo doas gosu runuser su sg timeout nice ionice numactl taskset chrt prlimit flock systemd-run srun nsys ssh "  # noqa: SIM905
    "uv uvx conda mamba micromamba poetry pixi pipx apptainer singularity".split()
)
# Programs whose arguments only look like a command.
_NO_COMMAND = frozenset("echo printf grep egrep pgrep pkill kill logger man cat tee sed awk git pip which type".split())  # noqa: SIM905
_SHELLS = ("sh", "bash", "zsh", "dash")
_SETTING = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
_VARIABLE_OPTIONS = ("-e", "-E", "--env", "--setenv", "--export")  # of tmux, systemd-run and srun
_PYTHON = re.compile(r"python[\d.]*")
_SHEBANG = re.compile(r"#!.*\b(ba|z|da)?sh\b")
_OWN_COMMANDS = ("up", "serve")


def find_launches(call: Call, reading: Reading) -> list[Invocation]:
    """Return the engine commands that a call starts, directly or through wrappers."""
    reading.depth += 1
    require_shallow(reading.depth)
    found = _search_words(call, reading)
    reading.depth -= 1
    return found


def _search_words(call: Call, reading: Reading) -> list[Invocation]:
    """Return the launches found by trying each word as the start of a command.

    `unknown_program` is the first program that we do not know.
    """
    env, unknown_program, prefix = dict(call.env), None, ""
    for position, word in enumerate(call.words[:200]):
        reading.spend()
        program = word.rpartition("/")[2]
        env = _apply_word(env, word, call.words[position - 1] if position else "", prefix)
        if _SETTING.fullmatch(word):
            continue
        call = replace(call, wrappers=(*call.wrappers, program)) if program in _REPORTED_WRAPPERS else call
        inner = replace(call, words=call.words[position:], env=env)
        if unknown_program:
            if not any(word.startswith("-") or "/" in word for word in inner.words):  # a sentence, not a command
                break
            inner = inner.add_caveat("guess", f"starts it through {unknown_program}, which was taken to change nothing")
        if launch := _recognise_launch(inner) or _recognise_python_script(inner):
            return [launch]
        if (wrapper := _choose_wrapper(program)) and (found := wrapper(inner, reading)):
            return found
        is_program = not position or prefix
        if is_program and "/" in word and (found := _follow_script(word, inner.words[1:], inner, reading)):
            return found
        if program in _NO_COMMAND or wrapper:
            return []
        prefix = program if program in _PREFIXES else prefix
        if not prefix and not unknown_program:
            unknown_program = word
    _note_other_program(call, unknown_program, reading)
    return []


def _apply_word(env: dict[str, str], word: str, before: str, prefix: str) -> dict[str, str]:
    """Return the variables as they are after one word of a wrapper.

    NAME=value may also be an option's value, as in `ssh -o A=b`.
    """
    if prefix == "env" and word in ("-i", "--ignore-environment"):
        return {}
    if prefix == "env" and before == "-u":
        return {name: value for name, value in env.items() if name != word}
    option, _, value = word.partition("=")
    if option in _VARIABLE_OPTIONS:
        before, word = option, value
    is_option = before.startswith("-") and "=" not in before and before not in ("--", *_VARIABLE_OPTIONS)
    if is_option and prefix not in ("env", "sudo"):
        return env
    settings = map(_SETTING.fullmatch, word.split(",") if before == "--export" else [word])
    return env | {each[1]: each[2] for each in settings if each}


def _note_other_program(call: Call, unknown_program: str | None, reading: Reading) -> None:
    """Note an unknown program or a Python script that may hold the launch, in case none is found."""
    has_flags = any(word.startswith("--") for word in call.words)
    has_python = any(_PYTHON.fullmatch(word.rpartition("/")[2]) for word in call.words)
    script = next((word for word in call.words if word.endswith(".py")), None) if has_python else None
    if unknown_program and unknowns.is_stand_in(unknown_program) and has_flags:
        text = f"starts {unknown_program}, which is not known without running it"
    elif script and containers.guess_engine(f"{script} {call.folder}", call.words):
        text = f"starts {script}, and Python is not read"
    else:
        return
    reading.unread.append(Caveat(call.place, "guess", text))


def _recognise_launch(call: Call) -> Invocation | None:
    words = call.words
    if not unknowns.is_known(words[0].rpartition("/")[2]):
        words = (_guess_program(words), *words[1:])
    for engine in registry.load_engines().values():
        if length := engine.recognise(words):
            return Invocation(engine, words[:length], replace(call, words=words[length:]))
    if words[0].rpartition("/")[2] == "sparkserve" and words[1:] and words[1] in _OWN_COMMANDS:
        return Invocation(None, words[:2], replace(call, words=words[2:]))
    return None


def _recognise_python_script(call: Call) -> Invocation | None:
    """Return the launch in `python3 /usr/local/bin/vllm serve`, where Python runs the engine's script or our guard."""
    words = call.words[1:]
    if not (words and _PYTHON.fullmatch(call.words[0].rpartition("/")[2])):
        return None
    return _recognise_launch(replace(call, words=words[pages.count_guard_words(words) :]))


def _guess_program(words: Sequence[str]) -> str:
    """Guess a program whose name is not known, as in `$PYTHON -m MODULE` or `$VLLM_BIN serve MODEL`."""
    shown = plain(unknowns.show(words[0]))
    if own := [
        each.program for each in registry.load_engines().values() if each.launch_rules and plain(each.program) in shown
    ]:
        return own[0]
    if "-m" in words[1:4]:
        return "python3"
    return next((name for name in registry.load_engines() if name in unknowns.show(words[0]).lower()), words[0])


def _choose_wrapper(program: str) -> Wrapper | None:
    if program in ("docker", "podman", "nerdctl", "kubectl", "docker-compose", "podman-compose"):
        return _read_docker
    if program in ("apptainer", "singularity"):
        return containers.read_apptainer
    if program in _SHELLS:
        return _read_shell
    if program in ("tmux", "ssh", "su", "sg", "script", "pm2"):
        return _read_quoted_command
    return _read_cluster_launcher if program == "launch-cluster.sh" else None


def _read_docker(call: Call, reading: Reading) -> list[Invocation]:
    """Return the launches of a `run`, `create` or `exec` by Docker, Podman or the like."""
    is_compose = any(word.endswith("compose") for word in call.words[:2])
    if is_compose and "up" in call.words:
        files = [name for option, name in itertools.pairwise(call.words) if option in ("-f", "--file")]
        text = f"leaves the launch to Compose, so give {' or '.join(files) or 'the Compose file'} instead"
        reading.unread.append(Caveat(call.place, "guess", text))
        return []
    for position, word in enumerate(call.words[: 12 if is_compose else 4]):
        if word in ("run", "create", "exec"):
            inner = replace(call, words=call.words[position + 1 :])
            if word == "exec":
                return containers.read_exec(inner, reading)
            return containers.read_run(inner, reading, is_compose=is_compose)
    return []


def _read_shell(call: Call, reading: Reading) -> list[Invocation]:
    """Return the launches of a shell that is given a script by -c, as a file, or on its input."""
    words, options = list(call.words[1:]), ""
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if not option.startswith("--"):
            options += option
        if option.endswith("o"):  # it takes a name, as in -o pipefail
            words = words[1:]
    if "c" in options and words:
        return _run_inline(words[0], call, reading, words[1:])
    if words and "s" not in options:
        return _follow_script(words[0], words[1:], call, reading, is_script=True)
    if not call.stdin:
        return []
    return _run_inline(call.stdin, replace(call, place=call.place.below(1)), reading, ["bash", *words])


def _run_inline(text: str, call: Call, reading: Reading, arguments: Sequence[str] = ()) -> list[Invocation]:
    script, *rest = arguments or ["bash"]
    return interpreter.run_script(text, replace(call, stdin=None), reading, script, rest)


def _follow_script(
    name: str, arguments: Sequence[str], call: Call, reading: Reading, *, is_script: bool = False
) -> list[Invocation]:
    """Read the script file that a call starts, and return its launches."""
    is_script = is_script or name.endswith(".sh")
    if (not is_script and name != call.words[0]) or name.startswith(("/usr/bin/", "/bin/")):
        return []
    path = reading.locate_file(name, call)
    text = reading.read_file(path)
    if text is None and is_script and (copy := _find_copy(name, reading)):
        call = call.add_caveat("guess", f"starts {name}, which is not here, so {copy} was read in its place")
        path, text = copy, reading.read_file(copy)
    if text is None and is_script:
        reading.unread.append(Caveat(call.place, "guess", f"starts {name}, which is not here"))
    if text is None or not (is_script or _SHEBANG.match(text)) or reading.depth > 30:  # it may start itself
        return []
    inner = replace(call, place=Place(Path(path).name), stdin=None)
    return interpreter.run_script(text, inner, reading, name if call.container else path, arguments)


def _find_copy(name: str, reading: Reading) -> str | None:
    """Return the path of a script's source beside the launch file, which names it by where it is installed."""
    parts = Path(name).parts[1:]
    places = (str(reading.home.joinpath(*parts[-count:])) for count in (2, 1) if len(parts) >= count)
    return next(filter(os.path.isfile, places), None)


def _read_quoted_command(call: Call, reading: Reading) -> list[Invocation]:
    """Return the launches of tmux, ssh, su and the like, whose command is one quoted word or their last words."""
    scripts = [word for word in call.words[1:] if " " in word.strip()]
    if "send-keys" in call.words or "send" in call.words:  # earlier keys went to the same shell
        reading.typed += [word for word in call.words[1:] if word in scripts or "=" in word]
        found = _run_inline("\n".join(reading.typed), call, reading)
        reading.typed = [] if found else reading.typed
        return found
    found = [launch for script in scripts for launch in _run_inline(script, call, reading)]
    return found or find_launches(replace(call, words=("exec", *call.words[1:])), reading)


def _read_cluster_launcher(call: Call, reading: Reading) -> list[Invocation]:
    """Return the launches of eugr's launch-cluster.sh, which runs the words after `exec` on each Spark."""
    cut = call.words.index("exec") if "exec" in call.words else len(call.words)
    pairs = list(zip(call.words[:cut], call.words[1:cut], strict=False))
    env = dict(value.partition("=")[::2] for option, value in pairs if option in ("-e", "--env"))
    mods = tuple(pair for pair in pairs if pair[0] == "--apply-mod")
    inside = containers.enter(
        call, ContainerRun(dict(pairs).get("-t", "vllm-node"), options=(*mods, ("--network", "host"))), env
    )
    command = call.words[cut + 1 :]
    if len(command) == 1:
        found = _run_inline(command[0], inside, reading)
    else:
        found = find_launches(replace(inside, words=command), reading)
    return [replace(each, is_spread="--solo" not in call.words[:cut]) for each in found]
