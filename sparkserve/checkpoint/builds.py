"""Finds a model's quantized builds on the Hub, by what their cards declare and by their names."""

import re
from collections.abc import Sequence

from sparkserve.checkpoint import hub
from sparkserve.checkpoint.hub import Listing
from sparkserve.checkpoint.reference import Repo

_QUANTIZED = "base_model:quantized:"
_RETRAINED = ("base_model:finetune:", "base_model:merge:", "base_model:adapter:")
_PAGE = 500  # a popular model has hundreds of builds, and the search cannot leave any kind out
_OTHER_RUNTIME = re.compile(r"(^|[-_./])(mlx|onnx|exl[23]|mlc|mnn|openvino|ov|coreml|litert|rkllm)($|[-_.])", re.I)
_FORMAT = r"(nv|mx)?fp[48](a16)?|int[48]|[48]bit|w[48]a(4|8|16)|awq|gptq|autoround|bnb|nf4|gguf"
_DETAIL = r"quantized|dynamic|static|block|mixed|kv|i1|g\d+|hf"


def find_original(repo: Repo) -> Repo:
    """Return the repo that a quantized build was made from, or the repo itself if it is no build."""
    parents = _list_parents(hub.fetch_tags(repo), _QUANTIZED)
    return Repo(parents[0]) if len(parents) == 1 else repo


def list_builds(original: Repo) -> list[Listing]:
    """List a model's quantized builds on the Hub, the most downloaded first.

    Many publishers declare no parent, so a name such as MODEL-FP8 counts too.
    """
    declared = hub.search_models(original, filter=f"{_QUANTIZED}{original.id}", limit=_PAGE)
    named = hub.search_models(original, search=original.id.rpartition("/")[2], limit=_PAGE)
    found = {each.id: each for each in (*declared, *(each for each in named if _is_named_build(each, original)))}
    return sorted(found.values(), key=lambda each: -each.downloads)


def is_for_other_runtime(build: Listing) -> bool:
    return bool(_OTHER_RUNTIME.search(build.id.rpartition("/")[2])) or "mlx" in build.tags


def is_gguf(build: Listing) -> bool:
    return "gguf" in build.tags or "gguf" in re.split("[-_./]", build.id.lower())


def is_declared(build: Listing, original: Repo) -> bool:
    """Return True if a build's model card names `original` as the model that it quantizes."""
    return original.id.lower() in map(str.lower, _list_parents(build.tags, _QUANTIZED))


def _is_named_build(listing: Listing, original: Repo) -> bool:
    """Return True if a repo's name is the original's followed only by format words, and it has no other parent.

    MODEL-Instruct-FP8 is a build of another model.
    """
    name = re.escape(original.id.rpartition("/")[2])
    pattern = rf"[^/]+/{name}([-_.]({_DETAIL}))*[-_.]({_FORMAT})([-_.]({_FORMAT}|{_DETAIL}))*"
    others = {parent.lower() for parent in _list_parents(listing.tags, _QUANTIZED, *_RETRAINED)} - {original.id.lower()}
    return bool(re.fullmatch(pattern, listing.id, re.IGNORECASE)) and not others


def _list_parents(tags: Sequence[str], *relations: str) -> list[str]:
    """List the repos that the Hub tags name as a base model under one of these relations."""
    return [tag.rpartition(":")[2] for tag in tags if tag.startswith(relations)]
