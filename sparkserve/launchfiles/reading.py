"""Tells the kind of a launch file by its content, and finds the servers that it starts."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve import disk
from sparkserve.catalog import yaml_text
from sparkserve.core import secrets
from sparkserve.core.errors import InputError, SparkserveError, explain_unreadable, suggest
from sparkserve.core.finding import Finding
from sparkserve.launchfiles.formats import (
    compose,
    dockerfile,
    engine_config,
    kubernetes,
    llama_swap,
    recipes,
    routers,
    scripts,
    systemd,
)
from sparkserve.launchfiles.formats.source import Source, find_call_sources
from sparkserve.launchfiles.launch import read_roughly
from sparkserve.launchfiles.shell import arguments, unknowns, wrappers
from sparkserve.launchfiles.shell.caveats import Caveat, Place
from sparkserve.launchfiles.shell.invocation import LARGEST_FILE, Call, Reading, explain_limit

FORMATS = (
    "Give a command, a script, a Dockerfile, a Compose file, a systemd unit, a Kubernetes manifest, "
    "an engine's YAML config, a llama-swap config or a recipe that starts vLLM, SGLang or llama.cpp."
)
_FENCE = re.compile(r"^[ \t]*+(?:```|~~~)([\w-]*+)[^\n`]*+\n(.*?)(?:^[ \t]*+(?:```|~~~)|\Z)", re.MULTILINE | re.DOTALL)
_QUOTE_FENCE = re.compile(r"""^[ \t]*+("{3}|'{3})[ \t]*+$""", re.MULTILINE)
_SHELL_LANGUAGES = ("", "bash", "sh", "shell", "zsh", "console", "text", "shell-session")
_STARTS_AS_YAML = re.compile(
    r"""(?:[ \t]*+(?:#[^\n]*+)?\n)*+\s*(?:---|\{\s*"|(?:- )?["']?[\w./:@ -]{1,200}?["']?:\s)"""
)
_YAML_KEY = re.compile(r"^(?:services|models|apiVersion|recipe_version):", re.MULTILINE)


@dataclass(frozen=True)
class LaunchFile:
    """The launches of one file, with the secrets to hide in whatever is said of it."""

    sources: list[Source]
    reading: Reading

    def pick_source(self, name: str) -> Source:
        """Return the launch called `name`: by the file's name for it, else its served name, else its model."""
        launches = [(source, list_names(source)) for source in self.sources if source.invocation]
        for rank in range(3):
            if source := next((source for source, names in launches if name in names[rank : rank + 1]), None):
                return source
        known = [self.redact(names[0]) for _, names in launches]
        raise InputError(f"The file has no server called {name}.", suggest(name, known), code="no-such-server")

    def redact(self, text: str) -> str:
        return secrets.redact(unknowns.show(text), self.reading.secrets)

    def redact_finding(self, finding: Finding) -> Finding:
        return replace(finding, message=self.redact(finding.message), fix=self.redact(finding.fix))

    @contextlib.contextmanager
    def redact_errors(self) -> Iterator[None]:
        """Hide the file's secrets in any error that the block raises."""
        try:
            yield
        except SparkserveError as error:
            error.message, error.fix = self.redact(error.message), self.redact(error.fix)
            error.args = (error.message,)
            raise


def read_file(path: Path, inherited: Mapping[str, str], folder: Path) -> LaunchFile:
    """Read a launch file and find its servers.

    `inherited` and `folder` are the variables and the working folder that it is taken to start with.
    """
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise explain_unreadable(path, error) from None
    if len(data) > LARGEST_FILE:
        message = f"{path} is too long to be a launch file: the limit is {LARGEST_FILE >> 20} MiB."
        raise InputError(message, FORMATS, code="limit")
    has_returns = b"\r\n" in data.replace(b"\0", b"")  # in UTF-16 too
    call = Call((), {}, inherited, str(folder))
    return read_text(disk.decode(data, path), path.absolute(), call, has_returns=has_returns)


def read_text(text: str, path: Path, call: Call, *, has_returns: bool = False) -> LaunchFile:
    """Find the servers that the text of a launch file starts. `has_returns` says that its lines ended in CRLF."""
    reading = Reading(path.parent, wrappers.find_launches)
    with LaunchFile([], reading).redact_errors():
        try:
            sources = _read_any(text.replace("\0", ""), path, call, reading, has_returns)
        except RecursionError:  # each kind of nesting has its own limit, but they can be combined
            raise explain_limit("nests deeper than can be followed") from None
    return _gather_secrets(sources, reading)


def read_words(words: Sequence[str], call: Call) -> LaunchFile:
    """Find the servers that a command starts, given the words that a shell has already split."""
    reading = Reading(Path(call.folder), wrappers.find_launches)
    return _gather_secrets(find_call_sources(None, replace(call, words=tuple(words)), reading), reading)


def list_names(source: Source) -> list[str]:
    """List the names that a launch goes by: the file's name for it, its served name and its model."""
    found, names = source.invocation, [source.name]
    if found and found.engine:
        given = read_roughly(found.engine, found.call)
        served = given.value(found.engine.traits.flags.served_name)
        names += [served, arguments.find_model(given.arguments, found.engine)]
    return [unknowns.show(name) for name in names if name] or ["the server"]


