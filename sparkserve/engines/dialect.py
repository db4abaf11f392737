"""What the engines' command lines have in common: flags to settings, and back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from sparkserve.core import secrets
from sparkserve.core.command import Command, Site
from sparkserve.core.engine import Engine
from sparkserve.core.plan import Plan
from sparkserve.core.release import Install
from sparkserve.core.settings import DRAFT_SETTINGS, Argument, Given, Misspelt, Settings
from sparkserve.core.table import Table
from sparkserve.core.traits import Abilities, FlagNames, LogMarks, Traits
from sparkserve.engines.options import Option, mapping, named_path, spelled

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)")


USUAL_FLAGS = FlagNames(
    model=("--model", "--model-path"),
    revision="--revision",
    served_name="--served-model-name",
    host="--host",
    port="--port",
    api_key="--api-key",
    config_file="--config",
    certificate="--ssl-certfile",
    rank="--node-rank",
    takes_file=r"template$|tokenizer(-path)?$|config(-path)?$|ssl-|plugin$|media-path",
)
_DEMO_ABILITIES = Abilities(
    production=False, any_device=True, served_name=False, cluster=False, sized_pool=False, builds_kernels=False
)


class Dialect(Engine):
    """An engine that is started as `NAME serve MODEL --flag VALUE`. A subclass lists its options."""

    demo = False  # it is a slow engine for trying things out; one that has its own `traits` says so there
    options: ClassVar[tuple[Option, ...]] = ()
    draft_flags: ClassVar[tuple[str, ...]] = ()  # read and written together
    secret_flags: ClassVar[Mapping[str, str | None]] = {}  # with the variable that does the same

    @cached_property
    def traits(self) -> Traits:
        abilities = _DEMO_ABILITIES if self.demo else Abilities()
        return Traits(USUAL_FLAGS, abilities=abilities, log=LogMarks(ready=("Application startup complete",)))

    def launcher(self, install: Install | None) -> tuple[str, ...]:
        return str(install.executable) if install else self.name, "serve"

    def recognise(self, words: Sequence[str]) -> int | None:
        return 2 if words and words[0].rpartition("/")[2] == self.name and tuple(words[1:2]) == ("serve",) else None

    def read(self, words: Sequence[str], env: Mapping[str, str], table: Table, file: Sequence[str] = ()) -> Given:
        arguments = [
            *(replace(entry, words=()) for entry in self.split_arguments(file, table)),
            *self.split_arguments(words, table),
        ]
        options = {option.flag: option for option in self.options}
        values: dict[str, Any] = {}
        misspelt: list[Misspelt] = []
        for argument in arguments:
            if option := options.get(argument.flag):
                try:
                    values[option.setting] = _read_value(option, argument, values.get(option.setting))
                except ValueError as error:
                    misspelt.append(Misspelt(argument, str(error)))
        values |= self.read_draft([a for a in arguments if a.flag in self.draft_flags], misspelt)
        return Given(tuple(arguments), dict(env), Settings(**values), tuple(misspelt))

    def split_arguments(self, words: Sequence[str], table: Table) -> list[Argument]:
        """Group words by flag, as the engine's parser does."""
        return _split_arguments(words, table)

    def read_draft(self, arguments: list[Argument], misspelt: list[Misspelt]) -> dict[str, Any]:
        """Return the speculation settings that the draft flags give, and add any bad value to `misspelt`."""
        return {}

    def spell_draft(self, settings: Settings) -> list[Argument]:
        """Return the flags for the speculation settings."""
        return []

    def spell_place(self, plan: Plan, site: Site) -> list[Argument]:
        """Return the model argument, and the flags that depend on the site: served name, host and port."""
        flags = self.traits.flags
        name_flag = plan.facts.release.table.flags.get(flags.served_name)
        takes_several = name_flag and name_flag.takes == "many"
        aliases = [name for name in site.aliases if takes_several and not name.startswith("-")]  # else read as a flag
        return [
            Argument("", (site.model,), (site.model,)),
            Argument.of(flags.served_name, *dict.fromkeys((site.served_name, *aliases))),
            Argument.of(flags.host, site.host),
            Argument.of(flags.port, str(site.port)),
        ]

    def flag_for(self, setting: str, table: Table) -> str | None:
        flags = (
            self.draft_flags if setting in DRAFT_SETTINGS else [o.flag for o in self.options if o.setting == setting]
        )
        return next((flag for flag in flags if flag in table.flags or not table.flags), None)

    def spell(self, settings: Settings, table: Table) -> list[Argument]:
        arguments = []
        for setting, value in settings.chosen().items():
            known = (o for o in self.options if o.setting == setting and (o.flag in table.flags or not table.flags))
            if option := next((o for o in known if o.means in (None, value)), None):
                arguments.append(Argument.of(option.flag, *self._spell_value(option, value)))
        return arguments + (self.spell_draft(settings) if settings.speculation else [])

    def spell_adapter(self, name: str, path: str) -> str:
        return f"{name}={path}"

    def _spell_value(self, option: Option, value: Any) -> list[str]:
        if option.read is named_path:
            return [self.spell_adapter(name, path) for name, path in value.items()]
        return [spelled(value)] if option.means is None else []

    def rewrite(self, given: Given, changes: Mapping[str, Any], table: Table) -> list[Argument]:
        names = {*changes, *(DRAFT_SETTINGS if set(changes) & set(DRAFT_SETTINGS) else ())}
        stale = {option.flag for option in self.options if option.setting in names}
        stale |= set(self.draft_flags if "speculation" in names else ())
        values = {name: changes.get(name, getattr(given.settings, name)) for name in names}
        fresh = {argument.flag: argument for argument in self.spell(Settings(**values), table)}
        kept = [a if a.flag not in stale else fresh.pop(a.flag, None) for a in given.arguments]
        return [*filter(None, kept), *(new for new in fresh.values() if given.value(new.flag) is None)]

    def command(self, plan: Plan, site: Site) -> Command:
        given = plan.given
        ours = {name: value for name, value in plan.settings.chosen().items() if getattr(given.settings, name) is None}
        if ours.get("draft_model") and site.draft:
            ours["draft_model"] = site.draft
        arguments = [*self.spell_place(plan, site), *self.spell(Settings(**ours), plan.facts.release.table)]
        arguments = [argument for argument in arguments if not argument.flag or given.value(argument.flag) is None]
        return self.conceal(self.launcher(plan.facts.release.install), [*arguments, *given.arguments], plan.env)

    def conceal(self, start: Sequence[str], arguments: Sequence[Argument], env: Mapping[str, str]) -> Command:
        return secrets.conceal(start, arguments, env, self.secret_flags)


