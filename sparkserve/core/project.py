"""Where a command runs: its folder, its sparkserve.toml and lock, and the GPUs that its shell lets it see."""

from dataclasses import dataclass
from pathlib import Path

CONFIG_NAME = "sparkserve.toml"
LOCK_NAME = "sparkserve.lock"


@dataclass(frozen=True)
class Project:
    """The command line or the API finds it once, so that the work depends on no state of the process."""

    folder: Path  # relative paths that the user typed start here
    config: Path  # it need not exist, unless it was named
    is_named: bool = False  # by --config or SPARKSERVE_CONFIG, and not found by a search
    visible_gpus: str | None = None  # CUDA_VISIBLE_DEVICES
    other_lock: Path | None = None  # in place of the one beside the config

    @property
    def lock(self) -> Path:
        return self.other_lock or locate_lock(self.config)


def locate_lock(config: Path) -> Path:
    return config.with_name(LOCK_NAME)
