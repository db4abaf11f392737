"""Sorts the GGUF files of a repo or a folder into builds, by their names alone, and finds the one that QUANT means."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from sparkserve.core.checkpoint import GGUF_FILE, Snapshot, is_projector
from sparkserve.core.errors import InputError

ANY_QUANT = "GGUF"  # as QUANT: whichever GGUF build suits the machine
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|B?FP?16|FP?32|MXFP4(?:_MOE)?|NVFP4)(?![a-z0-9])", re.I
)
_DRAFT_WORDS = {"mtp", "eagle3", "dflash", "dspark"}
_EMPTY_WORDS = {"mmproj", "model", "ggml", "i1"}  # they do not tell one model from another
_PROJECTOR_ORDER = ("F16", "FP16", "BF16", "Q8_0", "F32")  # every GPU computes in F16, and F32 is no better


class GgufBuild(Struct, frozen=True):
    """One model in one quantization: a file, or the parts of a split one."""

    stem: str  # its path without the part's number and .gguf
    parts: tuple[str, ...]
    missing: str | None  # the first part that the listing lacks
    quant: str  # as its name gives it, in capitals, or empty
    family: frozenset[str]  # the other words of its name
    tag: str = ""  # what to type after the colon: the quant, or more where that alone would be unclear
    projector: str | None = None
    is_draft: bool = False

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.parts, self.projector) if self.projector else self.parts


class UnclearQuant(InputError):
    """No QUANT was given, and there are several quants of one model to choose from."""

    def __init__(self, owner: str, choices: Mapping[str, Snapshot]) -> None:
        super().__init__(f"{owner} has {len(choices)} GGUF builds.", _offer(owner, choices), code="unclear-quant")
        self.choices = [*choices.values()]


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_part(name: str) -> bool:
    """Return True for a file of a GGUF model or draft, rather than a projector or anything else."""
    return is_gguf(name) and not is_projector(name)


def spell_tag(text: str) -> str:
    """Return a QUANT, or a file's path in a repo, as pins and server names hold it."""
    stem = match["stem"] if (match := GGUF_FILE.fullmatch(text)) else text
    is_quant = _QUANT.fullmatch(stem) or stem.upper() == ANY_QUANT
    return stem.upper() if is_quant else re.sub(r"[^\w.-]", "-", stem, flags=re.ASCII)


def read_quant(path: str) -> str:
    """Return the last quantization that a path names, in capitals, or "" if it names none."""
    return str((_QUANT.findall(path) or [""])[-1]).upper()


def list_builds(names: Iterable[str], *, is_repo: bool, is_partial: bool = False) -> list[GgufBuild]:
    """List the models and drafts among some files, each with its vision projector.

    Where there are only drafts they count as models, unless the files are just a part of their repo's.
    """
    found = _group_parts(names)
    projectors = [each for each in found if is_projector(each.parts[0])]
    builds = [each for each in found if each not in projectors and (each.quant or "imatrix" not in each.stem.lower())]
    models = (
        [each for each in builds if _DRAFT_WORDS.isdisjoint(_split_words(each.stem))]
        or [each for each in builds if not _is_surely_draft(each)]
        or ([] if is_partial else builds)
    )
    families = {each.family for each in models}
    quants, names_taken = Counter(each.quant for each in models), Counter(_name_file(each) for each in builds)

    def complete(build: GgufBuild) -> GgufBuild:
        own = _name_file(build) if names_taken[_name_file(build)] == 1 else spell_tag(build.stem)
        if build not in models:
            return replace(build, tag=own, is_draft=True)
        tag = build.quant if build.quant and quants[build.quant] == 1 else own
        return replace(build, tag=tag, projector=_find_projector(build, projectors, families, is_repo))

    return [complete(each) for each in builds]


def list_matches(builds: Sequence[GgufBuild], tag: str | None) -> list[GgufBuild]:
    """List the builds that a QUANT means: those of exactly that quant, or the one with that file's name."""
    models = [each for each in builds if not each.is_draft]
    if tag in (None, ANY_QUANT):
        return models
    asked = str(tag).upper()
    return (
        [each for each in builds if spell_tag(each.stem).upper() == asked and each.quant != asked]
        or [each for each in models if each.quant == asked.removeprefix("I1-") and asked in each.stem.upper()]
        or [each for each in builds if _name_file(each).upper() == asked]
    )


def has_build(names: Iterable[str], tag: str | None) -> bool:
    """Return True if some of a repo's files hold a build that `tag` means."""
    return bool(list_matches(list_builds(names, is_repo=True, is_partial=True), tag))


