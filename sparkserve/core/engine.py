"""The base class of engines. Every method but `extract` is pure."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from sparkserve.core.checkpoint import WeightFormat
from sparkserve.core.command import Command, Site
from sparkserve.core.finding import Finding
from sparkserve.core.grant import Grant, claim_pool
from sparkserve.core.kv_connector import KvConnector
from sparkserve.core.launch_rules import LaunchRules
from sparkserve.core.machine import Machine
from sparkserve.core.packaging import Packaging
from sparkserve.core.plan import Decision, Facts, Memory, Plan, Request
from sparkserve.core.preloads import Preloads
from sparkserve.core.release import Install
from sparkserve.core.settings import Argument, Given, Settings
from sparkserve.core.table import Table
from sparkserve.core.traits import Traits


class Engine(ABC):
    """What sparkserve needs of an engine. A subclass gives `name` and `estimate`, and overrides the defaults that
    do not hold for it. `engines.dialect.Dialect` supplies the other abstract members, which concern the command line.
    """

    name: str  # by default also of its package and its executable
    packaging: Packaging | None = None  # None for a Python package, which is found by its Python and installed by uv
    release_prefix = ""  # a letter before the number in the names of its releases
    weight_format: WeightFormat = "safetensors"  # of the checkpoints that it loads
    companions: tuple[str, ...] = ()  # distributions without which it cannot serve
    extra_packages: tuple[str, ...] = ()  # installed beside it, since some checkpoints need them
    usual_packages: frozenset[str] = frozenset()  # what a stock install brings, for a rule's `has`
    needs_full_request = False  # it refuses to start unless one full-length request fits
    fraction_of = "total memory"  # what its memory fraction is a fraction of, in words
    phases: tuple[tuple[str, str], ...] = ()  # a pattern in the log, and the start-up phase that it begins
    figures: Mapping[str, str] = MappingProxyType({})  # patterns that capture what the engine reports, by name
    kv_connector: KvConnector | None = None
    log_signs: tuple[str, ...] = ()  # text that only its logs hold, if it fails in ways of its own and not in torch's

    @cached_property
    def title(self) -> str:
        """The engine's name in messages."""
        return self.name

    @cached_property
    def launch_rules(self) -> LaunchRules | None:
        """How `check` and `import` read its commands. None if one simply names a folder or a repo."""
        return None

    @cached_property
    def requirement(self) -> str:
        """The package to install, without a version."""
        return self.name

    @cached_property
    def program(self) -> str:
        """The name of the engine's executable."""
        return self.name

    def spell_release(self, version: str) -> str:
        """Return a release's name as the engine writes it, whether or not the user typed its letter."""
        return self.release_prefix + version.strip().removeprefix(self.release_prefix or "v")

    def extract(self, package: Path, release: str) -> Table:
        """Read what an install's `package` accepts. With an empty table, any flag passes."""
        return Table(self.name, release)

    def complete(self, facts: Facts, settings: Settings) -> Settings:
        """Fill in the engine's own defaults."""
        return settings.over(context=facts.checkpoint.shape.context)

    @abstractmethod
    def estimate(self, facts: Facts, settings: Settings, extra_bytes: int) -> Memory:
        """Do the engine's memory arithmetic on completed settings, with more overhead where rules add some."""

    def derive(self, facts: Facts, settings: Settings) -> list[Decision]:
        """Return the engine's own settings that follow from the chosen ones."""
        return []

    def claim(self, facts: Facts, request: Request, settings: Settings, grant: Grant) -> list[Decision]:
        """Return the settings that keep the engine to the memory that it is granted. By default, that is a fraction."""
        return claim_pool(facts, settings, grant)

    def fraction_base(self, machine: Machine) -> int:
        """Return the bytes that the engine's memory fraction is a fraction of."""
        return machine.total_bytes

    def objections(self, facts: Facts, settings: Settings, memory: Memory) -> list[Finding]:
        """Return the engine's own start-up checks that completed settings would fail."""
        return []

    def preloads(self, plan: Plan) -> Preloads | None:
        """Return what a spare process may import before it has the plan's command, or None to have no spare."""
        return None

    @property
    @abstractmethod
    def traits(self) -> Traits:
        """The names of the engine's flags, variables and metrics, and its abilities."""

    @abstractmethod
    def launcher(self, install: Install | None) -> tuple[str, ...]:
        """Return the words that start the server."""

    @abstractmethod
    def recognise(self, words: Sequence[str]) -> int | None:
        """Count the first words of a command that start this engine. None if it starts something else."""

    @abstractmethod
    def read(self, words: Sequence[str], env: Mapping[str, str], table: Table, file: Sequence[str] = ()) -> Given:
        """Parse the words after the launcher; `file` has those of the engine's own config file."""

    @abstractmethod
    def flag_for(self, setting: str, table: Table) -> str | None:
        """Return the flag that holds a setting in this release."""

    @abstractmethod
    def spell(self, settings: Settings, table: Table) -> list[Argument]:
        """Return the flags for those settings that this release has flags for."""

    @abstractmethod
    def rewrite(self, given: Given, changes: Mapping[str, object], table: Table) -> list[Argument]:
        """Return the given flags with some settings changed."""

    @abstractmethod
    def command(self, plan: Plan, site: Site) -> Command:
        """Build the command that runs a plan at a site."""

    @abstractmethod
    def conceal(self, start: Sequence[str], arguments: Sequence[Argument], env: Mapping[str, str]) -> Command:
        """Build a command in which secrets are marked, and moved to variables where the engine reads any."""


def list_names(engine: Engine) -> frozenset[str]:
    """List the names that rules may call an engine by. A fork answers to its family's too."""
    return frozenset({engine.name, engine.traits.family or engine.name})


def list_key_variables(engine: Engine) -> list[str]:
    """List the variables from which an engine takes its API key."""
    return list(engine.conceal((), [Argument.of(engine.traits.flags.api_key, "")], {}).secret_env)
