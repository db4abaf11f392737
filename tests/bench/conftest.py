import contextlib
import threading
from dataclasses import replace

import pytest

from sparkserve.hardware import detect, named
from sparkserve.resolve import plans
from support import paced_server, tuning
from support.projects import make_options


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(**traits):
            server = stack.enter_context(paced_server.Server(**traits))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    return tuning.paced_engine(tmp_path_factory.mktemp("paced"))


@pytest.fixture
def baseline(model, monkeypatch):
    """The plan on a machine that passes for an H100."""
    machine = replace(named.load_machine("h100"), detected=True)
    monkeypatch.setattr(detect, "detect_machine", lambda _: machine)
    return plans.plan_model(str(model("dense-8b")), make_options(engine="vllm", engine_version="0.35.0"))
