"""Everything that the supervisor needs to run one plan."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.core.command import Command, Site, url_for
from sparkserve.core.errors import SparkserveError
from sparkserve.core.plan import Plan
from sparkserve.core.units import GIB
from sparkserve.resolve import sites
from sparkserve.resolve.options import Options
from sparkserve.runtime import ports
from sparkserve.store import servers


@dataclass(frozen=True)
class Launch:
    name: str
    plan: Plan
    site: Site
    command: Command
    grace_seconds: float = 8  # between SIGTERM and SIGKILL; vLLM takes about 5 to stop its workers

    @property
    def url(self) -> str:
        url = url_for(self.site.host, self.site.port)
        return url.replace("http", "https", 1) if self.plan.given.value("--ssl-certfile") else url

    @property
    def key(self) -> str | None:
        return self.plan.given.value("--api-key") or self.command.secret_env.get("VLLM_API_KEY")

    @property
    def patience(self) -> float:
        """Seconds to allow for a start. A Spark takes about 9 s per GiB of weights, and compiling adds minutes."""
        return 900 + 20 * self.plan.memory.weights_bytes / GIB

    @property
    def environment(self) -> dict[str, str]:
        env = {"PYTHONUNBUFFERED": "1", **os.environ, **self.command.env, **self.command.secret_env}
        install = self.plan.facts.release.install
        # Run-time compiles look for ninja beside the engine, and for nvcc.
        first = [str(install.executable.parent)] if install else []
        cuda = Path(env.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        return env | {"PATH": os.pathsep.join([*first, *os.get_exec_path(env), *[str(cuda)] * cuda.is_dir()])}


def prepare(plan: Plan, options: Options) -> Launch:
    """Fails if the name or the port is taken. They stay free only while `servers.lock` is held."""
    name, site = sites.server_name(plan, options), sites.local(plan, options)
    if twin := next((server for server in servers.running() if server.name == name), None):
        fix = f"Stop it with: sparkserve down {name}. To run a second, give it another --name."
        raise SparkserveError(f"{name} is already {twin.state} at {twin.url}.", fix, code="already-running")
    site = replace(site, port=ports.choose(site.host, sites.wanted_port(plan, options)))
    return Launch(name, plan, site, plan.facts.engine.command(plan, site))