def find_python_module(words: Sequence[str]) -> tuple[str, int] | None:
    """Return the module of a `python [options] -m MODULE` command, and how many words that takes."""
    if not words or not re.fullmatch(r"python[\d.]*", words[0].rpartition("/")[2]) or "-m" not in words[:-1]:
        return None
    position = words.index("-m") + 1
    return words[position], position + 1


def _read_value(option: Option, argument: Argument, earlier: Any) -> Any:
    if option.means is not None:
        return option.means
    if option.read is named_path:
        return {name: path for value in argument.values if value for name, path in named_path(value).items()}
    if argument.key and option.read is not mapping:
        raise ValueError(f"a plain value, without the key .{argument.key}")
    return {**(earlier or {}), argument.key: argument.value} if argument.key else option.read(argument.value)


def _split_arguments(words: Sequence[str], table: Table) -> list[Argument]:
    """Group words by flag. A flag that the table lacks takes all the words up to the next one."""
    arguments, position = [], 0
    while position < len(words):
        word, start = words[position], position
        position += 1
        if not _FLAG.match(word):
            arguments.append(Argument("", (word,), (word,)))
            continue
        spelling, equals, inline = word.partition("=")
        spelling, _, key = spelling.partition(".")
        if level := re.fullmatch(r"-O(\d?)", spelling):  # vLLM's shorthand
            spelling, equals, inline = "--optimization-level", equals or level[1], inline or level[1]
        spelling = spelling.replace("_", "-")
        matches = table.matches(spelling)
        flag = matches[0] if len(matches) == 1 else spelling
        takes = table.flags[flag].takes if flag in table.flags else "many"
        most = 0 if equals or takes == "nothing" else len(words) if takes == "many" else 1
        while position < len(words) and position - start <= most and not _FLAG.match(words[position]):
            position += 1
        values = (inline,) if equals else tuple(words[start + 1 : position])
        arguments.append(Argument(flag, values, tuple(words[start:position]), key))
    return arguments
