"""Seeded Compose files and units give the reader the same command and variables as they give Compose and systemd."""

import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from sparkserve.launchfiles.shell import unknowns
from support import launch_files

pytestmark = pytest.mark.full
SERVICES = 200
COMPOSE_WORDS = [
    *("a", "0761412", "12.10", "off", "é", "x#y", "'a b'", '"c  d"', """'{"k": [1, 2]}'""", '"{\\"k\\":1}"', '{"k":1}'),
    *("a\\ b", "''", "$$x", "$${y}", "$SET", "${SET}", "${SAVED}", "${NONE:-d e}", "${EMPTY:-f}", "${EMPTY-g}h"),
    *("${NONE:-${SET:-i}}", "${SET:+j}", "k${NONE:+l}", "${SET:?m}", '"n\\to"', "p\n", " # note\nq"),
]
UNIT_WORDS = [
    *("a", "0761412", "é", "x#y", "'a b'", '"c  d"', """'{"k": [1, 2]}'""", '"{\\"k\\":1}"', '{"k":1}', '"a\\sb"'),
    *("%%", "%n", '"\\x41\\xc3\\xa9"', "e\\\\f", "g \\\n  h", "i \\\n# note\n  j", "k\\\nl", '"m;n"', "o|p"),
]


def run_tool(*words, **env):
    if not shutil.which(words[0]):
        pytest.skip(f"{words[0]} is not installed")
    done = subprocess.run(words, env=os.environ | env, capture_output=True, text=True, timeout=300, check=True)
    return done.stdout + ("" if words[0] == "docker-compose" else done.stderr)


def draw_words(choices, draw):
    return ["".join(draw.choices(choices, k=draw.choice((1, 1, 2)))) for _ in range(draw.randint(1, 5))]


def test_compose_files():
    draw, services = random.Random(0), {"base": {"image": "x", "environment": ["A=base", "C=${SET}"]}}
    for number in range(SERVICES):
        words, values = draw_words(COMPOSE_WORDS, draw), draw.sample(COMPOSE_WORDS[:-2], 2)
        services[f"s{number}"] = {
            "image": "x",
            "entrypoint": draw.choice(["vllm serve 'm'", ["vllm", "serve", "m"]]),
            "command": draw.choice([" ".join(words), words]),
            "environment": draw.choice([{"A": values[0], "SAVED": None}, [f"B={values[1]}", "SET", "NONE"]]),
            **draw.choice([{}, {"extends": {"service": "base"}}, {"env_file": "more.env"}]),
        }
    Path(".env").write_text('# saved\nSAVED="from ${SET}" # why\nSET=overridden\n')
    Path("more.env").write_text("A=file\nexport D='d $x'\nE=e f # why\n")
    outside = {"SET": "set", "EMPTY": ""}
    launches = launch_files.read(json.dumps({"services": services}, indent=1), "compose.yaml", **outside)
    real = json.loads(run_tool("docker-compose", "-p", "x", "config", "--format", "json", **outside))["services"]
    assert len(launches) == SERVICES
    for number, launch in enumerate(launches):
        service = real[f"s{number}"]  # it writes $ as $$ again
        env = {name: value.replace("$$", "$") for name, value in service["environment"].items() if value is not None}
        words = [word.replace("$$", "$") for word in service["command"]]
        # A variable that is passed on from outside, where it is unset, is kept as an unknown: it may be a key.
        known = {name: value for name, value in launch.call.env.items() if not unknowns.is_unset(value)}
        assert ([*map(unknowns.drop_unset, launch.call.words[1:])], known) == (words, env), services[f"s{number}"]


def test_units():
    draw, launches = random.Random(0), {}
    Path("vllm").symlink_to("/bin/true")
    for name in (f"u{number}.service" for number in range(SERVICES)):
        words, value = " ".join(draw_words(UNIT_WORDS, draw)), draw.choice(UNIT_WORDS[:13])
        reset = draw.choice(["", "ExecStart=/bin/false\nExecStart=\nEnvironment=GONE=1\nEnvironment=\n"])
        start = f"ExecStart = {draw.choice(['', '-', '+'])}{Path('vllm').absolute()} serve m {words}"
        text = f'; why\n[Service]\n{reset}Environment=A={value} "B=b  c"\n{start}\n'
        (launches[name],) = launch_files.read(text, name)
    dump = run_tool(
        "systemd-analyze", "verify", "--man=no", *(f"./{name}" for name in launches), SYSTEMD_LOG_LEVEL="debug"
    )
    for name, launch in launches.items():
        unit = dump.split(f"-> Unit {name}:")[1].split("-> Unit ")[0]
        line = re.search(r"Command Line: \S+ serve (.*)", unit)[1]
        words = [
            re.sub(r"\\(.)", r"\1", quoted) or bare for quoted, bare in re.findall(r'"((?:\\.|[^"\\])*)"|(\S+)', line)
        ]
        env = dict(re.findall(r"\tEnvironment: (\w+)=(.*)", unit))
        assert (list(launch.call.words), dict(launch.call.env)) == (words, env), Path(name).read_text()
