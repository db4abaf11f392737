"""Plug-ins that work and that do not, templates of the user's, and completion. tests/full installs one for real."""

import os
import shutil
import tomllib
from pathlib import Path

import pytest

from support.commands import run

PLUGIN = Path(__file__).parents[1] / "plugin"
SMALLEST = """
from sparkserve.core.plan import Memory
from sparkserve.engines.dialect import Dialect

class Acme(Dialect):
    name = "acme"
    demo = {demo}

    def estimate(self, facts, settings, extra_bytes):
        return Memory(facts.machine.total_bytes, facts.machine.free_bytes, 2**30, 2**30, 2**33, 2**20, 0)
"""


@pytest.fixture
def plugged(tmp_path, monkeypatch):
    """Lays the plug-in out as pip would, and gives its package's folder."""
    package = shutil.copytree(PLUGIN / "sparkserve_acme", tmp_path / "site/sparkserve_acme")
    groups = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{group}]\n{name} = {target}\n" for group, points in groups.items() for name, target in points.items()]
    (tmp_path / "site/sparkserve_acme-1.0.dist-info").mkdir()
    (tmp_path / "site/sparkserve_acme-1.0.dist-info/entry_points.txt").write_text("".join(lines))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    return package


def test_a_plug_in_adds_a_target_an_engine_and_a_gpu(plugged, model):
    result = run("emit", "procfile", model(), "--hardware", "acme-48", "--engine", "acme", "--engine-version", "1.0")
    assert result.out.startswith("tiny: env ") and f" acme serve {model()} " in result.out


def test_a_subclass_of_vllm_keeps_its_rules(plugged, model):
    words = ("plan", model(), "--hardware", "dgx-spark", "--engine-version", "0.35.0", "--json", "--engine")
    variables = run(*words, "acme").json["env"]
    assert variables == run(*words, "vllm").json["env"]
    assert (variables["VLLM_NO_USAGE_STATS"], variables["VLLM_HOST_IP"]) == ("1", "127.0.0.1")


@pytest.mark.parametrize("demo", [False, True])
def test_an_engine_needs_only_a_name_and_an_estimate(plugged, model, demo):
    (plugged / "engine.py").write_text(SMALLEST.format(demo=demo))
    result = run("plan", model(), "--hardware", "h100", "--engine", "acme", "--engine-version", "1.0", "--json")
    assert result.code == 0
    assert result.json["argv"][:2] == ["acme", "serve"]
    assert (result.json["expected_speed"] is None) == demo


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("Acme(Dialect)", "Acme", "must subclass"),
        ("def estimate", "def guess", "estimate"),
        ("name =", "x =", "no name"),
    ],
)
def test_an_engine_that_lacks_something_is_skipped_with_the_reason(plugged, model, old, new, reason):
    (plugged / "engine.py").write_text(SMALLEST.format(demo=False).replace(old, new))
    result = run("plan", model(), "--hardware", "h100", "--json")
    assert result.code == 0
    assert reason in result.advice


def test_a_plug_in_that_cannot_be_imported_stops_nothing_else(plugged, model):
    (plugged / "__init__.py").write_text("raise SystemExit('no licence')")
    result = run("emit", "shell", model(), "--hardware", "h100", "--json")
    assert result.code == 0 and "plugin" in result.codes and "no licence" in result.advice
    assert run("emit", "procfile", model(), "--hardware", "h100").code == 1


def test_a_bad_profile_and_an_emitter_that_fails_are_named(plugged, model):
    (plugged / "profiles/hardware/bad.toml").write_text('title = "x"\ntotal_gib = 1\nsource = "x"\nmatches = "("')
    (plugged / "procfile.py").write_text("def emit(job): return {'../outside': ''}")
    result = run("emit", "procfile", model(), "--hardware", "acme-48", "--json", "-o", "out/")
    assert result.code == 1 and "bad.toml" in result.advice and "The emitter for procfile failed" in result.advice


def test_the_users_template_is_used_and_a_broken_one_is_named(cli, model, tmp_path):
    template = tmp_path / "home/config/sparkserve/templates/systemd.service.j2"
    template.parent.mkdir(parents=True)
    template.write_text("Description={{ server.name }}\n")
    assert cli("emit", "systemd", model(), "--hardware", "h100").out == "Description=tiny\n"
    for broken in ("{{ nothing }}", "{% if %}", "{{ 1 / 0 }}"):
        template.write_text(broken)
        result = cli("emit", "systemd", model(), "--hardware", "h100")
        assert result.code == 2 and str(template) in result.err


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("up la", ["plain,laguna"]),
        ("emit llama-swap laguna ac", ["plain,acme/tiny"]),
        ("plan ./", ["file,./"]),
        ("emit sy", ["plain,systemd"]),
        ("plan laguna --hardware dg", ["plain,dgx-spark"]),
    ],
)
def test_completion(tmp_path, line, offered):
    Path("sparkserve.toml").write_text('[models.laguna]\nmodel = "poolside/Laguna-S-2.1-NVFP4"')
    (tmp_path / "home/cache/huggingface/hub/models--acme--tiny").mkdir(parents=True)
    asked = {
        "_SPARKSERVE_COMPLETE": "bash_complete",
        "COMP_WORDS": f"sparkserve {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    assert run(env=os.environ | asked).out.split() == offered
