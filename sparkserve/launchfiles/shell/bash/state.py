"""The state of one shell. It is copied to try a branch, and for a subshell."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from sparkserve.core import secrets
from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash.syntax import Statement
from sparkserve.launchfiles.shell.caveats import ARGUMENTS, Caveat, Caveats, Kind, Place
from sparkserve.launchfiles.shell.invocation import Call, Invocation, Reading, require_short

Jump = Literal["exit", "return", "break", "continue"]
# Bash sets these itself, to values that differ from run to run.
_VOLATILE = frozenset({"$", "!", "-", "_", "RANDOM", "SECONDS", "PPID", "BASHPID", "UID", "EUID", "HOSTNAME", "OSTYPE"})


@dataclass(frozen=True)
class ShellVariable:
    items: Mapping[str, str] = field(default_factory=dict)  # by index: a plain value is item "0", and none means unset
    is_exported: bool = False
    is_map: bool = False
    is_integer: bool = False
    caveats: Caveats = field(default=frozenset(), compare=False)  # what its value rests on


@dataclass(frozen=True)
class Status:
    succeeded: bool = True
    caveats: Caveats = frozenset()


@dataclass
class Shell:
    reading: Reading
    call: Call  # that started it, with the folder that it is in now
    run: Callable[[Statement, "Shell"], None]
    capture: Callable[["Shell", str], str]  # gives what a command substitution prints
    script: str = "bash"  # $0
    source: str = ""  # the file that is being read now
    arguments: Sequence[str] | None = None  # None where nobody has said what they are
    variables: dict[str, ShellVariable] = field(default_factory=dict)
    functions: Mapping[str, Statement] = field(default_factory=dict)
    calls: tuple[str, ...] = ()  # the functions that are running
    shadowed: Mapping[str, ShellVariable | None] = field(default_factory=dict)  # by the innermost one's locals
    folders: tuple[str, ...] = ()  # those that pushd has left
    exports_all: bool = False
    place: Place = field(default_factory=Place)
    status: Status = Status()
    jump: Jump | None = None
    stdin: str | None = None
    output: str = ""
    launches: tuple[Invocation, ...] = ()
    others: tuple[tuple[str, ...], ...] = ()  # the commands that launch nothing
    caveats: Caveats = frozenset()  # what reaching this point of a function or the script rests on
    lasting: Caveats = frozenset()  # what all that follows rests on, such as a sourced file that is not here
    used: set[Caveat] = field(default_factory=set)  # what the current command rests on

    def copy(self) -> "Shell":
        self.reading.spend(1 + len(self.variables) // 50)
        return replace(self, variables=dict(self.variables), used=set())

    def note(self, kind: Kind, text: str, fix: str = "") -> None:
        """Note an assumption or a guess that the current command rests on."""
        self.used.add(Caveat(self.place, kind, text, fix))

    def print(self, text: str) -> None:
        # Only a substitution reads it, and none that matters is long.
        self.output = self.output + text if len(self.output) < 20_000 else unknowns.mark_unknown("long output")

    def find_variable(self, name: str) -> ShellVariable:
        if name in self.variables:
            return self.variables[name]
        inherited = self.call.inherited.get(name)
        return ShellVariable() if inherited is None else ShellVariable({"0": inherited}, is_exported=True)

    def look_up(self, name: str) -> Mapping[str, str]:
        """Return a parameter's items, and note what its value rests on, such as being taken as unset."""
        if name in ("@", "*", "#") or (name.isdecimal() and name != "0"):
            return self._look_up_arguments(name)
        if name == "?":
            self.used |= self.status.caveats
            return {"0": "0" if self.status.succeeded else "1"}
        if own := {"0": self.script, "BASH_SOURCE": self.source, "PWD": self.call.folder}.get(name):
            return {"0": own}
        variable = self.find_variable(name)
        self.used |= variable.caveats
        if name not in self.variables and not variable.items:
            if name in _VOLATILE or name == "PATH":  # no shell is without one
                return {"0": unknowns.mark_unknown(f"${name}")}
            self.note("unset", name)
        return variable.items

    def assign(self, name: str, items: Mapping[str, str]) -> None:
        require_short(sum(map(len, items.values())) + len(items))
        self.reading.spend(len(items) // 20)
        old = self.find_variable(name)
        is_exported = old.is_exported or self.exports_all
        self.variables[name] = replace(old, items=items, is_exported=is_exported, caveats=frozenset(self.used))
        if secrets.is_secret_variable(name):
            self.reading.secrets |= secrets.collect_secrets((), {name: items.get("0", "")})

    def build_call(self, words: Sequence[str]) -> Call:
        """Return the call that this shell would make for `words`, with its exported variables."""
        exported = {name: each for name, each in self.variables.items() if each.is_exported and "0" in each.items}
        inherited = {name: value for name, value in self.call.inherited.items() if name not in self.variables}
        passed_on = (each.caveats for each in exported.values())
        return replace(
            self.call,
            words=tuple(words),
            env={name: each.items["0"] for name, each in exported.items()},
            inherited=inherited,
            place=self.place,
            caveats=self.call.caveats.union(self.caveats, self.lasting, self.used, *passed_on),
            stdin=self.stdin,
        )

    def _look_up_arguments(self, name: str) -> Mapping[str, str]:
        if self.arguments is None:
            self.note("unset", f"${name}" if name.isdecimal() else ARGUMENTS)
        arguments = self.arguments or ()
        if name == "#":
            return {"0": str(len(arguments))}
        if name.isdecimal():
            return {"0": arguments[int(name) - 1]} if len(name) < 6 and 0 < int(name) <= len(arguments) else {}
        return {str(number): value for number, value in enumerate(arguments, 1)}


def run_all(statements: Iterable[Statement], shell: Shell) -> None:
    for statement in statements:
        shell.run(statement, shell)
