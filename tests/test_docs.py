"""The manual stays true."""

import json
import re
import runpy
import shlex
from pathlib import Path

import click
import pytest

from sparkserve import cli
from sparkserve.core.errors import InputError

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = [page for page in PAGES[1:] if page.name != "commands.md"]  # that one is generated


def test_command_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "command_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/command_reference.py"
    assert json.loads(script["SCHEMA"].read_text()) == script["build_schema"](), "run scripts/command_reference.py"


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_manual_is_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 22_000


def find_commands(page):
    """Return the arguments of each sparkserve command in the page's shell blocks and inline code."""
    text = page.read_text()
    blocks = "\n".join(re.findall(r"```sh\n(.+?)```", text, re.DOTALL)).replace("\\\n", " ")
    lines = [*blocks.splitlines(), *re.findall(r"`(sparkserve [^`]+)`", text)]
    commands = (shlex.split(part) for line in lines for part in re.split(r" && | \| ", line.partition(" #")[0]))
    return [words[1:] for words in commands if words and Path(words[0]).name == "sparkserve"]


def parse(words):
    command = cli.group
    while isinstance(command, click.Group):
        _, command, words = command.resolve_command(click.Context(command), words)
    command.make_context(command.name, words)


@pytest.mark.parametrize(
    "words",
    [words for page in (PAGES[0], *MANUAL, ROOT / "CHANGELOG.md") for words in find_commands(page)],
    ids=" ".join,
)
def test_command_in_the_manual_parses(words):
    parse(list(words))


@pytest.mark.parametrize("line", ["upp chat", "up chat --contxt 8K", "engine instal vllm", "diff chat"])
def test_mistyped_command_does_not_parse(line):
    with pytest.raises((click.UsageError, InputError)):
        parse(line.split())
