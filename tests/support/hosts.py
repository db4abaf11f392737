"""Two test hosts, `a` and `b`: network namespaces joined by a veth cable, each with a real sshd.

Keys, known hosts and ssh's configuration lie in the test's folder, and an `ssh` first on PATH points there.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest

from support.commands import finish
from support.engines import is_alive, wait_for

ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}
PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = {name: shutil.which(name, path=PATH) for name in ("ip", "ssh", "sshd", "ssh-keygen", "rsync")}


def call(program, *words):
    return subprocess.run([PROGRAMS[program], *map(str, words)], capture_output=True, text=True, check=True).stdout


@contextlib.contextmanager
def joined(folder):
    if os.geteuid() != 0 or not all(PROGRAMS.values()):
        pytest.skip("needs root and .ci/tools")
    with contextlib.closing(Hosts(folder)) as hosts:
        try:
            hosts.make_spaces()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces here: {error.stderr}")
        hosts.build()
        yield hosts


class Hosts:
    def __init__(self, folder):
        self.folder = folder
        self.spaces = {name: f"sparkserve-{os.getpid()}-{name}" for name in ADDRESSES}
        self.daemons = {}
        self.made = []

    def make_spaces(self):
        for space in self.spaces.values():
            call("ip", "netns", "add", space)
            self.made.append(space)
        self.ip("a", "link", "add", "cable-a", "type", "veth", "peer", "name", "cable-b", "netns", self.spaces["b"])

    def build(self):
        (self.folder / "bin").mkdir(parents=True)
        (self.folder / "sys").mkdir()
        for name in ("user", *ADDRESSES):
            call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / name)
        known = (f"{address} {(self.folder / f'{name}.pub').read_text()}" for name, address in ADDRESSES.items())
        (self.folder / "known_hosts").write_text("".join(known))
        (self.folder / "config").write_text(
            f"IdentityFile {self.folder}/user\nIdentitiesOnly yes\nIdentityAgent none\nGlobalKnownHostsFile none\n"
            f"UserKnownHostsFile {self.folder}/known_hosts\n"
            + "".join(f"Host {name}\nHostName {address}\n" for name, address in ADDRESSES.items())
        )
        (self.folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {PROGRAMS["ssh"]} -F {self.folder}/config "$@"\n')
        (self.folder / "bin/ssh").chmod(0o755)
        for name, address in ADDRESSES.items():
            self.ip(name, "address", "add", f"{address}/24", "dev", f"cable-{name}")
            self.ip(name, "link", "set", f"cable-{name}", "up")
            self.ip(name, "link", "set", "lo", "up")
            self.start_sshd(name)

    def ip(self, host, *words):
        call("ip", "-n", self.spaces[host], *words)

    def inside(self, host, *words):
        """With mounts of its own, and its own interfaces in /sys. `ip netns exec` would hide the cgroups too."""
        view = self.folder / "sys"
        steps = [f"mount -t sysfs none {view}"]
        steps += [f"mount --bind {view}/{part} /sys/{part}" for part in ("class/net", "devices/virtual/net")]
        shell = ["sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]
        return ["nsenter", f"--net=/run/netns/{self.spaces[host]}", "unshare", "--mount", *shell, *map(str, words)]

    def start_sshd(self, host, mounts=None, env=None):
        """`mounts` gives the host folders of its own: what it finds at each path, in place of what is here."""
        self.stop_sshd(host)
        home, log = self.folder / f"home-{host}", self.folder / f"sshd-{host}.log"
        home.mkdir(exist_ok=True)
        log.write_text("")
        variables = {"HOME": home, "CHILD_REPORT": os.environ["CHILD_REPORT"], **(env or {})}
        (self.folder / f"sshd-{host}").write_text(
            f"ListenAddress {ADDRESSES[host]}\nHostKey {self.folder / host}\nPidFile none\n"
            f"AuthorizedKeysFile {self.folder}/user.pub\nStrictModes no\nAuthenticationMethods publickey\n"
            f"PermitUserRC no\nUsePAM no\nSetEnv {' '.join(f'{k}={v}' for k, v in variables.items())}\n"
        )
        steps = ["mount -t tmpfs none /run", "mkdir /run/sshd"]
        steps += [shlex.join(["mount", "--bind", str(own), str(path)]) for path, own in (mounts or {}).items()]
        steps += [f"exec {PROGRAMS['sshd']} -D -E {log} -f {self.folder}/sshd-{host}"]
        self.daemons[host] = subprocess.Popen(self.inside(host, "sh", "-c", " && ".join(steps)))
        wait_for(lambda: "Server listening" in log.read_text(), 20)

    def stop_sshd(self, host):
        if daemon := self.daemons.pop(host, None):
            daemon.terminate()
            daemon.wait()

    def spawn(self, *words):
        """sparkserve, on a."""
        env = os.environ | {"PATH": f"{self.folder}/bin:{PATH}"}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(self.inside("a", sys.executable, "-m", "sparkserve", *words), env=env, **pipes)

    def run(self, *words, seconds=120):
        return finish(self.spawn(*words), seconds)

    def processes(self, host):
        """All that runs on a host, but for its sshd."""
        found = []
        for pid in filter(is_alive, map(int, call("ip", "netns", "pids", self.spaces[host]).split())):
            try:
                found += [process] if not (process := psutil.Process(pid)).name().startswith("sshd") else []
            except psutil.NoSuchProcess:
                continue
        return found

    def close(self):
        for host in list(self.daemons):
            self.stop_sshd(host)
        for space in self.made:
            for pid in call("ip", "netns", "pids", space).split():
                subprocess.run(["kill", "-KILL", pid], capture_output=True)
            call("ip", "netns", "delete", space)
