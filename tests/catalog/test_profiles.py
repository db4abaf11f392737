"""The shipped data is sound, and the user's own files override it."""

import json
import tomllib

import jsonschema
import pytest

from sparkserve import disk
from sparkserve.catalog import folders, profiles
from sparkserve.core.settings import DRAFT_SETTINGS, SETTING_NAMES, Settings
from sparkserve.engines import registry
from sparkserve.engines.installed import releases

SHIPPED = folders.locate_shipped("profiles")
SCHEMAS = {"chips": "chips", "hardware": "hardware", "rules": "rules", "families": "rules", "formats": "formats"}
SCHEMAS["quantizing"] = "quantizing"


def schema(name):
    return json.loads((SHIPPED / "schemas" / f"{name}.json").read_text())


def tables(name):
    engine = registry.find_engine(name)
    return [(engine, releases.load_table(engine, version)) for version in releases.list_versions(engine)]


@pytest.mark.parametrize("kind", SCHEMAS)
def test_files_follow_their_schema(kind):
    paths = list((SHIPPED / kind).glob("*.toml"))
    assert paths
    for path in paths:
        jsonschema.validate(tomllib.loads(path.read_text()), schema(SCHEMAS[kind]))


def test_schema_lists_every_setting():
    assert tuple(schema("rules")["$defs"]["rule"]["properties"]["set"]["properties"]) == SETTING_NAMES


def test_every_value_that_a_rule_sets_exists_in_some_release():
    known = tables("vllm") + tables("sglang")
    for rule in profiles.load_rulebook().rules:
        for setting, values in rule.set.items():
            for value in values if isinstance(values, list) else [values]:
                if value != "auto" and setting not in DRAFT_SETTINGS:
                    spelled = [(table, engine.spell(Settings(**{setting: value}), table)) for engine, table in known]
                    assert any(table.accepts(a[0].flag, a[0].value) for table, a in spelled if a), (setting, value)


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_every_flag_that_we_read_exists_in_some_release(name):
    engine = registry.find_engine(name)
    ours = {*(option.flag for option in engine.options), *engine.draft_flags, *engine.secret_flags}
    assert ours <= {flag for _, table in tables(name) for flag in table.flags}


def own(name, text):
    disk.write(folders.locate_user_folder("profiles") / name, text)


def test_a_profile_alone_makes_a_gpu_known(cli, model, tmp_path):
    saved = cli("hardware", "--hardware", "h100", "--json").out.replace('"sm": 90', '"sm": 130').replace("H100", "Next")
    (tmp_path / "next.json").write_text(saved)
    assert "unknown-gpu" in cli("plan", model(), "--hardware", "next.json", "--json").codes
    own("hardware/next.toml", 'title = "Next"\nmatches = "Next"\nsm = 130\ntotal_gib = 96\nsource = "its label"\n')
    for hardware in ("next", "next.json"):
        assert "unknown-gpu" not in cli("plan", model(), "--hardware", hardware, "--json").codes


def test_users_gpu_and_rule(cli, model):
    own("hardware/box.toml", 'title = "Box"\nsm = 86\ntotal_gib = 48\nsource = "its label"\n')
    own(
        "rules/00-mine.toml",
        '[[rule]]\nwhen = { sm = 86, version = ">=0.25,<1" }\nset = { tool_parser = "pythonic", sequences = 3 }\n'
        'env = { MINE = "1" }\nwhy = "It is mine."\nsource = "me"\n',
    )
    result = cli("plan", model(), "--hardware", "box", "--json")
    assert (result.flags["--tool-call-parser"], result.flags["--max-num-seqs"]) == ("pythonic", "3")
    assert {"setting": "MINE", "value": "1", "why": "It is mine.", "source": "me"} in result.json["decisions"]
    assert cli("plan", model(), "--hardware", "box", "--json", "--users", "5").flags["--max-num-seqs"] == "5"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('[[rule]]\nwhen = { engin = "vllm" }\nwhy = "x"\nsource = "y"', "Did you mean engine?"),
        ('[[rule]]\nwhen = { version = "0.25" }\nwhy = "x"\nsource = "y"', "comparison"),
        ('[[rule]]\nset = { context = "long" }\nwhy = "x"\nsource = "y"', "rule[0].set.context"),
        ("[[rule]\n", "line 1"),
    ],
)
def test_users_broken_rule(cli, model, text, named):
    own("rules/mine.toml", text)
    result = cli("plan", model(), "--hardware", "h100", "--json")
    assert (result.code, "mine.toml" in result.advice, named in result.advice) == (2, True, True)
