"""Extracts details from an error: the fix that it names, the nearest valid word, and the packages in conflict."""

import difflib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping

from sparkserve.catalog import profiles
from sparkserve.core.engine import Engine, list_names
from sparkserve.core.errors import closest
from sparkserve.core.table import Table, plain
from sparkserve.diagnosis import incidents
from sparkserve.diagnosis.incidents import Frame
from sparkserve.engines import log_lines, registry
from sparkserve.engines.installed import releases

# The values that a signature may use without capturing them. Each is a property of Clues.
NAMES = ("advice", "caller", "callee", "choices", "controls", "nearest", "origin", "successor")

_LONGEST_ADVICE = 260
_LONGEST_MESSAGE = 6000
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+(?!\d+\.\d)|\n|\s{3,}|\s*\[type=.*")
_VERBS = (
    r"(?:try|set|unset|use|pass|add|remove|drop|omit|specify|provide|disable|enable|increase|decrease|reduce|lower"
    r"|raise|install|reinstall|upgrade|update|downgrade|run|re-?run|re-?launch|launch|restart|rebuild|switch|choose"
    r"|consider|turn|make sure|ensure|export|change|either)"
)
_ADVICE = re.compile(
    rf"(?i)(?:^|[,:(] ?|\bplease |\byou (?:can|may|should|must|need to|might) (?:also )?){_VERBS}\b(?! of\b)"
    r"|\bpip3? install\b|\b(?:must|should|to) be (?:set|enabled|disabled|specified|provided)\b|\brequires? `?--"
)
# These tell how to debug an error, and come with every error of their library.
_BOILERPLATE = re.compile(
    r"LAUNCH_BLOCKING|USE_CUDA_DSA|TORCHDYNAMO_VERBOSE|TORCH_LOGS|_DEBUG=|LOGGING_LEVEL|suppress_errors"
    r"|(?i:\b(?:issue|bug report|stack ?trace|for (?:more|further) )|\bthe logs\b)"
)
_ERROR_TYPE = re.compile(r"^(?:[\w.]*(?:Error|Exception): )?(?:\d+ validation errors? for \w+\s+)?(?:Value error, )?")
_NAME = re.compile(r"(?<![\w./-])[`']?(--[a-z][\w-]+|[a-z]+(?:_[a-z0-9]+)+)(?![\w/(-])[`']?")
_CHOICES = re.compile(
    r"(?i)(?:cho+se from|one of|(?:valid|supported|available|allowed|possible)(?: \w+){0,3}(?: are|:)"
    r"|input should be(?= '))\W{0,4}(?:dict_keys\W+)?(?P<list>[\w.'\" +/-]+(?:,[\w.'\" +/-]+)+)"
)
_OWN_OPTIONS = {"context": "--context", "speculation": "--draft off"}


class Clues:
    """The details of one error that a signature's text can use. Each is worked out only when it is asked for."""

    def __init__(
        self, message: str, frames: list[Frame], values: Mapping[str, str], engine: Engine | None, version: str | None
    ) -> None:
        self._message = message[:_LONGEST_MESSAGE].partition(log_lines.STOCK_ADVICE)[0]
        self._frames = frames
        self._values = values
        self._engine = engine
        self._version = version

    def look_up(self, name: str) -> str | None:
        return self._values.get(name) or (getattr(self, name) if name in NAMES else None)

    @functools.cached_property
    def advice(self) -> str | None:
        """Return the message's sentences that say what to do, with the engine's inner names spelled as flags."""
        sentences = (_ERROR_TYPE.sub("", each.strip()) for each in _SENTENCE_END.split(self._message))
        advice = ""
        for sentence in dict.fromkeys(sentences):
            if _ADVICE.search(sentence) and not _BOILERPLATE.search(sentence):
                longer = f"{advice} {_NAME.sub(self._spell_flag, sentence).rstrip('.;:')}."
                advice = longer if len(longer) <= _LONGEST_ADVICE else advice
        return advice.strip() or None

    @functools.cached_property
    def controls(self) -> str | None:
        """Return the flags that the message names, and those of the features that it names."""
        named = [self._find_flag(word) for word in _NAME.findall(self._message)]
        features = [name for words, name in log_lines.FEATURES.items() if re.search(words, self._message, re.I)]
        flags = [self._add_own_option(registry.name_flag(name, self._engine)) for name in features]
        others = [self._add_choices(flag) for flag in named if flag and not any(flag in each for each in flags)]
        return "; ".join([*dict.fromkeys([*others, *flags])][:3]) or None

    @functools.cached_property
    def choices(self) -> str | None:
        """Return the valid values that the message lists, the closest to the wrong word first."""
        word = plain(self._values.get("word", ""))
        names = sorted(self._list_choices(), key=lambda name: -difflib.SequenceMatcher(None, word, plain(name)).ratio())
        return ", ".join(names[:6]) + (" and others" if len(names) > 6 else "") or None

    @functools.cached_property
    def nearest(self) -> str | None:
        """Return "Did you mean ...?" with the valid value closest to the wrong word."""
        names = {plain(name): name for name in self._list_choices()}
        match = closest(plain(self._values.get("word", "")), names)
        return f"Did you mean {names[match]}?" if match else None

    @functools.cached_property
    def successor(self) -> str | None:
        """Return advice on what to write in place of a flag or variable that the engine does not know."""
        word = self._values.get("word", "")
        for rename in profiles.load_rulebook().renames:
            if rename.old == word and (not self._engine or rename.engine in list_names(self._engine)):
                new = rename.new.replace("{}", "VALUE")
                return f"Use {new} in its place." if new else "Remove it; it is no longer needed."
        if not (self._engine and word.startswith("-")):
            return None
        if advice := self._tables[0].removed.get(word):
            return f"It was removed: {advice.rstrip('.')}."
        versions = releases.list_versions(self._engine)
        tables = {each: releases.load_table(self._engine, each).flags for each in versions}
        spellings = {each: {*flags, *(a for f in flags.values() for a in f.aliases)} for each, flags in tables.items()}
        if having := [each for each in versions if word in spellings[each]]:
            if having[-1] != versions[-1]:
                return f"It was dropped after {self._engine.title} {having[-1]}, so remove it."
            return f"{self._engine.title} {having[0]} has it: upgrade to a newer release, or remove it."
        match = closest(word, self._tables[0].flags)
        return f"Did you mean {match}? Otherwise remove it, or upgrade if it is newer." if match else None

    @property
    def caller(self) -> str | None:
        """Return the package whose code used the missing name or module of another."""
        packages = (frame.package for frame in reversed(self._frames))
        return next((package for package in packages if package and package != self.callee), None)

    @property
    def callee(self) -> str | None:
        """Return the package that was asked: the one that the message names, or that the last line of code calls."""
        if path := self._values.get("path"):
            return incidents.find_package(path)
        if module := self._values.get("module"):
            return module.partition(".")[0]
        called = re.findall(r"(?<![\w.])(\w+)\.[\w.]+\(", self._frames[-1].source) if self._frames else []
        return next((name for name in called if any(frame.package == name for frame in self._frames)), None)

    @property
    def origin(self) -> str | None:
        """Return the file and function where the exception was raised."""
        frame = next((each for each in reversed(self._frames) if not each.function.startswith("__getattr")), None)
        return f"{frame.path.rpartition('-packages/')[2][-120:]} ({frame.function})" if frame else None

    @functools.cached_property
    def _tables(self) -> list[Table]:
        if self._engine and self._version:
            return [releases.describe_version(self._engine, self._version).table]
        return [releases.load_newest_table(engine) for engine in self._list_engines()]

    def _list_engines(self) -> list[Engine]:
        return [self._engine] if self._engine else registry.list_torch_engines()

    def _load_older_tables(self) -> Iterator[Table]:
        for engine in self._list_engines():
            yield from (releases.load_table(engine, each) for each in reversed(releases.list_versions(engine)))

    def _list_choices(self) -> list[str]:
        if not (found := _CHOICES.search(self._message)):
            return []
        words = (re.match(r"[\w+/-]+(?:\.\w+)*", each.strip(" '\"")) for each in re.split(",| or ", found["list"]))
        return [word[0] for word in words if word and not log_lines.OTHER_MAKERS.search(word[0])]

    def _find_flag(self, word: str) -> str | None:
        if word.startswith("--"):
            return word
        flag = f"--{word.replace('_', '-')}"
        return flag if any(flag in table.flags for table in self._tables) else None

    def _spell_flag(self, word: re.Match[str]) -> str:
        flag = self._find_flag(word[1])
        if not flag or flag == word[1]:
            return word[0]
        is_followed_by_value = re.match(r"=| ?\d", word.string[word.end() :])
        return flag if is_followed_by_value else self._add_own_option(flag)

    def _add_own_option(self, flag: str) -> str:
        """Return the flag followed by sparkserve's option for the same setting, if there is one."""
        for setting, option in _OWN_OPTIONS.items():
            if flag in registry.name_flag(setting, self._engine).split():
                return f"{flag} (sparkserve: {option})"
        return flag

    def _add_choices(self, flag: str) -> str:
        tables = itertools.chain(self._tables, self._load_older_tables())
        choices = next((table.flags[flag].choices for table in tables if flag in table.flags), ())
        return f"{flag} (one of {', '.join(choices)})" if 0 < len(choices) <= 6 else flag
