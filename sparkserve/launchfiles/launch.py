"""Tidies one launch's arguments and locates its paths, for both `check` and `import`."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.core import secrets
from sparkserve.core.checkpoint import name_repo
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError
from sparkserve.core.launch_rules import Obstacle
from sparkserve.core.settings import Argument, Given
from sparkserve.core.table import Table
from sparkserve.engines import config_file
from sparkserve.engines.installed import images, releases
from sparkserve.launchfiles.shell import arguments, caveats, unknowns
from sparkserve.launchfiles.shell.invocation import Call, ContainerRun, Invocation, Reading

_SNAPSHOT = re.compile(r".*/(models--[^/]+)/snapshots/([0-9a-f]{40})/?")


@dataclass(frozen=True)
class ParsedLaunch:
    """An engine's command, parsed into arguments."""

    engine: Engine
    call: Call
    typed: list[Argument]
    filed: list[Argument]  # from the engine's own config file
    reading: Reading
    implied: Mapping[str, list[Argument]]  # by variable, the flags that it stands for
    model: str | None = None  # where it is known more exactly than the command names it

    @property
    def arguments(self) -> list[Argument]:
        """All that the engine is given. A later argument outranks an earlier one."""
        return [*itertools.chain(*self.implied.values()), *self.filed, *self.typed]

    @property
    def image(self) -> str | None:
        image = self.call.container and self.call.container.image
        return image if image and unknowns.is_known(image) else None

    def find_model(self) -> str:
        """Return the model as the command names it, or raise InputError if it is missing or not known."""
        model = self.model or arguments.find_model(self.arguments, self.engine)
        if model and (unknowns.is_known(model) or name_snapshot(model)):
            return model
        doubts = caveats.list_findings(
            each for each in self.call.caveats if each.kind in ("damage", "guess") or each.is_missing
        )
        causes = [finding.message for finding in doubts]
        if not model:
            message = " ".join(["The command names no model.", *causes])
            if any(caveat.text in (caveats.ARGUMENTS, "$1") for caveat in self.call.caveats):
                fix = "Give the command or the file that starts the script with its arguments."
                raise InputError(f"{message} It may come from {caveats.ARGUMENTS}.", fix)
            flags = " or ".join(self.engine.traits.flags.model[:2])
            raise InputError(
                message, f"Add {flags}." if self.engine.launch_rules else "Add the model's folder or repo id."
            )
        message = f"The model on {self.call.place}, {model}, is not known without running it."
        fix = "Write the value out. For check, a variable can also be exported."
        raise InputError(" ".join([message, *causes]), fix, code="unresolved")

    def locate_path(self, text: str) -> str:
        """Return the host's full path for text that is a path. Anything else, such as a repo id, is unchanged."""
        on_host = self.call.on_host(text)
        if on_host[:1] in ("/", "") or not unknowns.is_known(on_host):
            return on_host
        found = self.reading.locate_file(on_host, self.call)
        # A plain word is a path only where it is a model's folder.
        if os.path.exists(found if re.search(r"\w[./]\w|^\.", on_host) else f"{found}/config.json"):
            return found
        return found if on_host.startswith(("./", "../")) and not self.call.container else on_host

    def locate_values(self, argument: Argument) -> list[str]:
        """Return an argument's values with the host's full path for each path. One that is in an image stays."""
        rules = self.engine.launch_rules
        if not (pieces := rules.split_paths(argument) if rules and argument.values else []):
            return list(argument.values if rules else map(self.locate_path, argument.values))
        pieces[::2] = [self.locate_on_host(path) or path for path in pieces[::2]]
        return ["".join(pieces)]

    def locate_on_host(self, path: str) -> str | None:
        """Return where a file that the command names is on the host, or None if that is nowhere or not known."""
        whole = str(Path(self.call.folder, path))
        if not path or not unknowns.is_known(whole):
            return None
        if self.call.container and self.call.on_host(whole) == whole:
            return None
        return self.reading.locate_file(whole if self.call.container else path, self.call)


def find_version(container: ContainerRun | None) -> str | None:
    """Return the engine's release in a container, if the file shows it."""
    return (container.version or images.read_tagged_version(container.image or "")) if container else None


def parse_launch(engine: Engine, call: Call, table: Table, reading: Reading) -> ParsedLaunch:
    """Return the launch with its arguments tidied, its config file read and its secrets noted."""
    typed, call = arguments.tidy_arguments(call, engine, table)
    filed: list[Argument] = []
    name = next((a.value for a in reversed(typed) if a.flag == engine.traits.flags.config_file), None)
    if name and (text := reading.read_file(reading.locate_file(name, call))) is not None:
        filed += engine.read(config_file.parse_words(text, Path(name).name), {}, table).arguments
    elif name and not arguments.find_model(typed, engine):
        raise InputError(f"Cannot read {name}, the config that names the model.", "Put it where the command finds it.")
    elif name:
        call = call.add_caveat("missing flags", f"reads {name}, which is not here, so its flags are missing")
    found = secrets.collect_secrets([*filed, *typed], call.env)
    reading.secrets |= {each for each in found if unknowns.is_known(each)}
    implied = dict(_list_implied(engine, call, table))
    # A variable whose value is not known becomes its flag, since only a flag can be left out of the judgement.
    for variable in [name for name in implied if not unknowns.is_known(call.env[name])]:
        typed = [*(each for each in implied.pop(variable) if all(each.flag != other.flag for other in typed)), *typed]
        call = replace(call, env={name: value for name, value in call.env.items() if name != variable})
    return ParsedLaunch(engine, call, typed, filed, reading, implied)


def _list_implied(engine: Engine, call: Call, table: Table) -> Iterator[tuple[str, list[Argument]]]:
    prefix = engine.traits.variables.flag_prefix
    for name, value in call.env.items():
        if prefix and name.startswith(prefix) and not unknowns.is_unset(value):
            found = engine.read((), {name: value}, table).arguments
            yield from [(name, [replace(each, words=(each.flag, *each.values)) for each in found])] if found else ()


def read_roughly(engine: Engine, call: Call) -> Given:
    """Parse an engine's arguments by its newest flag table, since the release is not known yet."""
    table = releases.load_newest_table(engine)
    return engine.read(arguments.complete_switches(call, table).words, call.env, table)


def list_obstacles(found: Invocation) -> list[Obstacle]:
    """List the reasons why a launch cannot be planned as it stands."""
    if not (found.engine and (rules := found.engine.launch_rules)):
        return []
    container = found.call.container or ContainerRun(None)
    devices = [value for name, value in container.options if name == "--device"]
    places = [unknowns.show(each) for each in (found.launcher[0], container.image or "", *devices)]
    return list(rules.list_obstacles(places, read_roughly(found.engine, found.call).arguments, found.call.env))


def name_snapshot(folder: str) -> str | None:
    """Return `repo@commit` for a snapshot folder in a Hub cache, or None for any other folder."""
    match = _SNAPSHOT.fullmatch(folder)
    return match and f"{name_repo(match[1])}@{match[2]}"
