"""Tells keys, tokens and passwords from other text: by name, by shape, and by where the same value also stands."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from sparkserve.core.command import HIDDEN, Command
from sparkserve.core.settings import Argument

_VARIABLE = re.compile(r"(?:^|_)(?:TOKEN|KEY|PASS|AUTH|PAT|CREDENTIALS?)$|API_?KEY|SECRET|PASSW(?:OR)?D", re.IGNORECASE)
# Stricter than for a variable, since flags and JSON have keys and tokens of other kinds, such as eos_token.
_FIELD = (
    r"(?:api|access|secret|private|auth|hf|hub|admin|bearer|session)[-_]?(?:key|token)s?"
    r"|passw(?:or)?d|secret|authorization|(?<![\w-])(?:--)?token"
)
_FLAG = re.compile(rf"(?:{_FIELD}|^--key)$", re.IGNORECASE)
_EMBEDDED = re.compile(
    r"""://[^\s/:@]*+:([^\s/@]++)@"""
    r"""|\bBearer +([\w.~+/=-]++)"""
    rf"""|(?:{_FIELD})\\?["']?(?:=| ?: ?)\\?["']?(?!Bearer )([^\s"'\\,&{{}}]++)"""
    r"""|(?-i:(?<![\w/.-])((?:hf_|gh[pos]_)[A-Za-z0-9]{20,}+|(?:sk|nvapi)-[\w-]{8,}+)(?!/))""",
    re.IGNORECASE,
)
_ASSIGNED = re.compile(r"""(?<![\w-])(?=(--[\w-]++(?=\s)|[\w-]++(?=["']?[=:]))["']?[=:]?\s*+["']?([^\s"',\]]++))""")
_KEY_LIST = re.compile(r"^apiKeys:(.*(?:\n[ \t]*-.*)*)", re.MULTILINE)
_SWITCH_VALUES = ("0", "1", "true", "false", "yes", "no", "on", "off", "none", "null")
# A shorter secret, such as "test", is too likely to be a part of other text by chance.
_SHORTEST_PART = 8
_SHORTEST_WHOLE = 3


def is_secret_variable(name: str) -> bool:
    return bool(_VARIABLE.search(name))


def is_secret_flag(argument: Argument) -> bool:
    """Return True if a flag's name looks like a secret's, so that a misspelt flag and another engine's count too."""
    return bool(_FLAG.search(argument.key or argument.flag))


def find_embedded(text: str) -> Iterator[str]:
    """Yield the secrets inside a text, such as the password in a URL, a bearer header, or a key in JSON."""
    found = (match[match.lastindex or 0] for match in _EMBEDDED.finditer(text))
    return (value for value in found if value.lower() not in _SWITCH_VALUES and not value.startswith("$"))


def collect_secrets(arguments: Sequence[Argument], env: Mapping[str, str]) -> set[str]:
    found = {value for argument in arguments if is_secret_flag(argument) for value in argument.values}
    found |= {value for name, value in env.items() if is_secret_variable(name) and not _is_setting(value)}
    texts = [*env.values(), *(value for argument in arguments for value in argument.values)]
    return found.union(*map(find_embedded, texts))


def find_in_program(words: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """Return the secrets in the command and variables of a program whose flags are not known."""
    found = {value for flag, value in itertools.pairwise(words) if flag.startswith("-") and _FLAG.search(flag)}
    return found.union(collect_secrets((), env), *map(find_embedded, words))


def _is_setting(value: str) -> bool:
    """Return True if a value is plainly no secret, as in USE_AUTH=yes, MAX_PASS=200 or SSH_KEY=/a/path."""
    return value.lower() in _SWITCH_VALUES or value.startswith(("/", "./")) or (value.isdecimal() and len(value) < 6)


def holds_secret(text: str, secrets: Collection[str]) -> bool:
    is_one = len(text) >= _SHORTEST_WHOLE and text in secrets
    return is_one or any(len(each) >= _SHORTEST_PART and each in text for each in secrets) or any(find_embedded(text))


def redact(text: str, secrets: Collection[str]) -> str:
    for secret in sorted({*secrets, *find_embedded(text)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_PART:
            text = text.replace(secret, HIDDEN)
        elif len(secret) >= _SHORTEST_WHOLE:
            text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, text)
    return text


def redact_document(text: str) -> str:
    """Return a whole config file with its secrets hidden: after a flag or a variable's name, or in a list of keys."""
    found = {match[2] for match in _ASSIGNED.finditer(text) if is_secret_variable(match[1].replace("-", "_"))}
    found.update(key for keys in _KEY_LIST.findall(text) for key in re.findall(r"""[^\s"'\[\],]{2,}""", keys))
    return redact(text, {each for each in found if not each.startswith("$")})


def conceal(
    start: Sequence[str], arguments: Sequence[Argument], env: Mapping[str, str], flags: Mapping[str, str | None]
) -> Command:
    """Build a Command with its secrets marked, and moved from flags to variables where the engine reads any.

    `flags` are the engine's own secret ones, each with the variable that does the same, if there is one.
    """
    known = collect_secrets(arguments, env) | {value for a in arguments if a.flag in flags for value in a.values}
    hidden = {name: value for name, value in env.items() if is_secret_variable(name) or holds_secret(value, known)}
    argv, words = list(start), set[str]()
    for argument in arguments:
        if (variable := flags.get(argument.flag)) and len(argument.values) == 1:
            hidden[variable] = argument.value
            continue
        is_key = argument.flag in flags or is_secret_flag(argument)
        words.update(value for value in argument.values if is_key or any(find_embedded(value)))
        argv += argument.words
    public = {name: value for name, value in env.items() if name not in hidden}
    return Command(tuple(argv), public, hidden, frozenset(words))
