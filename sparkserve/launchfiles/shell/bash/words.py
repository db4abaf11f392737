"""Expands a word as bash does: braces, ~, parameters, substitutions, splitting and quotes."""

import codecs
import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash import arithmetic, tokens
from sparkserve.launchfiles.shell.bash.state import Shell
from sparkserve.launchfiles.shell.invocation import require_shallow, require_short

Mode = Literal["bare", "operand", "quoted", "document"]  # `operand` is the word of an unquoted ${name:-word}
PieceKind = Literal["literal", "quoted", "loose", "break"]  # `loose` is split, and `break` parts the items of an array
_PART = re.compile(
    r"""\\(?P<escaped>.)|(?P<group>\$[({]|`|[<>]\()|(?P<quote>\$?['"])|\$(?P<name>[A-Za-z_]\w*|[\d@*#?$!-])|[^\\$`'"<>]+|.""",
    re.DOTALL | re.ASCII,
)
_PARAMETER = re.compile(
    r"(?P<prefix>[#!](?=[\w@*]))?(?P<name>\w+|[@*#?$!-])(?:\[(?P<index>(?:[^\[\]]|\[[^\]]*+\])*+)\])?"
    r"(?P<sign>:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|@|$)(?P<operand>.*)",
    re.DOTALL | re.ASCII,
)
_BRACES = re.compile(r"\{(?:(-?\d{1,4})\.\.(-?\d{1,4})|([^{}]*))\}")
_UNQUOTED = re.compile(r"""\\.|(?P<group>\$?['"]|`|\$[({])""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:[abfnrtv\\'"]|x[0-9a-fA-F]{2}|u[0-9a-cA-C][0-9a-fA-F]{3}|[0-3][0-7]{2})""")


class Piece(NamedTuple):
    text: str
    kind: PieceKind


def expand_words(words: Iterable[str], shell: Shell, *, keep_unset: bool = True) -> list[str]:
    """Expand and split a command's words.

    An unset variable leaves no word, except after a flag or `serve`, where it would be missed.
    """
    found: list[str] = []
    length = 0
    for word in itertools.chain.from_iterable(_expand_braces(word, shell) for word in words):
        for pieces in _split_fields(_expand_tilde(word, shell), shell):
            text = "".join(piece.text for piece in pieces)
            is_missed = keep_unset and found and re.fullmatch(r"--?[A-Za-z][^=]*|serve", found[-1])
            if is_missed or not unknowns.is_unset(text) or any(piece.kind == "quoted" for piece in pieces):
                found += _match_files(text, pieces, shell)
            require_short(length := length + len(text) + 1)
    return found


def expand_text(word: str, shell: Shell, mode: Mode = "bare") -> str:
    """Expand a word without splitting it, as in an assignment."""
    pieces = _expand_tilde(word, shell) if mode == "bare" else _expand(word, shell, mode)
    return "".join(" " if piece.kind == "break" else piece.text for piece in pieces)


def expand_pattern(word: str, shell: Shell, *, is_regex: bool = False) -> str:
    """Expand a word into a pattern for fnmatch or re, in which its quoted parts match only themselves."""
    escape = re.escape if is_regex else glob.escape
    text = "".join(escape(text) if kind == "quoted" else text for text, kind in _expand(word, shell, "bare"))
    for name, letters in {"digit": "0-9", "alpha": "A-Za-z", "alnum": "A-Za-z0-9", "space": " \t\n"}.items():
        text = text.replace(f"[:{name}:]", letters)
    return unknowns.drop_unset(text if is_regex else text.replace("[^", "[!"))


def calculate_text(text: str, shell: Shell) -> int | None:
    return arithmetic.calculate(expand_text(text, shell, "quoted"), shell)


def decode_escapes(text: str) -> str:
    return _ESCAPE.sub(lambda match: codecs.decode(match[0], "unicode_escape"), text).replace("\0", "")