def select_build(everything: Snapshot, tag: str | None) -> Snapshot:
    """Return the files of the build that `tag` means, out of a snapshot that holds all of a repo's or a folder's."""
    owner = everything.repo or str(everything.folder)
    builds = list_builds(everything.files, is_repo=bool(everything.repo))
    matches, models = list_matches(builds, tag), list_matches(builds, None)
    is_asked = tag not in (None, ANY_QUANT)
    if not models:
        fix = "Name a repo or a folder that holds a model's .gguf files, or leave out what follows the colon."
        if any(".gguf.part" in name or ".gguf-split-" in name for name in everything.files):
            fix = "Its files are cut in pieces that llama.cpp cannot load. Join them with cat, and give the result."
        raise InputError(f"{owner} has no GGUF model.", fix, code="no-gguf")
    if not matches:
        raise InputError(f"{owner} has no build {tag}.", _offer(owner, _sort(models, everything)), code="no-such-quant")
    whole = [each for each in matches if not each.missing] or matches[:1]
    if len(whole) == 1:
        return take_build(everything, whole[0], tag if is_asked else None)
    choices = _sort(whole, everything)
    if is_asked or len({each.family for each in whole}) > 1:
        what = f"{len(whole)} builds that are {tag}" if is_asked else "several GGUF models"
        raise InputError(f"{owner} has {what}.", _offer(owner, choices), code="unclear-quant")
    raise UnclearQuant(owner, choices)


def take_build(everything: Snapshot, build: GgufBuild, tag: str | None = None) -> Snapshot:
    """Return the snapshot of one build, which must have all its parts."""
    if build.missing:
        place = f"{build.missing} of {everything.repo}" if everything.repo else everything.folder / build.missing
        fix = "Use another build, and tell its publisher." if everything.repo else "Download or copy that part too."
        raise InputError(f"{place} is missing, and the model is split over several files.", fix, code="missing-part")
    quant = (tag or build.tag) if everything.repo else None
    files = {name: everything.files[name] for name in build.files}
    return Snapshot(everything.folder, files, everything.repo, everything.commit, quant)


def _group_parts(names: Iterable[str]) -> list[GgufBuild]:
    """Group files into builds. Of a model that is here both whole and split, only one form is kept."""
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name in sorted(names):
        if (match := GGUF_FILE.fullmatch(name)) and not any(part.startswith(".") for part in name.split("/")):
            groups[match["stem"], int(match["count"] or 0)].append(name)
    builds: dict[str, GgufBuild] = {}
    for (stem, count), parts in sorted(groups.items()):
        expected = (f"{stem}-{number:05}-of-{count:05}{parts[0][-5:]}" for number in range(1, count + 1))
        missing = next((name for name in expected if name not in parts), None)
        family = frozenset(_split_name(_QUANT.sub("", stem))) - _EMPTY_WORDS
        if stem not in builds or builds[stem].missing:
            builds[stem] = GgufBuild(stem, tuple(parts), missing, read_quant(stem), family)
    return list(builds.values())


def _find_projector(
    model: GgufBuild, projectors: Sequence[GgufBuild], families: set[frozenset[str]], is_repo: bool
) -> str | None:
    """Return the projector that is named for this model, or that can be for no other."""
    folder = model.stem.rpartition("/")[0]
    near = [each for each in projectors if is_repo or each.stem.rpartition("/")[0] in (folder, "")]
    own = [each for each in near if each.family == model.family]
    own = own or [each for each in near if [other for other in families if each.family <= other] == [model.family]]
    if not own and is_repo:
        is_lone = len(families) == len({each.family for each in near}) == 1
        is_beside = [each for each in near if not each.family and each.stem.rpartition("/")[0] in (folder, "")]
        own = near if is_lone else is_beside

    def rank(projector: GgufBuild) -> tuple[bool, int]:
        order = (*_PROJECTOR_ORDER, projector.quant)
        return projector.stem.rpartition("/")[0] != folder, order.index(projector.quant)

    return min(own, key=rank).parts[0] if own else None


def _is_surely_draft(build: GgufBuild) -> bool:
    """Return True if a draft's mark is a file's folder, or begins or ends its name. A model may have one within."""
    folder, words = build.stem.rpartition("/")[0].lower(), _split_name(build.stem)
    return not _DRAFT_WORDS.isdisjoint([folder, *words[:1], *words[-1:]])


def _split_words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+(?:\.\d+[a-z]?)*", text.lower())


def _split_name(path: str) -> list[str]:
    return _split_words(path.rpartition("/")[2])


def _name_file(build: GgufBuild) -> str:
    return spell_tag(build.stem.rpartition("/")[2])


def _sort(builds: Iterable[GgufBuild], everything: Snapshot) -> dict[str, Snapshot]:
    """Return the snapshots of the whole builds by their tags, the smallest first."""
    found = {each.tag: take_build(everything, each) for each in builds if not each.missing}
    return dict(sorted(found.items(), key=lambda item: item[1].size))


def _offer(owner: str, tags: Iterable[str]) -> str:
    return f"Name one as {owner}:QUANT, from the smallest: {', '.join(tags)}."
