"""Starts and stops the servers that against_plain.py compares."""

import contextlib
import ctypes
import mmap
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from sparkserve.bench.endpoint import Endpoint
from sparkserve.core.errors import SparkserveError
from sparkserve.core.options import Options, spell_flag
from sparkserve.resolve import plans
from sparkserve.runtime import launch
from sparkserve.store import servers
from sparkserve.store.config_search import find_current_project

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.engines import free_port


@dataclass
class Side:
    name: str
    model: str
    options: dict | None  # for `up`; None is plain `vllm serve`
    flags: list[str]
    small_pool: list[str]  # flags that let it share the GPU
    env: dict[str, str]
    engine_path: str | None
    port: int = field(default_factory=free_port)

    def plan(self):
        values = {**self._list_options(), "args": self.flags, "env": self.env}
        return plans.plan_model(self.model, Options.parse(values, find_current_project()))

    def build_command(self, shares_gpu):
        """Its words and variables. To share the GPU, the plan's own command is run, since `up` would plan anew."""
        more, model = self.small_pool if shares_gpu else [], self.plan()
        if self.options is None:
            program = model.plan.facts.release.install.executable
            argv = [str(program), "serve", self.model, "--host", "127.0.0.1", "--port", str(self.port)]
            ours = {"VLLM_NO_USAGE_STATS": "1", "PATH": f"{program.parent}:{os.environ['PATH']}"}
            return [*argv, "--served-model-name", self.name, *self.flags, *more], os.environ | ours | self.env
        if model.plan.verdict == "no":
            raise SparkserveError(f"The plan is refused. {model.plan.findings[0].message}", "")
        if shares_gpu:
            prepared = launch.prepare_launch(model)
            return [*prepared.command.argv, *more], prepared.environment
        words = [f"{spell_flag(name)}={value}" for name, value in self._list_options().items() if value]
        words += [f"--env={name}={value}" for name, value in self.env.items()]
        return [sys.executable, "-m", "sparkserve", "up", self.model, *words, "--", *self.flags], dict(os.environ)

    def _list_options(self):
        where = {"engine": "vllm", "engine_path": self.engine_path, "name": self.name, "port": self.port}
        return where | (self.options or {})


class Server:
    def __init__(self, side, argv, env, log):
        self.side, self.argv, self.log = side, argv, log
        self.endpoint = Endpoint(f"http://127.0.0.1:{side.port}", side.name)
        self.began = time.monotonic()
        with log.open("w") as said:
            print(*argv, file=said, flush=True)
            pipes = {"stdin": subprocess.DEVNULL, "stdout": said, "stderr": said}
            self.process = subprocess.Popen(argv, env=env, start_new_session=True, **pipes)

    def wait_for_answer(self):
        """The seconds from the command to its first answer."""
        while self.process.poll() is None:
            with contextlib.suppress(SparkserveError):
                self.endpoint.complete(["Hello"], 1)
                return time.monotonic() - self.began
            time.sleep(0.1)
        raise SparkserveError(f"It ended with {self.process.returncode}: see {self.log}", "")

    def wait_for_checks(self):
        """`up` goes on to check the answers, which must not run beside a measurement."""
        while (record := servers.find_running(self.side.name)) and record.state != "ready":
            time.sleep(0.1)
        return time.monotonic() - self.began


def stop_servers(running):
    family = []
    for server in running:
        with contextlib.suppress(psutil.NoSuchProcess):
            family += psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
    patience = time.monotonic() + 10
    for server in running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(max(patience - time.monotonic(), 0))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGKILL)  # a worker that outlived it would hold the GPU
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=2)


def drop_from_page_cache(folder):
    """Returns the share of the weights that is still cached, since some file systems ignore the advice."""
    pages = []
    for path in Path(folder).glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # pages that are not yet written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            pages.append(list_cached_pages(file))
    return sum(len(each) - each.count(0) for each in pages) / sum(map(len, pages))


def list_cached_pages(file):
    """A byte for each page, which is zero unless it is cached."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    size = ctypes.c_size_t(os.fstat(file.fileno()).st_size)
    found = ctypes.create_string_buffer(-(-size.value // mmap.PAGESIZE))
    # Python's own mmap does not tell the address of a read-only mapping.
    address = ctypes.c_void_p(libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0)))
    failed = libc.mincore(address, size, found)
    libc.munmap(address, size)
    return b"\1" * len(found) if failed else found.raw
