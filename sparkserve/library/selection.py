"""The models that pin, pull and outdated work on, and the repos that each of them needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sparkserve.catalog import profiles
from sparkserve.checkpoint import reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.settings import Given
from sparkserve.resolve import drafts, entries, known_drafts
from sparkserve.resolve.snapshots import pinned
from sparkserve.store import pins

T = TypeVar("T")
Role = str  # "model", "draft", "known draft" or "adapter NAME"


@dataclass(frozen=True)
class SelectedModel:
    name: str  # as typed
    model: str
    options: Options
    repos: Mapping[Role, Repo]  # none for folders
    error: SparkserveError | None = None  # of an entry that cannot be read
    is_draft_open: bool = False  # the user has said nothing of a draft
    known_draft: str = ""  # the trained draft that the model's pin names, or is to name
    notes: tuple[Finding, ...] = ()

    @property
    def keys(self) -> set[str]:
        return {pins.make_key(repo) for repo in self.repos.values()}


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """The result or the error of the work on one model. A folder has neither."""

    name: str
    result: T | None = None
    error: SparkserveError | None = None


def is_adapter(role: Role) -> bool:
    return role.startswith("adapter ")


def work_on_each(models: Sequence[SelectedModel], work: Callable[[SelectedModel], T]) -> list[Outcome[T]]:
    """Run `work` on each model. Where there are several, an error is kept and does not stop the others."""
    outcomes: list[Outcome[T]] = []
    for model in models:
        try:
            if model.error:
                raise model.error
            outcomes.append(Outcome(model.name, work(model) if model.repos else None))
        except SparkserveError as error:
            if len(models) == 1:
                raise
            outcomes.append(Outcome(model.name, error=error))
    return outcomes


def select_model(name: str, overrides: Options) -> SelectedModel:
    model, options = entries.resolve_model(name, overrides)
    project = options.project
    typed = (engine.read(options.args, {}, table) for engine, table in entries.list_flag_readers(options.engine))
    given = next((each for each in typed if each.settings.speculation), Given()) if options.args else Given()
    repo = None if model.startswith("/") else pinned.parse_model(model, options)
    held = known_drafts.find_held(repo, profiles.load_rulebook(), project) if isinstance(repo, Repo) else None
    is_open = not (given.settings.speculation or options.draft)
    wanted: dict[Role, str | None] = {
        "model": model,
        "draft": drafts.find_named(given, options),
        "known draft": held if is_open else None,
        **{f"adapter {label}": place for label, place in options.lora.items()},
    }
    # A folder has nothing to pin or fetch, and may be on a disk that is not mounted now.
    named = {
        role: reference.parse(text, project.folder) if is_adapter(role) else pinned.parse_model(text, options)
        for role, text in wanted.items()
        if text and not text.startswith("/")
    }
    repos = {role: repo for role, repo in named.items() if isinstance(repo, Repo)}
    return SelectedModel(name, model, options, repos, is_draft_open=is_open, known_draft=held or "")


def select_entries(overrides: Options) -> list[SelectedModel]:
    """Return every entry of sparkserve.toml. One that cannot be read has its error, and no repos."""
    found = []
    for name in entries.list_names(overrides.project):
        try:
            found.append(select_model(name, overrides))
        except SparkserveError as error:
            found.append(SelectedModel(name, name, Options(project=overrides.project), {}, error))
    return found


def select_models(names: Sequence[str], overrides: Options, keys: Iterable[str] = ()) -> list[SelectedModel]:
    """Return the named models. By default, every entry, and each pin of `keys` that no other model needs."""
    if names:
        return [select_model(name, overrides) for name in dict.fromkeys(names)]
    found = select_entries(overrides)
    others = [select_model(name, overrides) for name in dict.fromkeys(keys)]
    needed = {key for selected in found for key in selected.keys}
    needed |= {key for selected in others for key in selected.keys - {selected.name}}
    found += [selected for selected in others if selected.name not in needed]
    if not found:
        raise entries.explain_no_models(overrides.project)
    return found
