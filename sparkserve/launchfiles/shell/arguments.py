"""Tidies the words that reach an engine into those that their author meant."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sparkserve.core.engine import Engine
from sparkserve.core.settings import Argument
from sparkserve.core.table import Flag, Table
from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash import pasted
from sparkserve.launchfiles.shell.invocation import Call, explain_limit

_FLAG_AND_VALUE = re.compile(r"(--[\w.-]+|-[a-z]{1,5})\s+(\S.*)", re.DOTALL)
_SWITCH_VALUES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_MOST_WORDS = 5000
_LIST_FIX = "Give each flag and each value as a word or an item of its own, with no backslash."


def tidy_arguments(call: Call, engine: Engine, table: Table) -> tuple[list[Argument], Call]:
    """Return the engine's arguments with typing mistakes mended, and the call with a caveat for each change.

    Only the model is left without a flag.
    """
    if len(call.words) > _MOST_WORDS:
        raise explain_limit(f"gives an engine more than {_MOST_WORDS:,} words")
    words, call = _mend_words(complete_switches(call, table), table)
    arguments = list(_split_inline_switches(engine.read(words, {}, table).arguments, table))
    kept: list[Argument] = []
    model = _choose_model(arguments, engine)
    for before, argument in zip([None, *arguments], arguments, strict=False):
        word = argument.value
        if argument.flag or argument is model:
            kept.append(argument)
        elif not unknowns.is_known(word):
            if unknowns.drop_unset(word) or any(each.kind == "missing variables" for each in call.caveats):
                text = f"passes {word}, which is not known without running it, and was left out"
                call = call.add_caveat("missing flags", text, word=word)
        elif before and before.flag and not before.values and word.lower() in _SWITCH_VALUES:
            opposite = f"--no-{before.flag[2:]}"
            if not _SWITCH_VALUES[word.lower()]:
                kept[-1:] = [Argument.of(opposite)] if opposite in table.flags else []
            has_flag = kept and kept[-1].flag in (before.flag, opposite)
            fix = f"Write {kept[-1].flag} alone." if has_flag else "Leave both out."
            text = f"gives {before.flag} the value {word}, and it takes none"
            call = call.add_caveat("damage", text, fix, before.words[0])
        else:
            fix = "Remove it, or quote the value that it is a part of."
            call = call.add_caveat("damage", _describe_stray_word(word, kept), fix, word)
    return kept, call


def complete_switches(call: Call, table: Table) -> Call:
    """Return the call with `on` after each flag that was once a switch, and would now swallow the next flag."""
    words: list[str] = []
    for word, following in itertools.pairwise([*call.words, "--"]):
        words.append(word)
        flag = _find_flag(word, table)
        if flag and flag.takes == "one" and "on" in flag.choices and following.startswith("-"):
            words.append("on")
            text = f"gives {word} no value, which it needs in {table.engine} {table.release}"
            call = call.add_caveat("damage", text, f"Write {word} on.", word)
    return replace(call, words=tuple(words))


def _find_flag(word: str, table: Table) -> Flag | None:
    """Return the flag that a word is a whole spelling of."""
    flags = (table.flags[name] for name in table.matches(word) if word in (name, *table.flags[name].aliases))
    return next(flags, None) if word.startswith("-") else None


def find_model(arguments: Sequence[Argument], engine: Engine) -> str | None:
    if engine.launch_rules:
        return engine.launch_rules.find_model(arguments)
    flags = ("", *engine.traits.flags.model)
    return next((a.value for flag in flags for a in reversed(arguments) if a.flag == flag and a.value), None)


def _describe_stray_word(word: str, earlier: Sequence[Argument]) -> str:
    """Describe a word that belongs to no flag.

    A word that is long, or mixes letters and digits, is not shown, since it may be an API key.
    """
    is_plain = len(word) < 16 and not re.search(r"\d.*[a-z]|[a-z].*\d", word.lower())
    shown = f" {word!r}" if is_plain else ""
    after = next((f" after {each.flag}" for each in reversed(earlier) if each.flag), "")
    return f"has a stray word{shown}{after}"


def _mend_words(call: Call, table: Table) -> tuple[list[str], Call]:
    """Return the call's words with stray = signs, missing dashes and comments mended, and the call with caveats."""
    words: list[str] = []
    for word in call.words:
        if word == "=" and words and words[-1].startswith("--"):
            call = call.add_caveat("damage", f"has spaces around the = of {words[-1]}", "Remove the =.", word)
            continue
        if len(word) > 4 and f"-{word.partition('=')[0]}" in table.flags and not table.matches(word):
            text = f"has one dash where -{word.partition('=')[0]} needs two"
            call, word = call.add_caveat("damage", text, "Add the dash.", word), f"-{word}"
        if table.whole_flags and word[:2] == "--" and not table.matches(word) and table.matches(word[1:]):
            text = f"has two dashes where {word[1:]} takes one"
            call, word = call.add_caveat("damage", text, "Remove one.", word), word[1:]
        mended, call = _mend_word(word, call)
        words += mended
    if (uncommented := list(_drop_comments(words, table))) != words:
        text = "has a # comment where no shell reads it, so its words reach the engine"
        call = call.add_caveat("damage", text, "Move the comment out of the command.")
    return uncommented, call


