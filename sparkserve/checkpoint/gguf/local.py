"""Finds the other parts and the vision projector of a GGUF file on disk."""

from pathlib import Path

from sparkserve.checkpoint.gguf import names
from sparkserve.core.checkpoint import File, Snapshot, is_projector
from sparkserve.core.errors import InputError, explain_unreadable


def read_file(path: Path) -> Snapshot:
    """Return the snapshot of the model that a GGUF file is, or is a part of."""
    folder, found = path.parent, _list_gguf_files(path.parent)
    if names.read_quant(folder.name) and not any(map(is_projector, found)):  # then it may lie one level up
        above = Snapshot(folder.parent, _list_gguf_files(folder.parent))
        if above.repo_folder or (above.projector and folder.name.upper() == names.read_quant(folder.name)):
            folder, found = above.folder, {**above.files, **{f"{folder.name}/{n}": file for n, file in found.items()}}
    name = path.relative_to(folder).as_posix()
    if is_projector(name):
        fix = "Give the model's own file. The projector beside it is found by its name."
        raise InputError(f"{path} is a vision projector, not a model.", fix, code="no-gguf")
    everything = Snapshot(folder, found)
    builds = names.list_builds(found, is_repo=bool(everything.repo_folder))
    if build := next((each for each in builds if name in each.parts), None):
        return names.take_build(everything, build)
    siblings = (each for each in found if each == name or ("-of-" in each and each[:-20] == name[:-20]))
    return Snapshot(folder, {each: found[each] for each in siblings})  # such as the split twin of a whole file


def _list_gguf_files(folder: Path) -> dict[str, File]:
    try:
        paths = [path for path in folder.iterdir() if names.is_gguf(path.name) and path.is_file()]
        return {path.name: File(path.stat().st_size) for path in paths}
    except OSError as error:
        raise explain_unreadable(error.filename, error) from None
