import resource

import pytest

from support import gateways


@pytest.fixture(scope="session")
def sleepy_engine(tmp_path_factory):
    return gateways.make_sleepy_engine(tmp_path_factory.mktemp("sleepy-vllm"))


@pytest.fixture
def configure(sleepy_engine, model):
    return lambda **entries: gateways.write_config(sleepy_engine, model(), **entries)


@pytest.fixture
def serve(configure):
    """Starts a gateway for these entries. It is stopped with every other server when the test ends."""

    def start(*words, open_files=None, **entries):
        configure(**entries)
        limit = open_files and (lambda: resource.setrlimit(resource.RLIMIT_NOFILE, open_files))
        return gateways.Gateway.start(*words, preexec_fn=limit)

    return start


@pytest.fixture
def events(children):
    """Gives what one engine has done, or all of them."""
    return lambda name=None: [each["event"] for each in children() if name in (None, each["name"])]
