"""Names the GGUF build that a command's engine would take from a repo, since our own matching is stricter."""

import contextlib
import os
import re
from dataclasses import replace

from sparkserve.checkpoint import cache, gguf_names, reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.launchfiles.launch import ParsedLaunch, name_snapshot
from sparkserve.launchfiles.shell import unknowns

_IN_CACHE = re.compile(r"(.*/snapshots/[0-9a-f]{40})/(.+)\.gguf")


def settle_model(launch: ParsedLaunch, *, is_offline: bool) -> ParsedLaunch:
    """Return the launch with its model named exactly, and with a caveat where that took a choice or a guess."""
    if not (rules := launch.engine.launch_rules):
        return launch
    for flag in rules.list_downloads(launch.arguments):
        text = f"has {flag}, whose download is neither pinned nor counted in the memory"
        launch = replace(launch, call=launch.call.add_caveat("guess", text, "Download that file, and give its path."))
    model = launch.find_model()
    if not re.match(r"\w", model):
        return replace(launch, model=_name_cached_file(launch.locate_path(model)))
    repo, call = reference.split_name(model), launch.call
    paths, is_whole = _list_files(Repo(repo.id), launch, is_offline=is_offline)
    matches = rules.match_files(launch.arguments, paths)
    builds = gguf_names.list_builds(paths, is_repo=True, is_partial=not is_whole)
    build = next((each for each in builds if each.parts[0] in matches[:1]), None)
    if not build and is_whole:
        tags = ", ".join(each.tag for each in builds if not each.is_draft)
        message = f"{launch.engine.title} would find no file for {model}."
        raise InputError(
            message, f"Use one of: {tags}." if tags else "Name a repo that has GGUF files.", code="no-such-quant"
        )
    if not build and not repo.quant:
        text = f"names no quant of {repo.id}, whose files could not be listed, so sparkserve may take another file"
        return replace(launch, call=call.add_caveat("guess", text, "Name it, as in org/repo:Q4_K_M."))
    if not build:
        text = f"names a build of {repo.id}, whose files could not be listed, so it was taken as {repo.quant}"
        return replace(launch, call=call.add_caveat("assumption", text))
    if not is_whole and build.tag.lower() != (repo.quant or "").lower():
        text = f"names a build of {repo.id}, whose files could not be listed, so it was taken as the cached {build.tag}"
        call = call.add_caveat("assumption", text)
    elif len(matches) > 1:
        text = f"fits {len(matches)} files of {repo.id}, and {launch.engine.title} takes the first, {matches[0]}"
        call = call.add_caveat("assumption", text)
    return replace(launch, call=call, model=f"{repo.id}:{build.tag}")


def _name_cached_file(path: str) -> str:
    """Return `repo:FILE@commit` for a file in another machine's Hub cache. Any other path is unchanged."""
    match = _IN_CACHE.fullmatch(path)
    if not match or os.path.exists(path) or not (snapshot := name_snapshot(match[1])):
        return path
    return (
        snapshot.replace("@", f":{gguf_names.spell_tag(f'{match[2]}.gguf')}@") if unknowns.is_known(match[2]) else path
    )


def _list_files(repo: Repo, launch: ParsedLaunch, *, is_offline: bool) -> tuple[list[str], bool]:
    """Return a repo's files, and True if they are the Hub's whole list rather than what is in the cache."""
    if not (is_offline or launch.reading.is_hub_down):
        from sparkserve.checkpoint import hub

        try:
            return list(hub.fetch_listing(repo)[1]), True
        except SparkserveError as error:  # a file may name many repos, and each would wait as long
            launch.reading.is_hub_down = not isinstance(error, InputError)
    with contextlib.suppress(SparkserveError):
        return [path for build in cache.find_gguf_builds(repo) for path in build.files], False
    return [], False
