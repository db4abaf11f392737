"""Reads Dockerfiles: the command, variables and files that the last stage leaves to its container."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sparkserve.engines.installed import images
from sparkserve.launchfiles.formats.interpolation import Interpolation
from sparkserve.launchfiles.formats.source import Source, find_sources
from sparkserve.launchfiles.shell import containers, unknowns
from sparkserve.launchfiles.shell.bash import interpreter
from sparkserve.launchfiles.shell.caveats import Caveat, Place
from sparkserve.launchfiles.shell.invocation import Call, ContainerRun, Reading, require_short

_START = re.compile(
    r"(?:[ \t]*+(?:#[^\n]*+)?\n)*+[ \t]*+"
    r"(?:(?:FROM|ARG|ENV|RUN|COPY|WORKDIR|EXPOSE|ENTRYPOINT|CMD)[ \t]++[^=\s]"
    r"|(?i:arg \w+=|from \S+[:/]\S+( as \S+)?\s*$))",
    re.MULTILINE,
)
_HEREDOC = re.compile(r"""(?<!<)<<-?["']?([A-Za-z_]\w*+)""")
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*+"|'[^']*+'|\$\{[^}$]*+\}|\S)++""")
_QUOTED = re.compile(r"""\\(.)|"((?:\\.|[^"\\])*+)"|'([^']*+)'""")
_PINNED_ENGINE = re.compile(r"""(?<![\w-])(?:vllm|sglang)(?:\[[\w,]*+\])?["']?==(\d+\.\d+\.\d+)""")
_NOT_CARRIED = frozenset({"RUN", "COPY", "ADD", "USER", "VOLUME", "HEALTHCHECK", "STOPSIGNAL", "ONBUILD"})


@dataclass(frozen=True)
class _Instruction:
    keyword: str
    text: str
    place: Place
    heredoc: str = ""


@dataclass
class Image:
    """The settings that a build stage has made so far."""

    base: str
    call: Call  # at the line of its command, with the caveats so far
    env: dict[str, str] = field(default_factory=dict)
    folder: str = "/"
    shell: Sequence[str] = ("/bin/sh", "-c")
    entrypoint: list[str] | None = None  # None leaves the base image's
    command: list[str] | None = None
    version: str | None = None  # of the engine that it installs
    others: tuple[str, ...] = ()  # the keywords that an entry has no place for

    @property
    def container(self) -> ContainerRun:
        """Return the container that runs this image. The base image names it only if the base brings the engine."""
        has_engine = containers.guess_engine(self.base, ()) and not self.version
        return ContainerRun(self.base if has_engine else None, version=self.version)

    @property
    def own_entrypoint(self) -> list[str] | None:
        """Return the image's entrypoint, or None if it inherits that of a base image that may start an engine.

        Any other base is taken to run its arguments.
        """
        return self.entrypoint if self.entrypoint is not None or self.container.image else self._find_base_entrypoint()

    @property
    def lost(self) -> tuple[str, ...]:
        """List the instructions that cannot be imported, as one loss."""
        keywords = ", ".join(dict.fromkeys(self.others))
        return (f"the Dockerfile's {keywords} (build it, and set image)",) if keywords else ()

    def _find_base_entrypoint(self) -> list[str]:
        return list(images.find_entrypoint(self.base) or images.guess_entrypoint(self.base))


def recognises(text: str) -> bool:
    """Return True if the text starts like a Dockerfile."""
    return bool(_START.match(text))


def read(text: str, call: Call, reading: Reading) -> list[Source]:
    """Return the launches that a Dockerfile's CMD and ENTRYPOINT start."""
    image = read_image(text, replace(call, folder=str(reading.home)), reading)
    if not image.entrypoint and not image.command:
        reason = "The Dockerfile has no CMD or ENTRYPOINT, so give the command or the Compose file that runs it."
        return [Source(None, None, lost=(reason,))]
    _mend_variables(image)
    inside = containers.enter(image.call, image.container, image.env, image.folder)
    sources = find_sources(
        None, lambda: containers.start_image(inside, image.own_entrypoint, image.command or (), reading), reading
    )
    return [source.add_losses(image.lost) for source in sources]


