"""Plans over a matrix of models and hardware, against the real parsers and every release's table."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest

import sparkserve
from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from sparkserve.planning.rules import is_dead
from support import checkpoints
from support.adapters import write_adapter
from support.drafts import FORMATS, write_draft

pytestmark = pytest.mark.full

HARDWARE = ("dgx-spark", "jetson-thor", "rtx-pro-6000", "rtx-5090", "rtx-4090", "h100", "h200", "b200")
FAMILIES = ("laguna", "gemma4", "glm4_moe", "kimi_k2", "minimax_m2", "mistral", "nemotron_h", "deepseek_v3", "qwen3")
RELEASES = [
    (name, version) for name in ("vllm", "sglang") for version in releases.list_versions(registry.find_engine(name))
]


@pytest.fixture
def matrix(model, tmp_path):
    """Gives the distinct plans for one release, but for those that it refuses."""
    wishes = [
        {},
        {"context": "16K", "users": 64, "text_only": True},
        {"draft": "ngram", "trust_remote_code": True},
        {"draft": str(model("dflash")), "nodes": 2},
    ]
    workloads = [{"workload": name} for name in ("chat", "code", "batch")]
    target = checkpoints.MODELS["dense-8b"][0]
    drafts = [{"workload": "code", "draft": str(write_draft(tmp_path / kind, kind, target))} for kind in FORMATS]
    cases = [*itertools.product([model(name) for name in checkpoints.MODELS if name != "dflash"], HARDWARE, wishes)]
    cases += [(checkpoints.write(tmp_path / name, model_type=name), "h100", {}) for name in FAMILIES]
    cases += itertools.product([model("dense-8b"), model("hybrid"), model("latent")], ("h100", "dgx-spark"), workloads)
    cases += [(model("dense-8b"), "h100", draft) for draft in drafts]
    reranker = checkpoints.write(tmp_path / "reranker", architectures=["Qwen3ForCausalLM"], model_type="qwen3")
    adapters = {"plain": write_adapter(tmp_path / "plain"), "comma": write_adapter(tmp_path / "a, b", r=24)}
    cases += [(reranker, "h100", {}), (model(), "h100", {"task": "embed"}), (model(), "h100", {"lora": adapters})]

    def plans(engine, version):
        made = (sparkserve.plan(m, hardware=h, engine=engine, engine_version=version, **w) for m, h, w in cases)
        distinct = {tuple(plan.argv): plan for plan in made if plan.verdict != "no"}
        assert len(distinct) > 50
        return [
            (plan.argv[registry.find_engine(engine).recognise(plan.argv) :], plan.env) for plan in distinct.values()
        ]

    return plans


@pytest.mark.parametrize(("engine", "version"), [("vllm", "0.34.0"), ("vllm", "0.35.0"), ("sglang", "0.5.23")])
def test_real_parser_accepts(matrix, real_engines, engine, version):
    lines = [words for words, _ in matrix(engine, version)]
    command = [
        real_engines / f"{engine}-{version}/bin/python",
        Path(__file__).with_name("real_parser.py"),
        engine,
        "parse",
    ]
    done = subprocess.run(
        command, input=json.dumps([*lines, ["--nonsense"]]), capture_output=True, text=True, check=True
    )
    *errors, control = json.loads(done.stdout.splitlines()[-1])
    assert control
    assert [(words, error) for words, error in zip(lines, errors, strict=True) if error] == []


@pytest.mark.parametrize(("engine", "version"), RELEASES)
def test_exact_names_and_values_are_in_the_table(matrix, engine, version):
    table = releases.load_table(registry.find_engine(engine), version)
    for words, env in matrix(engine, version):
        assert not [name for name in env if is_dead(name, registry.find_engine(engine), table)]
        for word, value in zip(words, [*words[1:], "--"], strict=True):
            if word.startswith("--"):
                flag = table.flags[word]
                assert (flag.takes == "nothing") == value.startswith("--"), word
                assert not flag.choices or value in flag.choices or value.upper() in flag.choices, (word, value)
            if word == "--speculative-config":
                assert json.loads(value).keys() <= set(table.speculative_keys)
                assert json.loads(value)["method"] in table.speculative_methods
            if word == "--speculative-algorithm":
                assert value in table.speculative_methods
