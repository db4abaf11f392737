"""Rules about the code's layout that an import contract cannot express."""

import ast
import re
import tomllib
from collections import defaultdict
from pathlib import Path

from sparkserve import cli
from sparkserve.engines import registry
from sparkserve.engines.installed import releases

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "sparkserve"
# Flags of docker, lm_eval and the like that an engine happens to have too.
OTHER_PROGRAMS = {"--config", "--device", "--format", "--help", "--model", "--version"}


def list_own_flags(command):
    own = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    names = command.list_commands(None) if hasattr(command, "list_commands") else []
    return own.union(*(list_own_flags(command.get_command(None, name)) for name in names))


def list_strings(path):
    tree = ast.parse(path.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    helps = {node.value for node in ast.walk(tree) if isinstance(node, ast.keyword) and node.arg == "help"}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings | helps)
    return [node.value for node in constants if isinstance(node.value, str)]


def test_only_an_engines_package_and_the_readers_of_launch_files_spell_its_words():
    engines = [registry.find_engine(name) for name in ("vllm", "sglang")]
    tables = [releases.load_table(engine, version) for engine in engines for version in releases.list_versions(engine)]
    flags = {flag for table in tables for flag in table.flags} - list_own_flags(cli.group) - OTHER_PROGRAMS
    marks = [mark for engine in engines for mark in (*engine.traits.log.ready, *engine.traits.log.stopping)]
    words = re.compile(
        "|".join([r"\b(VLLM|SGLANG)_", r"\b(vllm|sglang):\w", r"^/v1/\w", "^/(health|metrics)", *map(re.escape, marks)])
    )
    found = [
        (str(path.relative_to(SOURCE)), text)
        for path in SOURCE.rglob("*.py")
        if not {"engines", "launchfiles"} & set(path.relative_to(SOURCE).parts)
        for text in list_strings(path)
        if words.search(text) or flags.intersection(re.findall(r"--[\w-]+", text))
    ]
    assert found == []


def test_no_two_public_classes_share_a_name():
    places = defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(str(path.relative_to(SOURCE)))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_the_keepers_contract_forbids_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    modules = {"nvidia-ml-py": "pynvml", "py-rattler": "rattler", "pyyaml": "yaml"}
    names = [re.match(r"[\w-]+", line)[0] for line in project["project"]["dependencies"]]
    (contract,) = [each for each in project["tool"]["importlinter"]["contracts"] if "keeper" in each["name"]]
    assert {modules.get(name, name.replace("-", "_")) for name in names} <= set(contract["forbidden_modules"])
