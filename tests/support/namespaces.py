"""The real agents, in a network namespace that has only loopback, with an empty home and no variable of this shell."""

import contextlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.commands import finish


@dataclass
class Namespace:
    pid: int
    env: dict

    def spawn(self, *argv, **streams):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.Popen(["nsenter", f"--net=/proc/{self.pid}/ns/net", *argv], env=self.env, text=True, **pipes)

    def run(self, *words, seconds=1200):
        """Runs sparkserve."""
        with self.spawn(sys.executable, "-m", "sparkserve", *words) as process:
            try:
                return finish(process, seconds)
            finally:
                process.terminate()


@contextlib.contextmanager
def shut_in_agents(real_engines, home):
    agents, ip = real_engines / "agents", shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin")
    if os.geteuid() != 0 or not ip or not (agents / "node_modules/.bin/opencode").exists():
        pytest.skip("needs root and .ci/tools")
    folders = [agents / "node_modules/.bin", Path(shutil.which("node")).parent, os.defpath, agents / "aider/bin"]
    env = {name: value for name, value in os.environ.items() if name.startswith("XDG_")} | {
        "HOME": str(home),
        "PATH": os.pathsep.join(map(str, folders)),
        "HF_HUB_OFFLINE": "1",
        "SPARKSERVE_API_KEY": "sesame-1234",
    }
    holding = ["unshare", "--net", "sh", "-c", f"{ip} link set lo up && {ip} -brief link && exec cat"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline().startswith("lo ")
        yield Namespace(holder.pid, env)
