"""A `sparkserve up` command becomes an entry with the same options."""

import tomllib
from pathlib import Path


def test_options_that_repeat_are_all_kept(cli):
    repeated = "--lora sql=org/sql --lora=chat=org/chat --alias a --alias b --env A=1 --env B=2"
    Path("start.sh").write_text(f"sparkserve up org/base {repeated}\n")
    result = cli("import", "start.sh", "--json")
    assert result.code == 0, result.advice
    assert tomllib.loads(Path("sparkserve.toml").read_text())["models"]["base"] == {
        "model": "org/base",
        "lora": {"sql": "org/sql", "chat": "org/chat"},
        "aliases": ["a", "b"],
        "env": {"A": "1", "B": "2"},
    }
