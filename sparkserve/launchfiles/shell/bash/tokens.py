"""Cuts a script into words and operators. It lets the usual damage of pasted text through, for pasted.py to mend."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sparkserve.core.errors import InputError
from sparkserve.launchfiles.shell.caveats import Caveats, Place
from sparkserve.launchfiles.shell.invocation import require_shallow

ODD_SPACES = "\u00a0\u2000-\u200d\u202f\u205f\u2060\u3000\ufeff"
PLACEHOLDER = r"<[A-Za-z](?:[\w .:/-]{0,60}[\w.])?>"
CURLY_QUOTED = (
    '[\u201c\u201d\u201e][^\u201c\u201d"\n]{0,2000}+[\u201c\u201d"]'
    "|[\u2018\u2019][^\u2018\u2019'\n]{0,2000}+[\u2018\u2019']"
)
# JSON whose own quotes the shell would take away.
LOOSE_JSON = re.compile(r"""("?)(\{"[\w.-]++" ?:(?:(?! --)[^\n]){0,2000}\})\1(?!\S)""")
_BLANK = f"[ \t{ODD_SPACES}]"
_BETWEEN_WORDS = re.compile(
    rf"""(?P<space>[ \t\r\f\v]+)
    |(?P<odd_space>[{ODD_SPACES}]+)
    |(?P<comment>\#[^\n]*)
    |(?P<glued_join>(?<=\S)\\\n(?=--))
    |(?P<join>\\(?:\n(?:>[ \t]+(?=--))?|\Z))
    |(?P<loose_join>\\(?:\\|{_BLANK}++(?:\#[^\n]*)?)\n)
    |(?P<backquote_join>(?<=\ )`\n)
    |(?P<stray_backslash>\\{_BLANK}++(?=\S))
    |(?P<newline>\n)
    |(?!{PLACEHOLDER}|[<>]\()(?P<redirect>(?:\d{{1,3}}|&)?(?:<<<|<<-?|>>|[<>]&|>\||<>|[<>]))
    |(?!\(\()(?P<operator>&&|\|\||\|&|;;&|;;|;&|[;&|()])""",
    re.VERBOSE,
)
_PIECE = re.compile(
    rf"""(?P<group>\$?['"]|`|[$<>?*+@!=]\(|\$\{{)
    |{PLACEHOLDER}|(?<![^\W\d])(?:{CURLY_QUOTED})
    |\\\n(?=[^\s\#])(?!--)|\\(?!\\\n|{_BLANK}++(?:\n|--|\#))[^\n]
    |[\w/.,:-]+|[^ \t\n\r\f\v;&|()<>\\{ODD_SPACES}]""",
    re.VERBOSE,
)
_FLAT_GROUPS = {
    "'": re.compile(r"[^']*+'"),
    "$'": re.compile(r"(?:\\.|[^'\\])*+'", re.DOTALL),
    "`": re.compile(r"(?:\\.|[^`\\])*+`", re.DOTALL),
}
_OPENING = re.compile(r"""\$?['"]|`|\$\{|.?\(\(?""")
_INNER = r"""\\.|(?P<group>\$?['"]|`|\$[({]"""
_INSIDE = {
    '"': re.compile(r'\\.|(?P<group>`|\$[({])|(?P<end>")', re.DOTALL),
    "{": re.compile(rf"{_INNER})|(?P<end>\}})", re.DOTALL),
    "((": re.compile(rf"{_INNER}|\()|(?P<end>\))", re.DOTALL),
    "(": re.compile(
        rf"""{_INNER}|\()|(?P<end>\))|(?<=[\s(])#[^\n]*|<<<|<<-? *\\?['"]?(?P<mark>[A-Za-z_]\w*)""", re.DOTALL
    ),
}
_IN_TEST = re.compile(r"(?:\s|\\\n)*+(&&|\|\||[()<>])?")
_MOST_SENTENCES = 20  # each costs a search to the end of the text
_REGEX_PIECE = re.compile(r"""(?P<group>['"(]|\$\{)|\\.|[^\s)]""")


@dataclass(frozen=True)
class Token:
    kind: str  # "word", or the name of a group in _BETWEEN_WORDS
    text: str
    place: Place
    column: int = 0
    parts: tuple[str, ...] = ()  # the words inside [[ ]]; of a redirect, its target and then any here-document
    caveats: Caveats = frozenset()


class Unclosed(InputError):
    def __init__(self, where: object = "The script") -> None:
        message = f"{where} has a quote or a bracket that is never closed."
        super().__init__(message[0].upper() + message[1:], "Close it.")


