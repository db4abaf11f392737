"""The records of running servers.

Beside each record lies a named pipe that its keeper holds open. A server is alive exactly while that pipe has a
reader, and is stopped by writing to it, so no pid is ever trusted or signalled.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from sparkserve import disk
from sparkserve.core.errors import InputError, SparkserveError, suggest
from sparkserve.core.loans import SUFFIX
from sparkserve.core.project import Project
from sparkserve.store import config

GATEWAY_NAME = "gateway"
REHEARSAL_NAME = "sparkserve-rehearsal"  # an engine on dummy weights, which is no server to anyone
BUILD_NAME = "sparkserve-quantize"  # the tool that makes a build, which is none either


@dataclass(frozen=True)
class ServerRecord:
    name: str
    served_name: str
    url: str  # such as http+unix:///PATH for one on a unix socket, whose port is 0
    port: int
    model: str
    engine: str
    engine_version: str
    commit: str | None = None
    state: Literal["starting", "ready", "asleep", "unknown"] = "starting"  # unknown if its record is damaged
    started: float = 0
    pid: int | None = None  # the engine's, for people to look at
    hosts: tuple[str, ...] = ()  # of a cluster, this machine first
    gateway: str | None = None  # the URL of the gateway that looks after it
    is_gateway: bool = False  # no engine, but `serve` itself
    aliases: tuple[str, ...] = ()
    task: str | None = None
    context: int | None = None
    memory_bytes: int | None = None  # what its plan takes now, per GPU
    parses_tools: bool | None = None
    has_key: bool = False
    secret: str | None = field(default=None, repr=False)  # the key that was made for an engine behind the gateway
    measured_on: Literal["gpu", "host"] | None = None  # where the memory of its processes is counted
    paths: tuple[str, ...] = ()  # the folders of all that it loads, and its engine's executable
    options: Mapping[str, str] = field(default_factory=dict)  # a digest of each, to tell when its entry has changed
    version: int = 1

    @property
    def record(self) -> Path:
        return _locate_folder() / f"{_make_stem(self.name)}.json"

    @property
    def pipe(self) -> Path:
        return self.record.with_suffix(".pipe")

    @property
    def log(self) -> Path:
        return locate_log(self.name)

    @property
    def engine_label(self) -> str:
        return f"{self.engine} {self.engine_version}"

    def as_json(self) -> dict[str, Any]:
        hidden = "secret", "measured_on", "options", "version"
        shown = {name: value for name, value in asdict(self).items() if name not in hidden}
        return shown | {"log": str(self.log)}


def hold_lock() -> contextlib.AbstractContextManager[bool]:
    """Lock the servers' records. Hold it from looking at the running servers until `register`."""
    return disk.hold_lock("servers")


def list_running() -> list[ServerRecord]:
    """Return the running servers."""
    return [server for server in _list_kept() if server.name not in (REHEARSAL_NAME, BUILD_NAME)]


def list_rehearsals() -> list[ServerRecord]:
    return [server for server in _list_kept() if server.name == REHEARSAL_NAME]


def list_builds() -> list[ServerRecord]:
    return [server for server in _list_kept() if server.name == BUILD_NAME]


def _list_kept() -> list[ServerRecord]:
    """Return all that a keeper runs. The pipes decide, so that a lost or damaged record hides nothing."""
    try:
        pipes = sorted(path for path in _locate_folder().iterdir() if path.suffix == ".pipe")
        # A keeper removes its pipe before its record, so the pipe is tried last.
        records = [_read_record(pipe) for pipe in pipes]
        return [record for record, pipe in zip(records, pipes, strict=True) if tell_keeper(pipe, b"")]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        message = f"Cannot tell which servers are running: {error.strerror}: {error.filename}."
        raise SparkserveError(message, "Correct its owner and permissions.", code="system") from None


def sweep() -> None:
    """Remove what a power cut or a kill left behind. Call it under `hold_lock`."""
    for path in list(_locate_folder().glob("*")):
        if path.name.startswith(".") or not tell_keeper(path.with_suffix(".pipe"), b""):
            path.unlink(missing_ok=True)


def register(server: ServerRecord) -> int:
    """Record a server, and return the descriptor that keeps the record alive. Call it under `hold_lock`."""
    _locate_folder().mkdir(0o700, parents=True, exist_ok=True)
    disk.locate_state_folder().chmod(0o700)
    sweep()
    disk.write(server.record, msgspec.json.encode(server), 0o600)
    os.mkfifo(server.pipe, 0o600)
    return os.open(server.pipe, os.O_RDWR)


def update(server: ServerRecord) -> None:
    with hold_lock():
        disk.write(server.record, msgspec.json.encode(server), 0o600)
        sweep()  # in case its keeper has just ended


