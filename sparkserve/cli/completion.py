"""What a shell offers after Tab. It reads only local files, and a broken one just means fewer names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from sparkserve.catalog import plugins
from sparkserve.core.errors import SparkserveError

if TYPE_CHECKING:
    from click import Context
    from click.shell_completion import CompletionItem


def complete_model(context: Context, _parameter: object, typed: str) -> list[CompletionItem]:
    """Offer the names in sparkserve.toml and the repos in the cache; failing those, paths."""
    from sparkserve.checkpoint import cache
    from sparkserve.checkpoint.reference import Repo
    from sparkserve.core.checkpoint import name_repo
    from sparkserve.store import config, config_search

    names: list[str] = []
    with contextlib.suppress(SparkserveError, OSError):
        found = config.load(config_search.find_current_project(context.meta.get("config")))
        names += (name for key in found.models for name in (key, *found.list_names(key)))
    with contextlib.suppress(OSError):
        names += sorted(name_repo(path.name) for path in cache.locate_root().glob("models--*"))
        if (repo := typed.partition(":")[0]) in names:
            names += (build.source for build in cache.find_gguf_builds(Repo(repo)))
    return _offer_names(names, typed, otherwise="file")


def complete_hardware(_context: object, _parameter: object, typed: str) -> list[CompletionItem]:
    from sparkserve.catalog import profiles

    return _offer_names([path.stem for path in profiles.list_paths("hardware")], typed, otherwise="file")


def complete_plugin(group: str) -> Callable[[object, object, str], list[CompletionItem]]:
    return lambda _context, _parameter, typed: _offer_names(plugins.list_names(group), typed)


def _offer_names(names: list[str], typed: str, otherwise: str | None = None) -> list[CompletionItem]:
    from click.shell_completion import CompletionItem

    matches = [CompletionItem(name) for name in dict.fromkeys(names) if name.startswith(typed) and name.isprintable()]
    return matches or ([CompletionItem(typed, type=otherwise)] if otherwise else [])
