"""Runs `worker.py` under a keeper, whose memory guard is always on, and follows its progress."""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sparkserve.core import secrets
from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import VISIBLE
from sparkserve.engines.installed.compressor import TITLE, Compressor
from sparkserve.quantize.staging import StagedBuild
from sparkserve.runtime import exits
from sparkserve.runtime.keeper.messages import Ending, KeeperJob
from sparkserve.runtime.kept_process import KeptProcess, spawn_keeper
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord

_SCRIPT = Path(__file__).with_name("worker.py")
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1
_VARIABLES = {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}


@dataclass(frozen=True)
class WorkerSetup:
    tool: Compressor
    staged: StagedBuild
    source: Path
    gpu: int | None
    floor: int  # the memory guard's


class _WorkerProcess(KeptProcess):
    def __init__(
        self, server: ServerRecord, keeper: "subprocess.Popen[bytes]", staged: StagedBuild, stage: str
    ) -> None:
        super().__init__(server, keeper)
        self._staged, self._stage = staged, stage

    def follow(self, on_progress: Callable[[int], None]) -> None:
        """Pass on the worker's count until it ends, and raise unless it succeeded."""
        ending = None
        while not ending:
            ending = self._wait_for_ending(_POLL_SECONDS)
            if count := (self._staged.work / "progress").read_text().strip():
                on_progress(int(count))
        if ending["ended"] != "exited" or ending.get("code"):
            raise self._explain_ending(ending)

    def _explain_ending(self, ending: Ending) -> SparkserveError:
        again = f"The same command resumes from {self._staged.folder}; to give up, delete that."
        if ending["ended"] == "guard":
            message = f"{TITLE} was killed, to keep the host from freezing: {ending['reason']}."
            return SparkserveError(
                message, f"Stop what else holds memory (see sparkserve ps). {again}", code="memory-guard"
            )
        failure = self._staged.work / "failure"
        what = "was stopped" if ending["ended"] == "stopped" else exits.describe_exit(ending.get("code"), ())
        if failure.exists():
            what = f"could not {self._stage} the model: {failure.read_text(errors='replace')[:500].strip().rstrip('.')}"
        other = "--format nvfp4a16 needs no calibration. " if self._stage == "calibrate" else ""
        return SparkserveError(f"{TITLE} {what}.", f"See {self.server.log}. {other}{again}", code="build-failed")


def run_worker(setup: WorkerSetup, stage: str, on_progress: Callable[[int], None]) -> None:
    """Run one stage of the worker to its end. It stops when this process does, however that ends."""
    work = setup.staged.work
    (work / "failure").unlink(missing_ok=True)
    (work / "progress").write_text("")
    name = servers.BUILD_NAME
    server = ServerRecord(name, name, "", 0, str(setup.source), TITLE, setup.tool.version, started=time.time())
    with servers.hold_lock():
        process = _WorkerProcess(server, spawn_keeper(server, work)[0], setup.staged, stage)
    inherited = {name: value for name, value in os.environ.items() if not secrets.is_secret_variable(name)}
    device = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", VISIBLE: "" if setup.gpu is None else str(setup.gpu)}
    job = KeeperJob(
        # -P keeps our own modules off its path. `prune` spares the folders that a running command names.
        argv=[str(setup.tool.python), "-P", str(_SCRIPT), stage, str(setup.source), str(work)],
        env=inherited | _VARIABLES | device,
        grace=_GRACE_SECONDS,
        floor=setup.floor,
        stop_command=[],
        secrets=[],
        log=str(server.log),
        ending_file=None,
    )
    with contextlib.closing(process):
        process.tell(json.dumps(job).encode() + b"\n")
        process.follow(on_progress)