def tell_keeper(pipe: Path, message: bytes) -> bool:
    """Write to a keeper. False if there is none."""
    try:
        if pipe.is_fifo() and not os.access(pipe, os.W_OK):
            pipe.chmod(0o600)  # it is ours, and a `chmod -R` must not put a server out of reach
        descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    except PermissionError:
        raise
    except OSError:
        return False
    with contextlib.suppress(OSError), os.fdopen(descriptor, "wb", buffering=0) as file:
        file.write(message)
    return pipe.is_fifo()


def find_running(name: str, project: Project | None = None) -> ServerRecord | None:
    """Find a server by its name, else by a name that it serves under or its model.

    With a project, `name` may also be a relative path, or an alias of an entry. A server that the user started beside
    the gateway then outranks the gateway's engine of the same model.
    """
    servers, spellings = list_running(), {name, os.path.normpath(project.folder / name) if project else name}
    matches = [each for each in servers if project and (each.name, each.served_name) == (name + SUFFIX, name)]
    matches = matches or [server for server in servers if server.name == name]
    matches = matches or [each for each in servers if spellings & {each.served_name, each.model, *each.aliases}]
    matches = matches or [each for each in servers if project and each.name == config.expand_alias(name, project)]
    if len(matches) > 1:
        raise InputError(f"Several servers run {name}.", f"Name one: {', '.join(server.name for server in matches)}.")
    return next(iter(matches), None)


def find_gateway() -> ServerRecord | None:
    return next((server for server in list_running() if server.is_gateway), None)


def is_running(server: ServerRecord) -> bool:
    """Return True if this very server runs, and not just a later one of its name."""
    return any((each.name, each.started) == (server.name, server.started) for each in _list_kept())


def require_running(name: str, project: Project | None = None) -> ServerRecord:
    if server := find_running(name, project):
        return server
    raise explain_unknown(name)


def explain_unknown(name: str) -> InputError:
    names = [server.name for server in list_running()]
    fix = suggest(name, names) if names else "None is running. Start one with: sparkserve up MODEL"
    return InputError(f"No server is called {name}.", fix, code="no-such-server")


def find_log(name: str | None, project: Project | None) -> Path:
    """Return the log of a server, running or ended. With no name, return the latest."""
    if name is None:
        paths = [server.log for server in sorted(list_running(), key=lambda s: s.started)] or list_logs()
        if not paths:
            raise InputError("There is no log yet.", "Start a server with: sparkserve up MODEL")
        return paths[-1]
    server = find_running(name, project)
    for path in [server.log] if server else list_possible_logs(name, project):
        if path.exists():
            return path
    raise explain_unknown(name)


def list_possible_logs(name: str, project: Project | None) -> list[Path]:
    """Return where the log of an ended server may be, which may be named by its model or an alias."""
    entry = config.expand_alias(name, project) if project else name
    return [locate_log(each) for each in (name, Path(name).name, entry)]


def locate_log(name: str) -> Path:
    return disk.locate_state_folder() / "logs" / f"{_make_stem(name)}.log"


def locate_node_log(log: Path, host: str) -> Path:
    """Return the path of another node's log, beside the first node's."""
    return log.with_stem(f"{log.stem}@{_make_stem(host)}")


def locate_ending(log: Path) -> Path:
    """Return the file in which a keeper records how the server of this log ended."""
    return log.with_suffix(".ending")


def locate_socket(name: str) -> Path:
    """Return the path for a server's unix socket. No other user can enter its folder, and `sweep` clears it."""
    return _locate_folder() / f"{_make_stem(name)}.sock"


def locate_key_file(name: str) -> Path:
    return disk.locate_state_folder() / "keys" / f"{_make_stem(name)}.yaml"


def list_logs() -> list[Path]:
    """Return the servers' logs, the newest last.

    Of a cluster, only the first node's is listed; of a rehearsal or a build, none.
    """
    paths = (
        path
        for path in (disk.locate_state_folder() / "logs").glob("*.log")
        if "@" not in path.name and path.stem not in (REHEARSAL_NAME, BUILD_NAME)
    )
    return sorted(paths, key=lambda path: path.stat().st_mtime)


def _read_record(pipe: Path) -> ServerRecord:
    try:
        return msgspec.json.decode(pipe.with_suffix(".json").read_bytes(), type=ServerRecord)
    except (OSError, ValueError, msgspec.DecodeError):
        return ServerRecord(pipe.stem, "", "", 0, "", "", "", state="unknown")


def _locate_folder() -> Path:
    return disk.locate_state_folder() / "servers"


def _make_stem(name: str) -> str:
    """Return a safe file name for a server.

    Given a stem it returns the same, since a server whose record is damaged is known only by that.
    """
    if re.fullmatch(r"[\w-][\w.-]{71,79}-[0-9a-f]{8}", name, flags=re.ASCII):
        return name
    safe = re.sub(r"^\.|[^\w.-]", "_", name, flags=re.ASCII)[:80]
    return safe if safe == name else f"{safe}-{disk.digest_key(name)[:8]}"