def _mend_word(word: str, call: Call) -> tuple[list[str], Call]:
    """Mend a word that holds a stray backslash, a space or a second word, as in a list that no shell reads."""
    bare = word.strip(" \t\n\\\u00a0")
    if word != bare and (not bare or re.match(r"--[a-z]|-[a-z]{1,5}$", bare)) and word.strip(" ") != "\\n":
        call = call.add_caveat("damage", "has a backslash or a space that becomes part of a word", _LIST_FIX)
        if not bare:
            return [], call
        word = bare
    word, caveats = pasted.mend_dashes(word, call.place)
    call = replace(call, caveats=call.caveats.union(caveats)) if caveats else call
    if match := _FLAG_AND_VALUE.fullmatch(word):
        call = call.add_caveat("damage", f"has {match[1]} and what follows it in one word", _LIST_FIX)
        return [match[1], *([match[2].strip("'")] if " --" not in match[2] else match[2].split())], call
    return [word], call


def _drop_comments(words: Sequence[str], table: Table) -> Iterator[str]:
    """Yield the words that are not part of a # comment.

    Line ends are gone by now, so a comment is taken to last until the next flag that it does not start with.
    """
    is_comment = False
    for before, word in itertools.pairwise(["", *words]):
        if word.startswith("#") and not ((flag := _find_flag(before, table)) and flag.takes != "nothing"):
            is_comment = True
        elif is_comment and before != "#" and (word.startswith("--") or _find_flag(word, table)):
            is_comment = False
        if not is_comment:
            yield word


def _split_inline_switches(arguments: Sequence[Argument], table: Table) -> Iterator[Argument]:
    """Yield the arguments with `--switch=true` split into `--switch true`, which is the same mistake."""
    for argument in arguments:
        flag = table.flags.get(argument.flag)
        takes = flag.takes if flag else None
        if takes == "nothing" and argument.value.lower() in _SWITCH_VALUES:
            yield from (Argument.of(argument.flag), Argument("", argument.values, argument.values))
        elif takes in ("many", "optional") and len(argument.values) > 1 and unknowns.is_unset(argument.values[-1]):
            yield replace(argument, values=argument.values[:-1], words=argument.words[:-1])
        else:
            yield argument


def _choose_model(arguments: Sequence[Argument], engine: Engine) -> Argument | None:
    """Return the word without a flag that is the model. After a flag that names one, any such word is stray."""
    if engine.launch_rules:
        return None
    if arguments and not arguments[0].flag and unknowns.drop_unset(arguments[0].value):
        return arguments[0]
    if any(argument.flag in engine.traits.flags.model for argument in arguments):
        return None
    loose = [a for a in arguments if not a.flag and a.value.lower() not in _SWITCH_VALUES]
    return next((a for a in loose if "/" in a.value), loose[0] if loose else None)
