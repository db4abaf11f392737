"""The kinds of entry in sparkserve.toml. Only the gateway serves a program or a peer, and neither has a Plan."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from sparkserve.core.options import Options

EntryKind = Literal["model", "command", "url"]  # each is also the key that makes an entry of that kind
PORT = "{port}"  # in a program's words and variables


class ProgramEntry(Struct, frozen=True, kw_only=True):
    """An entry with `command`: any server that listens on the port that it is given."""

    name: str
    options: Options  # its aliases, port, memory, env, ttl, resident and min_free, and the machine
    command: tuple[str, ...]
    health: str | None = None
    pass_env: tuple[str, ...] = ()  # secret variables that it does inherit
    stop_command: tuple[str, ...] = ()
    interface_port: int | None = None  # on which the gateway forwards all of it
    remote_name: str | None = None  # what the program calls its model
    peak_bytes: int | None = None  # as it was measured

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.options.aliases

    def is_healthy(self, status: int) -> bool:
        """Judge the answer of its health path. With none given, a server that has no /health is up once it says so."""
        return status < (400 if self.health else 500)

    @property
    def launch(self) -> object:
        """All that a run of it depends on."""
        options = self.options
        own = self.command, self.health, self.stop_command, self.remote_name, self.pass_env
        return *own, sorted(options.env.items()), options.port, options.min_free


class PeerEntry(Struct, frozen=True, kw_only=True):
    """An entry with `url`: a model, or every model, of a server that runs elsewhere."""

    name: str
    aliases: tuple[str, ...] = ()
    urls: tuple[str, ...]  # tried in order; each without /v1
    remote_name: str | None = None
    key_variable: str | None = None
    all_models: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases


def find_kind(table: Mapping[str, Any]) -> EntryKind:
    return "command" if "command" in table else "url" if "url" in table else "model"