def _expand_braces(word: str, shell: Shell, depth: int = 0) -> Iterator[str]:
    require_shallow(depth)
    shell.reading.spend(1 + len(word) // 100)
    outline = _hide_quoted(word) if "{" in word else ""
    match = next((each for each in _BRACES.finditer(outline) if each[1] or "," in each[3]), None)
    if not match:
        yield word
        return
    if match[1]:
        first, last = int(match[1]), int(match[2])
        choices = [str(number) for number in (range(first, last + 1) if first <= last else range(first, last - 1, -1))]
    else:
        cuts = [match.start(), *(match.start(3) + comma.start() for comma in re.finditer(",", match[3])), match.end(3)]
        choices = [word[start + 1 : end] for start, end in itertools.pairwise(cuts)]

    for choice in choices:
        yield from _expand_braces(word[: match.start()] + choice + word[match.end() :], shell, depth + 1)


def _hide_quoted(word: str) -> str:
    """Return the word with `x` for each letter that is quoted or in a substitution."""
    parts, position = [], 0
    while match := _UNQUOTED.search(word, position):
        end = tokens.skip_group(word, match.start()) if match["group"] else match.end()
        parts += [word[position : match.start()], "x" * (end - match.start())]
        position = end
    return "".join([*parts, word[position:]])


def _expand_tilde(word: str, shell: Shell, mode: Mode = "bare") -> list[Piece]:
    if word == "~" or word.startswith("~/"):
        return [*_expand("$HOME", shell, "quoted"), *_expand(word[1:], shell, mode)]
    return _expand(word, shell, mode)


def _expand(text: str, shell: Shell, mode: Mode) -> list[Piece]:
    pieces: list[Piece] = []
    position = length = 0
    is_quoted = mode in ("quoted", "document")
    while match := _PART.match(text, position):
        part, position = match[0], match.end()
        if (match["group"] and not (is_quoted and part[0] in "<>")) or (match["quote"] and not is_quoted):
            position = tokens.skip_group(text, match.start())
            more = _expand_group(text[match.start() : position], shell, is_quoted)
        elif match["name"]:
            more = _expand_parameter(match["name"], part, shell, is_quoted)
        elif escaped := match["escaped"]:
            is_kept = is_quoted and escaped not in ('$`\\\n"' if mode == "quoted" else "$`\\\n")
            more = [Piece(part if is_kept else escaped, "quoted")] if escaped != "\n" else []
        else:
            part = part.replace('"', "") if mode == "quoted" else part  # as in "${name:-"word"}"
            more = [Piece(part, "quoted" if is_quoted else "loose" if mode == "operand" else "literal")]
        pieces += more
        require_short(length := length + sum(len(piece.text) for piece in more))
    shell.reading.spend(len(pieces) // 4 + length // 200)
    return pieces


def _expand_group(group: str, shell: Shell, is_quoted: bool) -> list[Piece]:
    if group.endswith("'"):
        return [Piece(group[1:-1] if group[0] == "'" else decode_escapes(group[2:-1]), "quoted")]
    if group.endswith('"'):
        inner = group.removeprefix("$")[1:-1]
        return _expand(inner, shell, "quoted") if inner else [Piece("", "quoted")]
    if group.startswith("${"):
        return _expand_parameter(group[2:-1], group, shell, is_quoted)
    if group.startswith("$(("):
        number = calculate_text(group[3:-2], shell)
        value = unknowns.mark_unknown(group) if number is None else str(number)
    elif group[0] in "<>":
        value = unknowns.mark_unknown(group)
    else:
        value = shell.capture(shell, group.removeprefix("$")[1:-1]).rstrip("\n")
        if _has_new_unknown(value, shell) and "<<" not in group:  # a document keeps its known parts
            value = unknowns.mark_unknown(group)
    return [Piece(value, "quoted" if is_quoted else "loose")]


def _has_new_unknown(output: str, shell: Shell) -> bool:
    """Return True if a substitution's output has an unknown value that no variable holds.

    One that was only passed through, as by `printf %q "$PORT"`, is still that variable's value.
    """
    if not (found := unknowns.list_stand_ins(unknowns.drop_unset(output))):
        return False
    held = " ".join(value for variable in shell.variables.values() for value in variable.items.values())
    shell.reading.spend(len(held) // 2000)
    return not set(found) <= set(unknowns.list_stand_ins(held))


def _expand_parameter(inner: str, source: str, shell: Shell, is_quoted: bool) -> list[Piece]:
    if not (match := _PARAMETER.fullmatch(inner)):
        return [Piece(unknowns.mark_unknown(source), "quoted")]
    name, sign, operand = match["name"], match["sign"], match["operand"]
    spread = name if name in "@*" else match["index"] if match["index"] in ("@", "*") else None
    values = _select_values(match, shell, bool(spread))
    mode: Mode = "quoted" if is_quoted else "operand"
    text = unknowns.drop_unset("".join(values))
    is_set = bool(text) if sign.startswith(":") else bool(values)
    if sign[-1:] == "+" and is_set and unknowns.is_stand_in(text):
        shell.note("guess", f"depends on whether {text} is empty, and it was taken not to be")
    if sign[-1:] == "+" and not is_set:
        return [Piece("", "quoted")] if is_quoted and not spread else []
    if sign[-1:] == "+" or (sign[-1:] == "-" and not is_set):
        pieces = _expand(operand, shell, mode) if is_quoted else _expand_tilde(operand, shell, mode)
        return pieces or [Piece("", "quoted" if is_quoted else "loose")]
    if sign[-1:] == "=" and not is_set:
        values = [expand_text(operand, shell, "quoted" if is_quoted else "bare")]
        shell.assign(name, {"0": values[0]})
    elif sign[-1:] == "?" and not is_set:
        values = [unknowns.mark_unknown(f"${name}")]
        shell.assign(name, {"0": values[0]})
    elif sign == ":" and spread:
        values = _slice_items(values if name not in "@*" else [shell.script, *values], operand, shell)
    elif sign and sign[-1] not in "-=?":
        values = [_edit_value(value, sign, operand, source, shell) for value in values]
    if not values and not spread:
        values = [""] if name in shell.variables else [unknowns.mark_unset(f"${name}")]
    if spread == "*" and is_quoted:
        values = [_get_separators(shell)[:1].join(values)]
    kind: PieceKind = "quoted" if is_quoted else "loose"
    pieces = [each for value in values for each in (Piece("", "break"), Piece(value, kind))]
    return pieces[1:]


def _select_values(match: re.Match[str], shell: Shell, is_spread: bool) -> list[str]:
    """Return the values that a parameter names: its items, keys or length, or those of the variable that it names."""
    items = shell.look_up(match["name"])
    if is_spread:
        values = list(items if match["prefix"] == "!" else items.values())
        return [str(len(values))] if match["prefix"] == "#" else values
    key = find_key(match["name"], match["index"], shell) if match["index"] else "0"
    values = [items[key]] if key in items else [] if unknowns.is_known(key) else [key]
    text = unknowns.drop_unset("".join(values))
    if match["prefix"] and not unknowns.is_known(text):
        return [text]
    if match["prefix"] == "#":
        return [str(len(text))]
    return list(shell.look_up(text).values())[:1] if match["prefix"] and text else values


def find_key(name: str, index: str, shell: Shell) -> str:
    """Return the key of the item that `name[index]` refers to."""
    text, variable = expand_text(index, shell), shell.find_variable(name)
    if variable.is_map:
        return text
    number = arithmetic.calculate(text, shell)
    if number is None:
        return unknowns.mark_unknown(f"${{{name}[{index}]}}")
    return str(number + len(variable.items) if number < 0 else number)


def _edit_value(value: str, sign: str, operand: str, source: str, shell: Shell) -> str:
    """Apply an operator of ${name...} to a value: a substring, a change of case, a replacement or a removal."""
    if unknowns.is_unset(value):
        return value
    value = unknowns.drop_unset(value)
    if not unknowns.is_known(value) or sign == "@":
        return unknowns.mark_unknown(source)
    if sign == ":":
        return "".join(_slice_items(list(value), operand, shell))
    if sign[0] in "^,":
        change, count = str.upper if sign[0] == "^" else str.lower, len(value) if len(sign) == 2 else 1
        return change(value[:count]) + value[count:]
    shell.reading.spend(len(value) ** 2 // 200)
    if sign[0] == "/":
        cut = (_hide_quoted(operand) + "/").index("/")
        pattern, new = expand_pattern(operand[:cut], shell), expand_text(operand[cut + 1 :], shell)
        return _replace_matches(value, sign, pattern, new)
    pattern, cuts = expand_pattern(operand, shell), list(range(len(value) + 1))
    for cut in reversed(cuts) if sign in ("##", "%") else cuts:
        gone, kept = (value[:cut], value[cut:]) if sign[0] == "#" else (value[cut:], value[:cut])
        if fnmatch.fnmatchcase(gone, pattern):
            return kept
    return value


def _replace_matches(value: str, sign: str, pattern: str, new: str) -> str:
    result, start = "", 0
    while start < len(value):
        ends = [len(value)] if sign == "/%" else range(len(value), start, -1)
        end = next((end for end in ends if fnmatch.fnmatchcase(value[start:end], pattern)), None)
        result, start = (result + new, end) if end else (result + value[start], start + 1)
        require_short(len(result))
        if sign == "/#" or (end and sign != "//"):
            break
    return result + value[start:]


def _slice_items(items: list[str], operand: str, shell: Shell) -> list[str]:
    """Return the items that ${name:offset:length} selects."""
    numbers = [arithmetic.calculate(part, shell) for part in expand_text(operand, shell).split(":")[:2]]
    if numbers[0] is None or numbers[-1] is None:
        return [unknowns.mark_unknown(operand)]
    rest = items[numbers[0] :] if numbers[0] >= -len(items) else []
    return rest[: numbers[1]] if len(numbers) == 2 else rest


def _get_separators(shell: Shell) -> str:
    return shell.variables["IFS"].items.get("0", " \t\n") if "IFS" in shell.variables else " \t\n"


def _split_fields(pieces: list[Piece], shell: Shell) -> Iterator[list[Piece]]:
    separators = _get_separators(shell)
    field: list[Piece] = []
    for piece in pieces:
        parts = re.split(f"[{re.escape(separators)}]", piece.text) if piece.kind == "loose" and separators else None
        for number, text in enumerate(parts or [piece.text]):
            if field and (number or piece.kind == "break"):
                yield field
                field = []
            if text or piece.kind == "quoted":
                field.append(Piece(text, piece.kind))
    if field:
        yield field


def _match_files(text: str, pieces: list[Piece], shell: Shell) -> list[str]:
    """Expand a * in the last part of a path, as in snapshots/*. Where nothing matches, the word stays."""
    folder, _, pattern = text.rstrip("/").rpartition("/")
    if not folder or "*" not in pattern or not any("*" in piece.text and piece.kind != "quoted" for piece in pieces):
        return [text]
    shell.reading.spend(100)
    try:
        names = os.listdir(Path(shell.call.folder, shell.call.on_host(folder)))
    except (OSError, ValueError):
        return [text]
    return [f"{folder}/{name}" for name in sorted(fnmatch.filter(names, pattern)) if name[0] != "."] or [text]
