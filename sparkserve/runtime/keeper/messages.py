"""What a keeper is told and what it reports. Each travels as one line of JSON."""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

ENDING_VERSION = 1  # of the file that keeps a server's ending
STOP_QUICKLY = b"stop quickly\n"  # another start waits for the memory; an older keeper takes it for a plain stop


class Peer(TypedDict):
    """Another node of a cluster."""

    host: str
    argv: Sequence[str]  # of ssh
    input: str  # the follower's source and then its job; this keeps secrets off ssh's command line
    log: str
    silence: float  # seconds, after which the link is taken for cut


class KeeperJob(TypedDict):
    argv: Sequence[str]
    env: dict[str, str]
    grace: float  # seconds between SIGTERM and SIGKILL
    floor: int | None  # the memory guard's, if it is on
    stop_command: Sequence[str]  # run however the engine ends
    secrets: Sequence[str]  # to keep out of the log
    log: str
    ending_file: str | None  # where to record how it ended
    cleaner: NotRequired[Sequence[str]]  # in place of `stop_command`: started first, and its input closes at the end
    peers: NotRequired[Sequence[Peer]]  # for a leader
    peer_lost: NotRequired[str]  # for a leader: a pattern in the log of a rank that lost another
    path: NotRequired[Sequence[str]]  # for a follower: folders to put first on PATH
    silence: NotRequired[float]  # for a follower


class SpareJob(TypedDict):
    """What a spare's keeper is told first. Its KeeperJob follows when the spare is put to use."""

    argv: Sequence[str]
    env: dict[str, str]


class Ending(TypedDict):
    """How an engine ended.

    `lost` is for a keeper that died without a report, `unlinked` for a node that can no longer be reached.
    """

    ended: Literal["stopped", "exited", "guard", "failed", "unlinked", "lost"]
    code: NotRequired[int]  # the engine's exit code; below zero for a signal
    reason: NotRequired[str]
    node: NotRequired[str | None]  # where it happened, if not on the first


class Started(TypedDict):
    pid: int


class Heartbeat(TypedDict):
    pass
