"""The types that an emitter receives. Plug-ins rely on these names, so fields are only ever added."""

from collections.abc import Mapping
from dataclasses import dataclass

from sparkserve.core.command import Container
from sparkserve.core.entry_kinds import PeerEntry


class Variable(str):
    """A word that the target must expand, such as `${SGLANG_API_KEY}`. Every other word is literal text."""


@dataclass(frozen=True)
class HubFiles:
    repo: str
    commit: str
    files: tuple[str, ...]


@dataclass(frozen=True)
class Pod:
    """What a container needs on a node of a Kubernetes cluster."""

    name: str  # valid for every kind of object, and as a label
    model_name: str  # likewise; the ranks of one model share it
    port: int
    gpus: int
    cache_gib: int
    downloads: tuple[HubFiles, ...]  # to put in the cache before the engine starts
    files: Mapping[str, str]  # the middleware's texts, by file name
    address_variables: tuple[str, ...]  # to set to the pod's own address


@dataclass(frozen=True)
class Server:
    name: str
    slug: str  # the name in letters, digits and ._-
    served_name: str  # of the model in its API
    argv: tuple[str, ...]  # it stays in the foreground
    env: Mapping[str, str]
    url: str  # empty for a node that serves no API
    start_seconds: int  # to allow for a cold start
    stop_seconds: int
    sequences: int
    notes: tuple[str, ...] = ()  # lines that explain the plan
    path: tuple[str, ...] = ()  # folders to put first on PATH
    secrets: tuple[str, ...] = ()  # variables that must be set when it starts
    stop_argv: tuple[str, ...] = ()  # where a signal is not enough
    ttl: int | None = None
    aliases: tuple[str, ...] = ()
    container: Container | None = None  # the parts of `argv`, if that runs one
    resident: bool = False  # it is sized to stay loaded beside any one of the others
    supervised: bool = False  # `argv` runs sparkserve, whose exit code tells a failure from a stop
    notifies: bool = False  # it tells systemd when it is ready, since its `url` may change with the config
    pod: Pod | None = None
    health: str | None = None  # the path that answers once it is ready, if not the engines' own


@dataclass(frozen=True)
class Job:
    servers: tuple[Server, ...]  # in the order in which to start them
    together: bool = False  # they fit at once; otherwise each is sized to run alone
    system: bool = False  # for the whole machine, not one user's session
    replicas: int = 1
    peers: tuple[PeerEntry, ...] = ()  # only for llama-swap