def scan(text: str, place: Place, noise: re.Pattern[str] | None = None) -> Iterator[Token]:
    """Yield the tokens of a script.

    `noise` matches what to pass over at the start of a command's line, such as a prompt.
    """
    position, line_start, sentences, is_fresh = 0, 0, 0, True
    line: list[Token] = []
    while position < len(text):
        start = position
        if is_fresh and noise and (skipped := noise.match(text, position)):
            start = position = skipped.end()
        try:
            kind, position, parts = _read_token(text, position)
        except Unclosed:
            if not noise or any(re.search(r"^-|=|^serve$", token.text) for token in line) or not line:
                raise Unclosed(place) from None
            # Pasted text with no flag and no assignment before its open quote is a sentence.
            kind, parts, line = "space", (), []
            position = end if (end := text.find("\n", position)) >= 0 else len(text)
            if (sentences := sentences + 1) > _MOST_SENTENCES:
                raise Unclosed(place) from None
        if kind != "space":
            spelling = text[start:position]
            if kind == "redirect":  # its target is in its parts
                spelling = spelling.removesuffix(parts[0]).strip()
            line.append(Token(kind, spelling, place, start - line_start, parts))
        if is_fresh := kind == "newline":
            position = _attach_documents(line, text, position)
            yield from line
            line = []
        if breaks := text.count("\n", start, position):
            place, line_start = place.below(breaks), text.rindex("\n", start, position) + 1
    yield from line


def skip_group(text: str, start: int, depth: int = 0) -> int:
    """Return the position after the quotes, substitution or brackets that open at `start`."""
    require_shallow(depth)
    opening = match[0] if (match := _OPENING.match(text, start)) else "("
    if opening in _FLAT_GROUPS:
        if not (match := _FLAT_GROUPS[opening].match(text, start + len(opening))):
            raise Unclosed
        return match.end()
    kind = "((" if opening.endswith("((") else opening[-1]
    position = start + (opening.index("(") + 1 if "(" in opening else len(opening))
    while match := _INSIDE[kind].search(text, position):
        if match.lastgroup == "end":
            return match.end()
        position = match.end()
        if match.lastgroup == "group":
            position = skip_group(text, match.start(), depth + 1)
        elif match.lastgroup == "mark" and not re.match(r"\s*\)", text[position : position + 9]):
            position = _find_document_end(text, position, match["mark"], closing=r"(?=\)|$)")[1]
    raise Unclosed


def _read_token(text: str, start: int) -> tuple[str, int, tuple[str, ...]]:
    """Return the kind, the end and the parts of the token at `start`."""
    if start == len(text):
        return "space", start, ()
    if match := _BETWEEN_WORDS.match(text, start):
        if match.lastgroup != "redirect":
            return str(match.lastgroup), match.end(), ()
        target = match.end()
        while text[target : target + 1] in (" ", "\t"):
            target += 1
        end = _skip_word(text, target)
        return "redirect", end, (text[target:end],)
    if match := LOOSE_JSON.match(text, start):
        return "word", match.end(), ()
    if text.startswith("((", start):
        return "word", skip_group(text, start), ()
    if text.startswith(("[[ ", "[[\n"), start):
        return "word", *_read_test(text, start + 2)
    return "word", max(_skip_word(text, start), start + 1), ()


def _skip_word(text: str, position: int, pieces: re.Pattern[str] = _PIECE) -> int:
    while piece := pieces.match(text, position):
        position = skip_group(text, position) if piece["group"] else piece.end()
    return position


def _read_test(text: str, position: int) -> tuple[int, tuple[str, ...]]:
    """Return the end of a [[ ]] test, and the words inside it."""
    words: list[str] = []
    while gap := _IN_TEST.match(text, position):
        is_regex = words[-1:] == ["=~"]
        if gap[1] and not is_regex:
            words.append(gap[1])
            position = gap.end()
            continue
        start = gap.start(1) if gap[1] else gap.end()
        position = _skip_word(text, start, _REGEX_PIECE if is_regex else _PIECE)
        if position == start:
            break
        if text[start:position] == "]]":
            return position, tuple(words)
        words.append(text[start:position])
    raise Unclosed


def _attach_documents(line: list[Token], text: str, position: int) -> int:
    """Attach to each << of a line its here-document, and return the position where the script goes on."""
    for number, token in enumerate(line):
        if token.kind == "redirect" and token.text.lstrip("0123456789") in ("<<", "<<-"):
            end, after = _find_document_end(text, position, re.sub(r"""['"\\]""", "", token.parts[0]))
            body = re.sub(r"(?m)^\t+", "", text[position:end]) if token.text.endswith("-") else text[position:end]
            line[number], position = replace(token, parts=(token.parts[0], body)), after
    return position


def _find_document_end(text: str, position: int, mark: str, closing: str = r"$\n?") -> tuple[int, int]:
    match = re.compile(rf"^\t*+{re.escape(mark)}{closing}", re.MULTILINE).search(text, position)
    return match.span() if match else (len(text), len(text))