def _gather_secrets(sources: list[Source], reading: Reading) -> LaunchFile:
    """Return the file with the secrets of all its launches, since a key in one is a secret in all."""
    sources = [each for source in sources for each in routers.divide_source(source, reading)]
    launches = [source.invocation for source in sources if source.invocation]
    # A variable such as MODEL_KEY may only choose the model.
    models = " ".join(list_names(source)[-1] for source in sources if source.invocation)
    reading.secrets = {each for each in reading.secrets if each not in models}
    for found in launches:
        given = read_roughly(found.engine, found.call).arguments if found.engine else ()
        reading.secrets |= secrets.collect_secrets(given, found.call.env)
    reading.secrets = {each for each in reading.secrets if unknowns.is_known(each)}
    return LaunchFile(sources, reading)


def _read_any(text: str, path: Path, call: Call, reading: Reading, has_returns: bool) -> list[Source]:
    """Return the launches of a text, trying it as a document, as a page with code blocks, then as a script."""
    if not text.startswith("#!"):
        is_page = bool(_FENCE.search(text))
        if (sources := _read_document(text, path, call, reading)) is not None:
            return sources
        if _has_launch(sources := _read_fenced(text, path, call, reading)):
            return sources
        if _has_launch(quoted := _read_triple_quoted(text, path, call, reading)):
            return quoted
        text = _FENCE.sub(lambda block: "\n" * block[0].count("\n"), text)
        if is_page and not scripts.names_engine(text):
            return sources
    if has_returns:
        damage = "and the rest end in CRLF, and bash takes the carriage return for a part of the last word"
        call = call.add_caveat("damage", damage, "Save the file with LF line ends, as dos2unix does.")
    sources = scripts.read(text, call, reading, str(path))
    return sources if _has_launch(sources) else _read_written(call, reading) or sources


def _has_launch(sources: Sequence[Source]) -> bool:
    return any(source.invocation for source in sources)


def _read_document(text: str, path: Path, call: Call, reading: Reading) -> list[Source] | None:
    """Return the launches of a unit, a Dockerfile or YAML of a kind that we know, or None for any other text."""
    if indent := re.search("(?m)^ *+\u00a0", text):
        place = Place(call.place.file, text.count("\n", 0, indent.start()) + 1)
        caveat = Caveat(place, "damage", "is indented with non-breaking spaces", "Type plain spaces.")
        call, text = replace(call, caveats=call.caveats | {caveat}), text.replace("\u00a0", " ")
    if systemd.recognises(text):
        return list(systemd.read(text, path.name, call, reading))
    if dockerfile.recognises(text):
        return dockerfile.read(text, call, reading)
    if not _STARTS_AS_YAML.match(text):
        return None
    try:
        documents = [each for each in yaml_text.load_all(text, path.name) if isinstance(each, dict)]
    except InputError:
        if "```" not in text and (path.suffix in (".yaml", ".yml") or _YAML_KEY.search(text)):
            raise
        return None
    if any(map(kubernetes.recognises, documents)):
        return list(kubernetes.read(documents, call, reading))
    document = documents[0] if documents else {}
    if llama_swap.recognises(document):
        return list(llama_swap.read(document, call, reading))
    if recipes.recognises(document):
        return [recipes.read(document, path.stem, call, reading)]
    if compose.recognises(document):
        return list(compose.read(document, path.stem, call, reading))
    if engine := engine_config.find_engine(document):
        return [engine_config.read(document, engine, call)]
    # As shell, YAML of another tool might yield a command without the flags that stand beside it.
    return [] if path.suffix in (".yaml", ".yml") or any(isinstance(v, dict) for v in document.values()) else None


def _read_fenced(text: str, path: Path, call: Call, reading: Reading) -> list[Source]:
    """Return the launches in the code blocks of a Markdown page.

    The shell blocks are read as one script, since one often sets what the next uses. Line numbers are kept.
    """
    sources, script = [], ""
    for block in _FENCE.finditer(text):
        reading.spend(10 + block.start() // 1000 + len(block[2]) // 100)
        above = text.count("\n", 0, block.start(2))
        found = _read_document("\n" * above + block[2], path.with_name("the page"), call, reading)
        sources += found or []
        if found is None and block[1].lower() in _SHELL_LANGUAGES and scripts.is_script(block[2]):
            script += "\n" * (above - script.count("\n")) + block[2]
    return sources + [each for each in scripts.read(script, call, reading) if each.invocation]


def _read_triple_quoted(text: str, path: Path, call: Call, reading: Reading) -> list[Source]:
    """Return the launches in code blocks that are fenced with three quotes, as some people type them.

    In a script, the first three quotes would follow a command on their line.
    """
    first = _QUOTE_FENCE.search(text)
    if not first or first[1] in text[: first.start()]:
        return []
    return _read_fenced(_QUOTE_FENCE.sub("```", text), path, call, reading)


def _read_written(call: Call, reading: Reading) -> list[Source]:
    """Return the launches in the units, Compose files and scripts that an installer script writes."""
    sources: list[Source] = []
    for name, text in list(reading.written.items()):
        path, inner = Path(name), replace(call, place=Place(Path(name).name))
        if path.suffix == ".sh":
            sources += scripts.read(text, inner, reading, name)
        elif path.suffix in (".yaml", ".yml", ".service"):
            sources += _read_document(text, path, inner, reading) or ()
    return [source for source in sources if source.invocation]
