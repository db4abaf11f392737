"""Puts another model behind an entry's name: which of its options stay, and what becomes of its pins."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sparkserve.checkpoint.reference import Repo, split_name
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.project import Project
from sparkserve.library import selection
from sparkserve.library.cleanup import removal
from sparkserve.resolve import entries
from sparkserve.store import pins

# These describe one model, or trust its publisher. With another model they fail, or silently change its answers.
_MODEL_OPTIONS = ("draft", "lora", "quantize", "task", "trust_remote_code")
_MODEL_FLAGS = re.compile(
    "parser|auto-tool|template|tokenizer|revision|remote-code|quantiz|dtype|override|rope|generation-config"
    "|load-format|config-format|model-impl|speculative|draft|lora|runner|convert|task|pooler|is-embedding"
)


def keep_general_options(table: Mapping[str, Any], model: str, engine: str | None) -> dict[str, Any]:
    """Return the options of an entry that still apply once it serves `model`.

    Another revision or quant of the same repo keeps them all, but for flags that name a revision.
    """
    is_same_repo = split_name(table["model"]).id == split_name(model).id
    dropped = () if is_same_repo else _MODEL_OPTIONS
    kept = {key: value for key, value in table.items() if key not in dropped or (key, value) == ("draft", "off")}
    words, pattern = (
        [*map(str, kept.get("args", ()))],
        "^--(code-|tokenizer-)?revision" if is_same_repo else _MODEL_FLAGS,
    )
    flags = {
        word
        for reader, known in entries.list_flag_readers(engine)
        for argument in reader.read(words, {}, known).arguments
        if re.search(pattern, argument.flag)
        for word in argument.words[:1]
    }
    if flags:
        kept["args"] = entries.drop_flags(words, sorted(flags), engine)
    return {key: value for key, value in kept.items() if value != []}


def list_repos(name: str, project: Project) -> list[Repo]:
    """Return the repos that an entry uses: its model, draft and adapters."""
    models = selection.select_entries(Options(project=project))
    return [repo for model in models if model.name == name for repo in model.repos.values()]


def release_pins(name: str, old_repos: Collection[Repo], project: Project) -> Iterator[Finding]:
    """Remove the pins that only an entry's old model needed, and yield what is left to do. No download is deleted."""
    commits = {repo: pin.commit for repo in old_repos if (pin := pins.find(repo, project.lock))}
    locked = set(pins.load(project.lock))
    removal.remove_unused_pins(old_repos, project)
    for repo, commit in commits.items():
        if not pins.find(repo, project.lock):
            message = f"Removed the pin of {repo.name}@{commit}, which nothing uses now. Its download stays."
            yield Finding("note", "pin-removed", message, "To delete that, run: sparkserve prune")
    if locked & set(map(pins.make_key, old_repos)) and set(map(pins.make_key, list_repos(name, project))) - locked:
        fix = f"Run: {shlex.join(['sparkserve', 'pin', name])}"
        yield Finding("warning", "not-pinned", f"The old model of {name} was pinned, and the new one is not yet.", fix)
