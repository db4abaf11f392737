"""Where a plan is to run, the command that it becomes there, and how clients reach it."""

import ipaddress
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8000
HIDDEN = "<hidden>"
_UNIX = "+unix://"


@dataclass(frozen=True)
class Site:
    """A host, a container, a llama-swap entry or one node of a cluster."""

    model: str
    served_name: str
    draft: str | None = None
    host: str = LOOPBACK
    port: int | str = DEFAULT_PORT  # text where another tool fills it in
    rank: int = 0
    head: str | None = None  # the address of rank 0
    aliases: tuple[str, ...] = ()  # other names that the model answers to


@dataclass(frozen=True)
class Command:
    """An engine's words and variables, with its secrets marked."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    secret_words: frozenset[str] = field(
        default=frozenset(), repr=False
    )  # in argv, where the engine reads no variable for them

    @property
    def shown_argv(self) -> list[str]:
        return [self._shown(word) for word in self.argv]

    @property
    def shown_env(self) -> dict[str, str]:
        return {**self.env, **dict.fromkeys(self.secret_env, HIDDEN)}

    def line(self) -> str:
        """Return the command as a line for a POSIX shell, with its secrets hidden."""
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.shown_env.items()]
        return " ".join([*settings, shlex.join(self.shown_argv)])

    def _shown(self, word: str) -> str:
        flag, equals, value = word.partition("=")
        if equals and value in self.secret_words:
            return f"{flag}={HIDDEN}"
        return HIDDEN if word in self.secret_words else word


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def format_url(host: str, port: int | str) -> str:
    """Return the URL at which a client on the same machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": LOOPBACK, "": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def format_socket_url(url: str, path: str) -> str:
    """Return the URL of a server that speaks the protocol of `url` on a unix socket."""
    return f"{urlsplit(url).scheme}{_UNIX}{path}"


def split_socket_url(url: str) -> tuple[str, str | None]:
    """Return the URL that requests to a server name, and the unix socket that they go through, if there is one."""
    scheme, _, path = url.partition(_UNIX)
    return (f"{scheme}://localhost", path) if scheme in ("http", "https") else (url, None)


@dataclass(frozen=True)
class Container:
    """The parts of a `docker run` or `podman run` line."""

    image: str
    name: str
    entrypoint: str | None  # in place of the image's own
    command: tuple[str, ...]
    env: Mapping[str, str]
    passed: tuple[str, ...]  # variables that go in by name, where they are set
    mounts: tuple[str, ...]  # read-only, and at the same path inside
    volumes: Mapping[str, str]  # the path inside, by the volume's name
    publish: str
    gpus: bool
    runtime: str | None
    stop_seconds: int
    host_network: bool = False  # as a rank of a cluster needs; nothing is then published
    rdma: bool = False
    has_python: bool = True  # otherwise the image has curl, and a health check of its own


def bypass_proxy(url: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return both spellings of no_proxy, with the URL's host added to those that `env` lists."""
    listed = f"{env.get('no_proxy', '')},{env.get('NO_PROXY', '')},{urlsplit(url).hostname}"
    hosts = dict.fromkeys(filter(None, map(str.strip, listed.split(","))))
    # curl and Python read the small name first, and take only a lone star. Rust's star matches no numeric address.
    return {"NO_PROXY": ",".join(hosts), "no_proxy": "*" if "*" in hosts else ",".join(hosts)}
