"""The shipped tables, against the parsers of the real engines."""

import json
import os
import subprocess
import tomllib
from functools import cache
from pathlib import Path

import msgspec
import pytest

from sparkserve.core.table import Table

pytestmark = pytest.mark.full

HERE = Path(__file__).parent
TAKES = {0: "nothing", None: "one", 1: "one", "?": "optional"}

# Free text to the parser, but looked up as the engine starts.
CHECKED_LATER = {
    "vllm-0.34.0": {"--attention-backend", "--kv-cache-dtype", "--reasoning-parser", "--tool-call-parser"},
    "vllm-0.35.0": {
        "--attention-backend",
        "--kv-cache-dtype",
        "--moe-backend",
        "--reasoning-parser",
        "--tool-call-parser",
    },
    "sglang-0.5.23": set(),
}
# Lists that are computed at run time, which the table leaves open.
COMPUTED = {
    "vllm-0.34.0": {"--mm-processor-device"},
    "vllm-0.35.0": {"--mm-processor-device"},
    "sglang-0.5.23": {"--kv-canary-real-data"},
}
# Values that the parser takes only when some variable is set.
CONDITIONAL = {"--sampling-backend": {"token_oracle"}}

each_release = pytest.mark.parametrize("release", CHECKED_LATER)


def ask(release, question, given=None):
    python = Path(os.environ["SPARKSERVE_TEST_ENGINES"], release, "bin/python")
    command = [python, HERE / "real_parser.py", release.partition("-")[0], question]
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@cache
def real_options(release):
    return {name: option for option in ask(release, "describe") for name in option["names"]}


def shipped(release):
    text = (HERE.parents[1] / f"profiles/engines/{release}.toml").read_text()
    return msgspec.convert(tomllib.loads(text), Table).flags


@each_release
def test_names_and_aliases(release):
    ours = {frozenset((name, *flag.aliases)) for name, flag in shipped(release).items()}
    assert ours == {frozenset(option["names"]) for option in real_options(release).values()}


@each_release
def test_arity(release):
    flags, real = shipped(release), real_options(release)
    ours = {name: flag.takes for name, flag in flags.items()}
    assert ours == {name: TAKES.get(real[name]["nargs"], "many") for name in flags}


@each_release
def test_choices(release):
    ours = {name: set(flag.choices) - CONDITIONAL.get(name, set()) for name, flag in shipped(release).items()}
    real = {name: set(real_options(release)[name]["choices"]) for name in ours}
    differing = {name for name in ours if ours[name] != real[name]}
    assert differing == CHECKED_LATER[release] | COMPUTED[release]
    assert not any(real[name] for name in CHECKED_LATER[release])
    assert not any(ours[name] for name in COMPUTED[release])


@pytest.mark.parametrize(
    ("release", "valid", "invalid", "reason"),
    [
        ("vllm-0.35.0", ["org/model", "-tp", "2"], ["--enable-auto-tool-choice"], "--tool-call-parser"),
        ("sglang-0.5.23", ["--model-path", "org/model"], ["--kv-cache-dtype", "fp8"], "invalid choice"),
    ],
)
def test_parse_answers_for_each_command_line(release, valid, invalid, reason):
    unknown, refused, accepted = ask(release, "parse", [[*valid, "--not-a-flag"], [*valid, *invalid], valid])
    assert "--not-a-flag" in unknown
    assert reason in refused
    assert accepted is None
