"""What starts of one checkpoint on this machine showed."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from sparkserve.core.settings import SETTING_NAMES

VERSION = 1  # of the stored form


class Change(Struct, frozen=True):
    """A setting or variable that a start on this machine showed to need another value, and why."""

    setting: str  # or a variable
    value: Any
    why: str
    cost: str = ""  # in speed

    @property
    def is_variable(self) -> bool:
        return self.setting not in SETTING_NAMES


@dataclass(frozen=True)
class Lesson:
    """What earlier starts taught, for later plans to apply."""

    changes: tuple[Change, ...] = ()
    overhead_bytes: int = 0  # beyond the estimate
    failed_parsers: tuple[tuple[str, str | None], ...] = ()  # each setting and value that was tried, and did no better
    about: str = ""  # for people who look at the file
    version: int = VERSION
