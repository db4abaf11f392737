"""Reads systemd services and Podman's Quadlet units, by systemd.syntax(7) and systemd.service(5)."""

import codecs
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from sparkserve.core.errors import InputError
from sparkserve.launchfiles.formats.source import Source, find_call_sources, name_keys
from sparkserve.launchfiles.shell import containers, unknowns
from sparkserve.launchfiles.shell.caveats import Caveat, Place
from sparkserve.launchfiles.shell.invocation import Call, Reading, require_short

_Settings = dict[str, list[tuple[str, Place]]]  # the values of each key, in order

_FIRST_SECTION = re.compile(r"(?:[ \t]*+(?:[#;][^\n]*+)?\n)*+[ \t]*\[(Unit|Service|Install|Container)\]")
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[^ \t"'\\])++|(?P<unclosed>[^ \t])""", re.DOTALL)
_QUOTED = re.compile(r"""\\.|"((?:\\.|[^"\\])*+)"|'((?:\\.|[^'\\])*+)'""", re.DOTALL)
_ESCAPES = re.compile(r"""(?:\\(?:[abfnrtvs\\"';]|x[0-9a-fA-F]{2}|[0-3][0-7]{2}))++""")
_QUADLET_OPTIONS = {
    "Volume": "-v",
    "PublishPort": "-p",
    "EnvironmentFile": "--env-file",
    "Entrypoint": "--entrypoint",
    "Network": "--network",
    "AddDevice": "--device",
    "Secret": "--secret",
}
_CARRIED = {"Description", "Type", "ExecStart", "Environment", "WorkingDirectory", "Image", "Exec", "PodmanArgs"}
_FENCES = {"IPAddressDeny", "PrivateNetwork", "NetworkNamespacePath", "RestrictNetworkInterfaces"}


def recognises(text: str) -> bool:
    """Return True if the text starts like a systemd or Quadlet unit."""
    return bool(_FIRST_SECTION.match(text))


def read(text: str, unit: str, call: Call, reading: Reading) -> Iterator[Source]:
    """Yield the launches of a unit, with its drop-ins applied."""
    settings: _Settings = {}
    caveats = _add_settings(settings, text, call.place)
    for path in sorted((reading.home / f"{unit}.d").glob("*.conf")):  # the drop-ins, which `systemctl edit` writes
        caveats |= _add_settings(settings, reading.read_file(str(path)) or "", Place(path.name))
    home, user = call.inherited.get("HOME", "/root"), call.inherited.get("USER", "root")
    specifiers = {"%": "%", "h": home, "u": user, "E": f"{home}/.config", "n": unit, "N": unit.rpartition(".")[0]}
    specifiers |= {letter: match[1] for letter in "iI" if (match := re.search(r"@(.+)\.", unit))}

    def fill(word: str) -> str:
        return re.sub(r"%([A-Za-z%])", lambda match: specifiers.get(match[1]) or unknowns.mark_unknown(match[0]), word)

    folder = fill(settings.get("WorkingDirectory", [("/", call.place)])[-1][0]).lstrip("-").replace("~", home, 1)
    call = replace(call, inherited={"HOME": home, "USER": user}, folder=folder, caveats=call.caveats | caveats)
    assigned = (fill(word) for value, place in settings.get("Environment", []) for word in split_words(value, place))
    env = dict(word.partition("=")[::2] for word in assigned if "=" in word)
    lost = name_keys((key for key in settings if key.isalnum()), _CARRIED | _QUADLET_OPTIONS.keys())

    def start(launch: Call) -> Iterator[Source]:
        for source in find_call_sources(None, launch, reading):
            yield replace(source, is_fenced=bool(_FENCES & settings.keys())).add_losses(lost)

    if "Image" in settings:
        words, place = _spell_podman_run(settings, env, fill, call.place)
        yield from start(replace(call, words=words, env=env, place=place))
    for value, place in settings.get("EnvironmentFile", []):
        file = fill(value).lstrip("-")
        found, noted = containers.read_variable_file(file, replace(call, place=place), reading)
        is_absent = value.startswith("-") and not os.path.exists(file)
        env, call = env | found, call if is_absent else noted
    for value, place in settings.get("ExecStart", []):
        words = _read_command(list(map(fill, split_words(value, place))), {**call.inherited, **env})
        yield from start(replace(call, words=words, env=env, place=place))


