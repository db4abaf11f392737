"""Finds the draft that the user named, with --draft or in the engine's own flags."""

from dataclasses import replace

from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.options import DRAFT_METHODS, Options
from sparkserve.core.plan import Facts
from sparkserve.core.settings import Given
from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from sparkserve.planning import draft_choice
from sparkserve.resolve import gather


def find_named(given: Given, options: Options) -> str | None:
    if not given.settings.speculation:
        return None if options.draft in DRAFT_METHODS else options.draft
    model, revision = given.settings.draft_model, get_revision(given)
    if not revision and options.draft and options.draft.partition("@")[0] == model:
        return options.draft  # the same repo, perhaps with a revision
    return f"{model}@{revision}" if model and revision and not model.startswith(("/", ".")) else model


def add_draft(facts: Facts, draft: Checkpoint) -> Facts:
    library = releases.list_library_model_types(facts.release) if draft.own_code else facts.library_model_types
    return replace(facts, draft=draft, library_model_types=library)


def explain_omission(error: SparkserveError) -> Finding:
    return Finding("note", draft_choice.LEFT_OUT, f"The trained draft is left out. {error.message}", error.fix)


def pin_typed_draft(facts: Facts, given: Given) -> Given:
    """Add the planned commit to a draft in the engine's own flags, since the engine looks that draft up itself."""
    commit = facts.draft.snapshot.commit if facts.draft and given.settings.draft_model else None
    if not commit or get_revision(given) == commit:
        return given
    engine, table = facts.engine, facts.release.table
    if (flag := engine.traits.flags.draft_revision) in table.flags:
        words = [word for each in given.arguments if each.flag != flag for word in each.words]
        words += [flag, commit]
    else:
        change = {"draft_options": {**(given.settings.draft_options or {}), "revision": commit}}
        words = [word for each in engine.rewrite(given, change, table) for word in each.words]
    return gather.read_given(engine, facts.release, words, given.env, facts.project.folder)


def get_revision(given: Given) -> object:
    """Return the revision of a draft in the engine's own flags."""
    flags = filter(None, (traits.flags.draft_revision for traits in registry.list_traits()))
    return (given.settings.draft_options or {}).get("revision") or next(filter(None, map(given.value, flags)), None)
