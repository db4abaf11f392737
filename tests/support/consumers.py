"""Reads emitted text by the rules of the program that it is for. Each reader gives a command and its variables."""

import codecs
import csv
import json
import os
import re
import shlex
import subprocess
import sys

import httpx
import yaml

from support import checkpoints

COMMIT = "0123456789abcdef0123456789abcdef01234567"
# Stands in for docker and podman: it has no images, and prints how it was started.
RECORDER = f"""#!{sys.executable} -IS
import json, os, sys
sys.exit(1) if sys.argv[1] == "image" else print(json.dumps([sys.argv, dict(os.environ)]))
"""


def cached_repo(hub):
    """Writes acme/tiny into a Hub cache, with links from its snapshot to its blobs."""
    repo = hub / "models--acme--tiny"
    (repo / "snapshots" / COMMIT).mkdir(parents=True)
    for blob in checkpoints.write(repo / "blobs").iterdir():
        (repo / "snapshots" / COMMIT / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    return repo


def recorder(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(RECORDER)
    path.chmod(0o755)
    return path


def script(text, *words):
    """Really runs it; what it starts must be the recorder."""
    done = subprocess.run(["/bin/sh", "-s", *words], input=text.encode(), capture_output=True, check=True)
    assert not done.stderr
    return tuple(json.loads(done.stdout))


def run_sglang(argv, env, folder):
    """Really runs a `python -c` command, and returns the arguments that SGLang's module gets from it."""
    (folder / "sglang").mkdir()
    (folder / "sglang/__init__.py").touch()
    (folder / "sglang/launch_server.py").write_text(
        "import json, sys\nif __name__ == '__main__': print(json.dumps(sys.argv[1:]))"
    )
    return json.loads(subprocess.check_output([sys.executable, *argv[argv.index("-c") :]], env=env, cwd=folder))


def llama_swap(text, name=None, port=5800):
    """As internal/config of llama-swap does it: variables, YAML, comments, macros, backslashes, then a POSIX split."""
    text = re.sub(r"\$\{env\.(\w+)\}", lambda match: os.environ[match[1]], text)
    models = yaml.safe_load(text)["models"]
    name = name or next(iter(models))
    entry = models[name] | {
        "cmd": "\n".join(x for x in models[name]["cmd"].split("\n") if not x.strip().startswith("#"))
    }
    flat = json.dumps(entry).replace("${MODEL_ID}", json.dumps(name)[1:-1]).replace("${PORT}", str(port))
    assert not re.search(r"\$\{[a-zA-Z0-9_-]+\}", flat), "an unknown macro rejects the whole config"
    entry = json.loads(flat)
    command = "\n".join(line.rstrip().removesuffix("\\") for line in entry["cmd"].split("\n"))
    return shlex.split(command), dict(setting.split("=", 1) for setting in entry.get("env", []))


def systemd(text):
    """By systemd.syntax(7) and systemd.service(5)."""
    lines = re.sub(r"(?m)^#.*\n", "", text).replace("\\\n", " ").split("\n")
    (start,) = (line.removeprefix("ExecStart=") for line in lines if line.startswith("ExecStart="))
    settings = [_unit_words(line.removeprefix("Environment="))[0] for line in lines if line.startswith("Environment=")]
    argv = [re.sub(r"\$\$|\$\{(\w+)\}", lambda m: os.environ[m[1]] if m[1] else "$", w) for w in _unit_words(start)]
    return argv, dict(setting.split("=", 1) for setting in settings)


def _unit_words(line):
    assert "%" not in line.replace("%%", ""), "a specifier"
    words = (quoted or bare for quoted, bare in re.findall(r'"((?:\\.|[^"\\])*)"|([^ ]+)', line.replace("%%", "%")))
    return list(map(unescaped, words))


def unescaped(word):
    return codecs.escape_decode(word.encode())[0].decode()


def compose(text):
    """The first service's command, variables and read-only mounts."""

    def expand(value):
        def variable(match):
            assert match[0] != "$", "a lone $"
            return "$" if not match[1] else os.environ[match[1]] if match[2] == "?" else os.environ.get(match[1], "")

        return re.sub(r"\$\$|\$\{(\w+):([?-])\}|\$", variable, value)

    service = next(iter(yaml.safe_load(text)["services"].values()))
    binds = [volume for volume in service["volumes"] if isinstance(volume, dict) and volume["read_only"]]
    return (
        [expand(word) for word in (*service.get("entrypoint", ()), *service["command"])],
        {name: expand(value) for name, value in service["environment"].items()},
        {expand(bind["target"]): expand(bind["source"]) for bind in binds},
    )


def container(argv, outer):
    """The command, variables and read-only mounts inside a `docker run`."""
    words, options = list(argv[argv.index("run") + 1 :]), []
    while words[0].startswith("-"):
        flag = words.pop(0)
        options.append((flag, None if flag in ("--rm", "--init", "--no-healthcheck") else words.pop(0)))
    settings = [value.partition("=") for flag, value in options if flag == "-e"]
    mounts = [next(csv.reader([value])) for flag, value in options if flag == "--mount"]
    return (
        [value for flag, value in options if flag == "--entrypoint"] + words[1:],
        {name: value if equals else outer.get(name) for name, equals, value in settings},
        {m[2].removeprefix("target="): m[1].removeprefix("source=") for m in mounts if m[3:] == ["readonly"]},
    )


def is_healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200
    except httpx.HTTPError:
        return False
