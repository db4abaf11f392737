"""Finds the gateway's model that a command names, and loads it there, so that no second engine starts."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Happened, Reporter
from sparkserve.core.options import Options
from sparkserve.core.project import Project
from sparkserve.resolve import entries
from sparkserve.runtime import orders
from sparkserve.startup import origins
from sparkserve.store import config, servers
from sparkserve.store import origins as stored
from sparkserve.store.servers import ServerRecord

_NEW_ENTRY_SECONDS = 30  # for the gateway to take up an entry that has just been added


@dataclass(frozen=True)
class GatewayEntry:
    gateway: ServerRecord
    name: str  # as a request gives it
    project: Project

    def load(self, reporter: Reporter) -> ServerRecord:
        """Load the model, and return its record with the address at which clients reach it."""
        reporter.report(
            Happened(f"Loading {self.name} through the gateway. Follow it with: sparkserve logs -f gateway")
        )
        deadline = time.monotonic() + _NEW_ENTRY_SECONDS
        while True:
            try:
                root = orders.send_order(self.gateway, orders.LOAD, self.name)
                break
            except SparkserveError as error:
                if error.code != "model_not_found" or time.monotonic() > deadline:
                    raise
                time.sleep(0.25)
        gateway = self.gateway
        found = (each for each in servers.list_running() if each.gateway and each.name == root)
        record = next(found, replace(gateway, name=root, gateway=gateway.url, is_gateway=False))
        return replace(record, served_name=self.name, url=gateway.url, port=gateway.port, has_key=gateway.has_key)


def find_entry(word: str, overrides: Options, *, unless_placed: bool = False) -> GatewayEntry | None:
    """Return the gateway's model that `word` names, unless `overrides` or another project give it other settings.

    With `unless_placed`, a host or a port in the config counts as such a setting.
    """
    if not (gateway := servers.find_gateway()):
        return None
    project, overrides = overrides.project, replace(overrides, offline=False)
    name = config.expand_alias(word, project)
    if key := config.load(project).find_entry(word):
        is_same = not _has_other_settings(key, overrides, unless_placed)
        return GatewayEntry(gateway, name, project) if is_same and find_serving_gateway(key, project) else None
    if overrides.given:
        return None
    origin = stored.find(gateway)
    if origin and word in origin.models and Path(origin.folder) == project.folder:
        name = entries.resolve_model(word, overrides)[1].name or Path(word.partition("@")[0]).name
    elif (project.folder / word).exists():
        return None
    return GatewayEntry(gateway, name, project) if name in orders.list_models(gateway) else None


def _has_other_settings(key: str, overrides: Options, unless_placed: bool) -> bool:
    if key not in entries.list_names(overrides.project):  # a program or a peer, which only the gateway can serve
        return bool(overrides.given)
    _, written = entries.resolve_model(key, Options(project=overrides.project))
    return entries.resolve_model(key, overrides)[1] != written or (unless_placed and bool(written.host or written.port))


def find_serving_gateway(entry: str, project: Project) -> ServerRecord | None:
    """Return the running gateway if it serves this entry of this project, or is about to."""
    if not (gateway := servers.find_gateway()) or not (origin := stored.find(gateway)):
        return None
    found = config.load(project)
    is_chosen = not origin.models or found.find_entry(entry) in map(found.find_entry, origin.models)
    return (
        gateway
        if is_chosen and origins.recall_overrides(origin).project.config.resolve() == found.path.resolve()
        else None
    )
