"""Finds a GGUF model's files on disk: in a folder, or beside one of them."""

from pathlib import Path

from sparkserve.checkpoint import gguf_names
from sparkserve.core.checkpoint import File, Snapshot, is_projector
from sparkserve.core.errors import InputError, explain_unreadable


def read_folder(folder: Path, tag: str | None) -> Snapshot:
    """Return the snapshot of the build in a folder, or one level down, that `tag` means."""
    return gguf_names.select_build(Snapshot(folder, _list_gguf_files(folder, "[!.]*/*")), tag)


def read_file(path: Path) -> Snapshot:
    """Return the snapshot of the model that a GGUF file is, or is a part of."""
    folder, found = path.parent, _list_gguf_files(path.parent)
    if gguf_names.read_quant(folder.name) and not any(map(is_projector, found)):  # then it may lie one level up
        above = Snapshot(folder.parent, _list_gguf_files(folder.parent))
        if above.repo_folder or (above.projector and folder.name.upper() == gguf_names.read_quant(folder.name)):
            folder, found = above.folder, {**above.files, **{f"{folder.name}/{n}": file for n, file in found.items()}}
    name = path.relative_to(folder).as_posix()
    if is_projector(name):
        fix = "Give the model's own file. The projector beside it is found by its name."
        raise InputError(f"{path} is a vision projector, not a model.", fix, code="no-gguf")
    everything = Snapshot(folder, found)
    builds = gguf_names.list_builds(found, is_repo=bool(everything.repo_folder))
    if build := next((each for each in builds if name in each.parts), None):
        return gguf_names.take_build(everything, build)
    siblings = (each for each in found if each == name or ("-of-" in each and each[:-20] == name[:-20]))
    return Snapshot(folder, {each: found[each] for each in siblings})  # such as the split twin of a whole file


def _list_gguf_files(folder: Path, below: str = "") -> dict[str, File]:
    try:
        paths = [*folder.iterdir(), *(folder.glob(below) if below else ())]
        found = (path for path in paths if ".gguf" in path.name.lower() and path.is_file())
        return {path.relative_to(folder).as_posix(): File(path.stat().st_size) for path in found}
    except OSError as error:
        raise explain_unreadable(error.filename, error) from None
