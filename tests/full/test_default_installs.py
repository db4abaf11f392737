"""Each default `engine install` resolves on the package index. Nothing is installed."""

import subprocess
import warnings
from dataclasses import replace

import pytest
import uv

from sparkserve.engines import registry
from sparkserve.engines.installed import install
from sparkserve.hardware import named

pytestmark = pytest.mark.full


def find_fault(requirement, processor):
    command = [uv.find_uv_bin(), "pip", "compile", "-", "--quiet", "--python-version", install.PYTHON]
    command += ["--python-platform", f"{processor}-manylinux_2_39", "--only-binary", ":all:"]  # Ubuntu 24.04
    for more in ([], ["--prerelease=allow"]):
        done = subprocess.run(
            [*command, *more], input=requirement, env=install.build_uv_environment(), capture_output=True, text=True
        )
        if not done.returncode:
            return None
    return done.stderr


@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
@pytest.mark.parametrize("name", ["vllm", "sglang", "transformers"])
@pytest.mark.parametrize("cuda", ["13.0", "13.2"])
def test_the_default_install_resolves(name, processor, cuda):
    machine = replace(named.load_machine("dgx-spark"), cuda=cuda)
    engine, fault = registry.find_engine(name), None
    for version in install.list_default_versions(engine, machine):
        if fault:
            warnings.warn(f"On {processor}, {name} falls back to {version}: {fault}", stacklevel=1)
        if not (fault := find_fault(f"{engine.requirement}=={version}", processor)):
            break
    assert fault is None
