"""What a user may say about a model. Each option is declared here, once.

The command line, the schema of sparkserve.toml and the words of `emit --guard` all follow from these declarations.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self, get_args

from msgspec import Struct

from sparkserve.core.checkpoint import TASKS, Task
from sparkserve.core.errors import InputError, suggest
from sparkserve.core.project import Project
from sparkserve.core.units import parse_size, parse_tokens

DRAFT_METHODS = ("mtp", "ngram", "ngram_gpu", "suffix", "off")  # the values of `draft` that name no model
Workload = Literal["chat", "code", "batch"]
Form = Literal["text", "path", "number", "size", "switch", "names", "words", "variables", "named paths"]
Group = Literal[
    "planner", "server", "engine", "machine", "spread", "offline", "guard", "swapping", "env", "args", "hosts"
]
_EMPTY: dict[Form, Callable[[], Any]] = {
    "switch": bool,
    "names": tuple,
    "words": tuple,
    "variables": dict,
    "named paths": dict,
}


class Declaration(Struct, frozen=True):
    """How one option is spelled, explained and parsed."""

    group: Group  # a command takes whole groups
    form: Form  # a `path` is text that may name a file or a folder
    metavar: str
    help: str
    read: Callable[[Any], Any]  # from the value as people write it
    flag: str = ""  # where it is not the option's name with dashes
    per_model: bool = False  # several models cannot share it, so [defaults] does not take it
    guarded: bool = True  # `emit --guard` passes it on to `up`


def _declare(
    group: Group, form: Form, metavar: str, text: str, read: Callable[[Any], Any] = lambda value: value, **more: Any
) -> Any:
    metadata = {"declaration": Declaration(group, form, metavar, text, read, **more)}
    return field(default_factory=_EMPTY.get(form, lambda: None), metadata=metadata)


def _make_count_reader(most: int, least: int = 1) -> Callable[[object], int]:
    def read(value: object) -> int:
        text = str(value).strip()
        if not (text.isascii() and text.isdigit() and len(text) < 10 and least <= int(text) <= most):
            raise InputError(f"{value!r} cannot be used.", f"Give a whole number from {least} to {most}.")
        return int(text)

    return read


def _read_name(value: str) -> str:
    if not value.strip() or not value.isprintable() or len(value) > 200:
        raise InputError(f"{value[:40]!r} cannot be a name.", "Give up to 200 printable characters.")
    return value


def _read_names(names: str | list[str]) -> tuple[str, ...]:
    return tuple(map(_read_name, [names] if isinstance(names, str) else names))


def _read_hosts(hosts: str | list[str]) -> tuple[str, ...]:
    found = tuple(host.strip() for text in _read_names(hosts) for host in text.split(","))
    if found and len(set(found)) < max(len(found), 2):
        raise InputError("It needs two or more different machines.", "List each once, this one included.")
    return found


def _read_memory(value: str | int) -> int | str:
    return "max" if str(value).lower() == "max" else parse_size(value)


def _read_kept_kv(value: str | int) -> int | str:
    return "off" if str(value).lower() == "off" else parse_size(value)


def _read_words(words: list[object]) -> tuple[str, ...]:
    return tuple(map(str, words))


def _read_variables(variables: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}


def _make_choice_reader(noun: str, choices: Sequence[str]) -> Callable[[object], str]:
    def read(value: object) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise InputError(f"{value!r} is not a {noun}.", f"Give one of {', '.join(choices)}.")
        return choice

    return read


def _read_adapters(adapters: Mapping[str, object] | Sequence[str] | str) -> dict[str, str]:
    """Read adapters from a table, or from words of the form NAME=PATH."""
    fix = "Give each adapter a name of its own and a folder or repo, such as sql=./adapters/sql."
    if isinstance(adapters, Mapping):
        pairs = [(name, str(place)) for name, place in adapters.items()]
    else:
        pairs = [word.partition("=")[::2] for word in ([adapters] if isinstance(adapters, str) else adapters)]
    found: dict[str, str] = {}
    for name, place in pairs:
        if not place:
            raise InputError(f"{name!r} is not NAME=FOLDER or NAME=REPO.", fix)
        if name in found:
            raise InputError(f"Two adapters are called {name}.", fix)
        # The engines read NAME=PATH as one word, and SGLang takes a colon in a request for MODEL:ADAPTER.
        if _read_name(name).startswith(("-", "{")) or {*"=,:"} & {*name}:
            raise InputError(f"{name!r} cannot name an adapter.", "Begin it with a letter, and leave out = , and :.")
        found[name] = place
    return found


@dataclass(frozen=True, kw_only=True)
class PlannerOptions:
    """The options that the planner reads. None leaves the choice to the default policy."""

    context: int | None = _declare(
        "planner", "number", "TOKENS", "Such as 32K. By default, the longest that fits.", parse_tokens
    )
    users: int | None = _declare(
        "planner",
        "number",
        "N",
        "The most requests at once. Each has the full context if there is room; otherwise they share what there is.",
        _make_count_reader(65535),
    )
    memory: int | Literal["max"] | None = _declare(
        "planner", "size", "SIZE|max", "How much memory the engine takes per GPU.", _read_memory
    )
    workload: Workload | None = _declare(
        "planner",
        "text",
        "chat|code|batch",
        "The work to be fast at. `code` is for a coding agent.",
        _make_choice_reader("workload", get_args(Workload)),
    )
    quantize: str | None = _declare(
        "planner",
        "text",
        "FORMAT",
        "Shrink the weights as they load, such as to fp8. It changes answers a little.",
        lambda value: str(value).strip().lower(),
    )
    draft: str | None = _declare("planner", "path", "MODEL|mtp|ngram|off", "How to speculate.")
    keep_kv: int | Literal["off"] | None = _declare(
        "planner", "size", "SIZE|off", "Keep this much of conversations' KV on disk, across restarts.", _read_kept_kv
    )
    text_only: bool = _declare("planner", "switch", "", "Leave out the vision tower.")
    trust_remote_code: bool = _declare("planner", "switch", "", "Let the engine run the model's own Python.")
    gpus: int | None = _declare(
        "spread", "number", "N", "GPUs per node. By default, the fewest that hold the model.", _make_count_reader(64)
    )
    nodes: int | None = _declare(
        "spread", "number", "N", "Machines to spread the model over.", _make_count_reader(64), guarded=False
    )


@dataclass(frozen=True, kw_only=True)
class Options(PlannerOptions):
    """A command's own options, called `overrides`, or a model's: those on top of its entry and the defaults."""

    project: Project = field(repr=False)  # it says what the names and paths here mean
    task: Task | None = _declare(
        "planner",
        "text",
        "TASK",
        f"One of {', '.join(TASKS)}. By default, a guess.",
        _make_choice_reader("task", TASKS),
        per_model=True,
    )
    lora: Mapping[str, str] = _declare(
        "planner", "named paths", "NAME=FOLDER|REPO", "A LoRA adapter to serve as NAME.", _read_adapters, per_model=True
    )
    name: str | None = _declare(
        "server", "text", "NAME", "The name of the server, and of the model in its API.", _read_name, per_model=True
    )
    aliases: tuple[str, ...] = _declare(
        "server", "names", "NAME", "Another name for the model.", _read_names, flag="--alias", per_model=True
    )
    host: str | None = _declare("server", "text", "ADDRESS", "Where to listen. By default, 127.0.0.1.")
    port: int | None = _declare(
        "server", "number", "PORT", "By default, the first free one from 8000.", _make_count_reader(65535)
    )
    image: str | None = _declare("server", "text", "IMAGE", "Run the engine in this container image.")
    engine: str | None = _declare(
        "engine", "text", "NAME", "vllm, sglang or llama.cpp. By default, the best installed."
    )
    engine_version: str | None = _declare("engine", "text", "VERSION", "The release to plan for, installed or not.")
    engine_path: Path | None = _declare("engine", "path", "PATH", "The engine's executable or environment.", Path)
    hardware: str | None = _declare(
        "machine", "path", "NAME|FILE", "Plan for a profile or a saved machine, not this one."
    )
    total_memory: int | None = _declare(
        "machine", "size", "SIZE", "Assume this much memory per GPU.", parse_size, guarded=False
    )
    free_memory: int | None = _declare(
        "machine", "size", "SIZE", "Assume this much of it is free.", parse_size, guarded=False
    )
    offline: bool = _declare("offline", "switch", "", "Use only what is in the cache.")
    min_free: int | None = _declare(
        "guard", "size", "SIZE", "Kill the engine when the host has less memory than this.", parse_size
    )
    ttl: int | None = _declare(
        "swapping",
        "number",
        "SECONDS",
        "With `serve` or llama-swap: unload the model after this long idle.",
        _make_count_reader(10**8, least=0),
        guarded=False,
    )
    resident: bool = _declare(
        "swapping", "switch", "", "With `serve` or llama-swap: keep the model loaded.", guarded=False
    )
    sleep_level: int | None = _declare(
        "swapping",
        "number",
        "0|1|2",
        "How it unloads: 0 stops it, 1 keeps its weights in RAM, 2 reloads them.",
        _make_count_reader(2, least=0),
        guarded=False,
    )
    hosts: tuple[str, ...] = _declare(
        "hosts",
        "names",
        "A,B",
        "Spread the model over these machines, this one among them, by ssh.",
        _read_hosts,
        per_model=True,
        guarded=False,
    )
    # `emit --guard` spells these two itself, since they may hold secrets.
    env: Mapping[str, str] = _declare(
        "env", "variables", "NAME[=VALUE]", "A variable for the engine.", _read_variables, guarded=False
    )
    args: tuple[str, ...] = _declare("args", "words", "", "Flags for the engine.", _read_words, guarded=False)

    @classmethod
    def parse(cls, written: Mapping[str, Any], project: Project) -> Self:
        return cls(project=project, **parse_values(written))

    @property
    def given(self) -> dict[str, Any]:
        """Return the options that are set, by name."""
        return drop_unset({name: getattr(self, name) for name in DECLARATIONS})

    @property
    def planner_options(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(PlannerOptions)}


DECLARATIONS: Mapping[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in fields(Options) if each.metadata
}


def parse_values(written: Mapping[str, Any], source: str | None = None) -> dict[str, Any]:
    """Parse options as people write them, such as `32K` and `60GiB`. None means that one was not given.

    `source` names the table of a file that they come from.
    """
    parsed: dict[str, Any] = {}
    for name, value in written.items():
        if name not in DECLARATIONS:
            raise InputError(f"{name} is not an option.", suggest(name, DECLARATIONS))
        try:
            parsed |= {} if value is None else {name: DECLARATIONS[name].read(value)}
        except InputError as error:
            place = f"{source}.{name}" if source else spell_flag(name)
            raise InputError(f"{place}: {error.message}", error.fix) from None
    return parsed


def drop_unset(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table without the options that are None, off or empty."""
    return {key: v for key, v in table.items() if v is not None and v is not False and v not in ((), [], {})}


def spell_flag(name: str) -> str:
    return DECLARATIONS[name].flag or f"--{name.replace('_', '-')}"


def list_options(form: Form) -> list[str]:
    return [name for name, declaration in DECLARATIONS.items() if declaration.form == form]
