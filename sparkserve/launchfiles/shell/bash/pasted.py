"""Mends what copying and editing do to a command, so that it reads as its author meant. Each mending is noted."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash.tokens import CURLY_QUOTED, LOOSE_JSON, PLACEHOLDER, Token
from sparkserve.launchfiles.shell.caveats import Caveat, Kind, Place

# What may stand around a pasted command, at the start of a line.
NOISE = re.compile(
    r"""[ \t]*+(?:
        (?:\([\w./-]+\)\ )?(?:[^\x00-\x7f]\ ?)?
            (?:\[?[\w.-]++@[\w.-]++[:\ ][^\n$\#%]*+|(?:ba|z)?sh-[\d.]+)[$\#%]\ +  # user@host:~$
        |(?:\([\w./-]+\)\ )?(?:[~/][\w./-]*+\ ?)?[$%\u276f\u279c]\ +|>+\ +(?=\S+\ +\S)|!(?=\w)  # a bare prompt
        |(?:[A-Z][a-z]*+(?:[,:.!?]|['\u2019][a-z]+)?(?=\s)|\*\*|[-*]\ |\d+\.(?![!-~])
            |[^\x00-\x7f\s\u2010-\u2015\u2212\u200b]
            |[a-z][\w\ ,.]*?[a-z]['\u2019](?:s|t|m|re|ve|ll|d)\b  # a sentence
            |(?!(?:if|elif|then|else|do|while|until|for|case|time|function)\b)
                [a-z][a-z\ ,.-]*+(?<=\ )\((?=\w)  # an aside in brackets
            |(?:if|for|while|until|case|then|do|done|else)(?:\ [a-z]+,?){4}(?![^\n]*[$;=]|[^\n]*\n\s*do\b)
            |\([\w\ ]+pid=\d+\)|\[?(?:INFO|WARNING|ERROR|DEBUG)\b(?!=)|\[\d{4}-|File\ "|---+$  # a log
            |[A-Z][A-Za-z]++\ [A-Z][a-z]++\ |={3}  # an image's banner
            |[\w.]*(?:Error|Exception|Warning):\ |[\w.=\ ]{0,200}\w\((?![()]|\ \))  # a traceback
        )[^\n]*
    )""",
    re.VERBOSE | re.MULTILINE,
)
_DASH = "\u2010-\u2015\u2212"
_DASHED_FLAG = re.compile(rf"(?=[\w-]{{0,60}}[{_DASH}])([-{_DASH}]{{1,2}})([A-Za-z][\w{_DASH}-]*)")
_QUOTED_OR_ODD = re.compile(
    rf"""(?P<json>'[{{\[][^'"]*+')|'[^']*+'|"(?:\\.|[^"\\])*+"|\\.|(?P<curly>{CURLY_QUOTED})|(?P<blank>{PLACEHOLDER})""",
    re.DOTALL,
)
_STRAIGHT = str.maketrans("\u201c\u201d\u201e\u2018\u2019", '"""\'\'')
_FLAG = re.compile(rf"[-{_DASH}]{{1,2}}[A-Za-z]")
_IMAGE = re.compile(r"""["']?(\$\{?\w*IMAGE\w*\}?|\w[\w.-]*/[\w./-]+:[\w.-]+)["']?""")
_CONTENT = ("word", "redirect", "operator")  # the kinds of token that a command is made of
_OPENERS = frozenset({"if", "elif", "while", "until", "for", "case", "then", "do", "else", "{", "function"})
_GAPS = {
    "odd_space": ("has a non-breaking or invisible space, and bash takes that for a letter", "Type a plain space."),
    "loose_join": (
        "has a trailing space, a comment or a second backslash after its backslash, so the command does not continue",
        "End the line with one backslash.",
    ),
    "backquote_join": ("ends in a backquote, which continues a line only in PowerShell", "Use a backslash."),
    "glued_join": ("has no space before its backslash, so two words become one", "Put a space before the backslash."),
    "stray_backslash": ("has a backslash in its middle, which makes a space part of a word", "Remove the backslash."),
}
_BREAKS = {
    "comment": ("is a comment inside a continued command, which ends there", "Move the comment above the command."),
    "blank": ("is a blank line inside a continued command, which ends there", "Remove the blank line."),
    "hidden": ("has its backslash inside a comment, so the command ends there", "Move the comment above the command."),
    "lost": ("has no backslash at its end, so the lines below do not continue the command", "Add the backslash."),
}


def mend(tokens: Iterable[Token]) -> list[Token]:
    """Return the tokens with broken lines joined and damaged words mended.

    Only words, redirects, operators and the newlines that end a command are left.
    """
    lines: list[list[Token]] = []
    skipped: list[Token] = []  # the comments and newlines since the last word
    for line in _split_lines(tokens):
        content = [number for number, token in enumerate(line) if token.kind in _CONTENT]
        if not content:
            skipped += line
            continue
        if lines and _continues(lines[-1], skipped, line[content[0] :]):
            lines[-1][-1] = _mark_break(lines[-1], skipped)
            lines[-1] += line[: content[-1] + 1]
        else:
            if lines:
                lines[-1] += skipped[:1]
            lines.append(line[: content[-1] + 1])
        skipped = line[content[-1] + 1 :]
    if lines:
        lines[-1] += skipped[:1]
    return [token for line in lines for token in _mend_line(line)]


def mend_dashes(word: str, place: Place) -> tuple[str, list[Caveat]]:
    """Return a flag with its typographic dashes made plain, and a caveat if it had any."""
    if not (match := _DASHED_FLAG.match(word)):
        return word, []
    flag = ("-" if len(match[1]) == 1 and len(match[2]) <= 2 else "--") + re.sub(f"[{_DASH}]", "-", match[2])
    caveat = Caveat(place, "damage", f"has a typographic dash in {flag}", "Type plain hyphens.")
    return flag + word[match.end() :], [caveat]


def _split_lines(tokens: Iterable[Token]) -> Iterator[list[Token]]:
    line: list[Token] = []
    for token in tokens:
        line.append(token)
        if token.kind == "newline":
            yield line
            line = []
    yield line


def _continues(command: list[Token], skipped: list[Token], line: list[Token]) -> bool:
    """Return True if `line` was meant to continue `command`.

    A line that starts with a flag is no command of its own. Nor is one that is indented under a list of flags.
    """
    first = next(token for token in command if token.kind in _CONTENT)
    if command[-1].kind != "word" or first.text in _OPENERS or command[-1].text in _OPENERS or line[0].kind != "word":
        return False
    if any(token.kind == "operator" and token.text == ")" for token in line):  # a pattern of `case`
        return False
    if _FLAG.match(line[0].text):
        return True
    is_option_list = first.text in ("docker", "podman", "sudo") and "run" in (token.text for token in command[:4])
    if is_option_list and _IMAGE.fullmatch(line[0].text):
        return True
    was_continued = skipped[0].kind.endswith("join")
    is_value = len(line) < 3 or line[1].kind.endswith("join") or line[0].text[0] in "'\""
    lacks_value = command[-1].text == "serve" or (is_value and bool(_FLAG.match(command[-1].text)))
    return (was_continued or lacks_value) and line[0].column > first.column


def _mark_break(command: list[Token], skipped: list[Token]) -> Token:
    """Return the command's last token, with a caveat on what broke the command after it."""
    last = command[-1]
    if skipped[0].kind == "comment" and skipped[0].text.endswith("\\"):
        return _add_caveat(last, last.place, "damage", *_BREAKS["hidden"])
    if not skipped[0].kind.endswith("join"):
        is_mark = last.text == "^"  # how cmd.exe continues a line
        return _add_caveat(replace(last, kind="join") if is_mark else last, last.place, "damage", *_BREAKS["lost"])
    culprit = next(token for token in skipped if token.kind in ("comment", "newline"))
    return _add_caveat(last, culprit.place, "damage", *_BREAKS["comment" if culprit.kind == "comment" else "blank"])


def _mend_line(line: list[Token]) -> Iterator[Token]:
    """Yield a line's tokens with its words mended. Damage between words is noted on the word that follows."""
    waiting: list[Caveat] = []
    for token in line:
        if token.kind in _GAPS and token is not line[-1]:
            waiting.append(Caveat(token.place, "damage", *_GAPS[token.kind]))
        waiting += token.caveats
        if token.kind == "word":
            yield _mend_word(replace(token, caveats=frozenset(waiting)))
            waiting = []
        elif token.kind in ("redirect", "operator"):
            yield token
    yield Token("newline", "\n", line[-1].place)


def straighten_quotes(text: str) -> str:
    """Return the text with each pair of curly quotes made straight, unless straight ones enclose it."""
    return _QUOTED_OR_ODD.sub(lambda match: match[0].translate(_STRAIGHT) if match.lastgroup else match[0], text)


def _mend_word(token: Token) -> Token:
    text, caveats = mend_dashes(token.text, token.place)

    def mend_part(match: re.Match[str]) -> str:
        if match["blank"]:
            caveats.append(Caveat(token.place, "guess", f"has the placeholder {match[0]}", "Put the real value there."))
            return unknowns.mark_unknown(match[0])
        straight = match[0].translate(_STRAIGHT) if match.lastgroup else match[0]
        if straight != match[0]:
            damage = "has typographic (curly) quotes, and bash takes them for letters"
            caveats.append(Caveat(token.place, "damage", damage, "Type straight quotes."))
        return straight

    if loose := LOOSE_JSON.fullmatch(text):
        damage = "has JSON whose double quotes bash takes away"
        caveats.append(Caveat(token.place, "damage", damage, "Put single quotes around it."))
        text = '"{}"'.format(loose[2].replace("\\", "\\\\").replace('"', '\\"'))
    elif not token.parts and not re.search(r"[$=]\(|^\(\(", text):  # what is in brackets is mended when it is read
        text = _QUOTED_OR_ODD.sub(mend_part, text)
    return replace(token, text=text, caveats=token.caveats.union(caveats))


def _add_caveat(token: Token, place: Place, kind: Kind, text: str, fix: str) -> Token:
    return replace(token, caveats=token.caveats | {Caveat(place, kind, text, fix)})