def read_image(
    text: str, call: Call, reading: Reading, given: Mapping[str, str] | None = None, target: str = ""
) -> Image:
    """Return the stage `target`, or else the last. The call's folder is the context, and `given` the build's ARGs."""
    stages: dict[str, Image] = {}
    image, name, given = Image("", call), None, given or {}
    outer = arguments = dict[str, str]()  # those above the first FROM, and those of the stage
    has_command = False
    for step in _split_instructions(text, call.place):
        reading.spend(1 + len(image.env) // 50)
        known = outer if step.keyword == "FROM" else containers.IMAGE_VARIABLES | arguments | image.env
        values = Interpolation(known, replace(image.call, place=step.place), reading)
        if step.keyword == "FROM":
            if target and name == target.lower():
                break
            base, *rest = [word for word in _expand_words(step.text, values) if not word.startswith("--")] or [""]
            parent = stages.get(base.lower()) or Image(base, call)
            image, name = replace(parent, env=dict(parent.env)), rest[-1].lower() if rest else ""
            stages[name], arguments, has_command = image, {} if base.lower() not in stages else arguments, False
        elif step.keyword == "ARG":
            for key, equals, value in (word.partition("=") for word in _expand_words(step.text, values)):
                if (chosen := given.get(key, value if equals else outer.get(key))) is not None:
                    arguments[key] = chosen
        elif step.keyword == "ENV":
            words = _expand_words(step.text, values)
            pairs = words if "=" in "".join(words[:1]) else [f"{key}={' '.join(words[1:])}" for key in words[:1]]
            image.env |= dict(pair.partition("=")[::2] for pair in pairs)
            image.call = replace(image.call, caveats=values.call.caveats)
        elif step.keyword == "WORKDIR":
            image.folder = os.path.normpath(Path(image.folder, " ".join(_expand_words(step.text, values))))
        elif step.keyword == "SHELL":
            image.shell = _parse_list(step.text) or image.shell
        elif step.keyword == "CMD":
            image.command, has_command = _read_command(step, image), True
        elif step.keyword == "ENTRYPOINT":  # it clears the command of the stage that this one is built on
            image.entrypoint, image.command = _read_command(step, image), image.command if has_command else None
        elif step.keyword in _NOT_CARRIED:
            image.others = (*image.others, step.keyword) if step.keyword not in image.others else image.others
            _note_files(step, image, values, reading)
    return image


def _mend_variables(image: Image) -> None:
    """Expand the variables that a list gives straight to the engine, as its author meant, and note the damage."""
    words = [*(image.entrypoint or ()), *(image.command or ())]
    if any(word.endswith(("sh", "-c")) for word in words[:3]):
        return

    def expand(match: re.Match[str]) -> str:
        damage = f"has {match[0]} in a list, where no shell expands it"
        image.call = image.call.add_caveat("damage", damage, "Write the value out, or use the shell form.")
        return image.env.get(match[1] or match[2], unknowns.mark_unknown(match[0]))

    for part in (image.entrypoint or [], image.command or []):
        part[:] = [re.sub(r"^\$(?:(\w+)|\{(\w+)[^}]*\})$", expand, word) for word in part]


def _split_instructions(text: str, start: Place) -> Iterator[_Instruction]:
    """Yield the instructions. Docker drops comments and blank lines even inside a continuation."""
    escape = "`" if re.match(r"(?i)(#.*\n){0,3}#\s*escape\s*=\s*`", text) else "\\"
    lines, parts, place = enumerate([*text.split("\n"), "."]), list[str](), start
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        place = place if parts else start.below(number)
        parts.append(line.rstrip().removesuffix(escape))
        if line.rstrip().endswith(escape):
            continue
        keyword, rest, *_ = *"".join(parts).split(maxsplit=1), "", ""
        parts, body = [], []
        for end in _HEREDOC.findall(rest) if keyword.upper() in ("RUN", "COPY", "ADD") else ():
            for _, inner in lines:
                body.append(inner)
                if inner.strip() == end:
                    break
        yield _Instruction(keyword.upper(), rest, place, "\n".join(body))


def _expand_words(text: str, values: Interpolation) -> list[str]:
    """Return the words without their quotes. A variable's value is never split."""

    def unquote(match: re.Match[str]) -> str:
        if match[2] is not None:
            return re.sub(r'\\(["\\$])', lambda each: each[1].replace("$", "$$"), match[2])
        return (match[1] or match[3]).replace("$", "$$")

    require_short(len(text))
    return [values.expand(_QUOTED.sub(unquote, word)) for word in _WORD.findall(text)]


def _parse_list(text: str) -> list[str] | None:
    """Return the words of an instruction in exec form (a JSON list), or None for the shell form."""
    try:
        words = json.loads(text)
    except ValueError:
        return None
    return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else None


def _read_command(step: _Instruction, image: Image) -> list[str]:
    """Return the words of a CMD or an ENTRYPOINT. Only a shell expands the variables in them."""
    require_short(len(step.text))
    words, caveats = _parse_list(step.text), set(image.call.caveats)
    if words is None and re.match(r"""\[\s*+["'\u201c]""", step.text) and not re.search(r"\]\s+\S", step.text[-200:]):
        damage = "is not a JSON list, so Docker gives it to a shell, which fails"
        caveats.add(Caveat(step.place, "damage", damage, "Use double quotes, with a comma between the items only."))
        words = ["".join(item) for item in re.findall(r""""((?:\\.|[^"\\])*+)"|'([^']*+)'""", step.text)]
    image.call = replace(image.call, place=step.place if words != [] else image.call.place, caveats=frozenset(caveats))
    return [*image.shell, step.text] if words is None else words


def _note_files(step: _Instruction, image: Image, values: Interpolation, reading: Reading) -> None:
    """Record the files that a RUN, COPY or ADD makes, since one may be the start script or the engine's config."""
    if step.keyword == "RUN":
        script = f"{step.text}\n{step.heredoc}"
        script = step.heredoc.rpartition("\n")[0] if step.text.startswith("<<") else script
        image.version = next(iter(_PINNED_ENGINE.findall(script)), image.version)
        if ">" in script and re.search(r"(vllm|sglang)[ .](serve|entrypoints|launch_server)|llama-server", script):
            inside = containers.enter(values.call, ContainerRun(None), image.env, image.folder)
            interpreter.run_script(script, inside, reading, "sh", [])
    elif step.keyword in ("COPY", "ADD") and "--from" not in step.text:
        words = _parse_list(step.text) or _expand_words(step.text, values)
        *names, target = [word for word in words if not word.startswith("--")] or [""]
        for name in filter(unknowns.is_known, names):
            text = step.heredoc.rpartition("\n")[0] or reading.read_file(str(Path(values.call.folder, name)))
            is_folder = target.endswith(("/", ".")) or Path(target) == Path(image.folder)
            if text is not None:
                reading.written[os.path.normpath(Path(image.folder, target, Path(name).name * is_folder))] = text