def split_words(line: str, place: Place) -> Iterator[str]:
    """Yield the words of a setting, unquoted and unescaped as systemd does."""
    for word in _WORD.finditer(line):
        if word["unclosed"]:
            raise InputError(f"The unit has a quote that is never closed, on {place}.", "Close it.")
        bare = _QUOTED.sub(lambda match: match[0] if match[0][0] == "\\" else match[0][1:-1], word[0])
        yield _ESCAPES.sub(_decode_escapes, bare)


def _spell_podman_run(
    settings: _Settings, env: Mapping[str, str], fill: Callable[[str], str], start: Place
) -> tuple[tuple[str, ...], Place]:
    """Return the command that Quadlet makes of a unit, and the place of its arguments."""
    words = ["podman", "run"]
    for key, flag in _QUADLET_OPTIONS.items():
        for value, _ in settings.get(key, []):
            words += [flag, fill(value)]
    for value, place in settings.get("PodmanArgs", []):
        words += map(fill, split_words(value, place))
    for name in env:
        words += ["-e", name]
    arguments, place = settings.get("Exec", [("", start)])[-1]
    image = settings["Image"][-1][0]
    return (*words, image, *_expand_variables(map(fill, split_words(arguments, place)), env)), place


def _read_command(typed: Sequence[str], env: Mapping[str, str]) -> tuple[str, ...]:
    """Return the words of an ExecStart, with its variables expanded and its prefixes applied.

    With the prefix @ the next word only names the program, and with : no variable is expanded.
    """
    first, *rest = typed
    program = first.lstrip("-@:+!")
    signs = first.removesuffix(program)
    rest = rest[1:] if "@" in signs else rest
    words = (program, *(rest if ":" in signs else _expand_variables(rest, env)))
    require_short(sum(map(len, words)))
    return words


def _decode_escapes(match: re.Match[str]) -> str:
    """Decode a run of escapes at once, since hexadecimal ones are the bytes of UTF-8."""
    text = re.sub(r"\\(.)", lambda each: {"s": " ", ";": ";"}.get(each[1], each[0]), match[0])
    return codecs.decode(text, "unicode_escape").encode("latin-1").decode(errors="replace").replace("\0", "")


def _expand_variables(words: Iterable[str], env: Mapping[str, str]) -> Iterator[str]:
    """Yield the words with their variables expanded as systemd does.

    $NAME as a whole word is split at spaces, and ${NAME} never is. $NAME in a longer word is left for a shell.
    """

    def look_up(match: re.Match[str]) -> str:
        require_short(len(match.string) * len(env.get(match[1], "")) // 1000)
        return env.get(match[1], unknowns.mark_unset(match[0])) if match[1] else "$"

    for word in words:
        if re.fullmatch(r"\$\w+", word) and word[1:] in env:
            yield from split_words(env[word[1:]], Place())
        elif re.fullmatch(r"\$\w+", word):
            yield unknowns.mark_unset(word)
        else:
            yield re.sub(r"\$\$|\$\{(\w+)\}", look_up, word)


def _add_settings(settings: _Settings, text: str, start: Place) -> set[Caveat]:
    """Add the settings in a unit's text to `settings`, and return the damage that was found.

    An empty value clears its key. A line that starts with a flag is taken to continue the one above.
    """
    lines: list[tuple[list[str], Place]] = []
    caveats, is_continued, last = set(), False, start
    for number, typed in enumerate(text.split("\n")):
        line, place = typed.strip(), start.below(number)
        if line.startswith(("#", ";")):
            continue
        is_orphan = not is_continued and line.startswith("--") and bool(lines)
        if is_orphan:
            damage = "does not end in a backslash, or a blank line follows it, so the command ends there"
            caveats.add(Caveat(last, "damage", damage, "End each of its lines with a backslash, and leave none blank."))
        if not (is_continued or is_orphan) and line:
            lines.append(([], place))
        is_continued = (len(line) - len(line.rstrip("\\"))) % 2 == 1
        if is_continued and typed[-1] != "\\":
            damage = "has a space after its backslash, so the command ends there"
            caveats.add(Caveat(place, "damage", damage, "Remove it."))
        if line:
            lines[-1][0].append(typed.rstrip()[:-1] if is_continued else typed)
            last = place
    for parts, place in lines:
        key, _, value = (each.strip() for each in " ".join(parts).partition("="))
        if value:
            settings.setdefault(key, []).append((value, place))
        else:
            settings.pop(key, None)
    return caveats
