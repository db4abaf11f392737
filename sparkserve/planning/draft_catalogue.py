"""Finds a checkpoint in the catalogue of trained drafts.

Its shape shows which drafts could load. Nothing in the files shows how a model was trained, so that goes by its name.
"""

import re
from collections.abc import Iterable

from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.plan import Facts
from sparkserve.core.rules import DraftTarget, KnownDraft, Rulebook
from sparkserve.planning import flag_checks, rules

# The words of a name that tell how the weights are stored or who stored them, and not how they were trained.
_PACKAGING = re.compile(
    r"(nv|mx)?(fp|bf|int|nf)\d+(a\d+)?|w\d+a(fp)?\d+|\d+bits?|g\d+|(fp8)?kv(fp)?\d*"
    r"|awq|gptq|bnb|autoround|marlin|modelopt|quantized|quant|dynamic|static|block|mixed|ct|hf"
    r"|unsloth|meta|nvidia|openai|google"
)


def list_drafts(facts: Facts) -> list[str]:
    """List the repos of the drafts that were trained for this very model and may run here, the best first."""
    return _list_usable(facts, _list_own(facts))


def find_unusable(facts: Facts) -> KnownDraft | None:
    """Return the model's best draft for other work or another engine, where `list_drafts` has none."""
    return next((draft for target in _list_own(facts) for draft in target.drafts), None)


def list_relatives(facts: Facts) -> dict[str, str]:
    """Return the best draft of each model that has this shape, by model. The nearest name comes first."""
    words = set(_split_name(facts.checkpoint.name))
    like = sorted(_list_like(facts), key=lambda target: len(words ^ set(_split_name(target.model))))
    return {target.model: (_list_usable(facts, [target]) or [target.drafts[0].repo])[0] for target in like}


def suits_plan(facts: Facts, repo: str) -> bool:
    """Return False for a draft that the catalogue keeps for other work, another engine or another precision."""
    entries = [draft for target in facts.rulebook.draft_targets for draft in target.drafts if draft.repo == repo]
    return not entries or any(rules.meets_conditions(facts, draft.when) for draft in entries)


def list_named_targets(rulebook: Rulebook, repo: str | None) -> list[DraftTarget]:
    """List the catalogue's entries for a repo that give no shape, and so hold whatever is in it."""
    return [target for target in rulebook.draft_targets if not target.shape and target.model == repo]


def _list_own(facts: Facts) -> list[DraftTarget]:
    named = list_named_targets(facts.rulebook, facts.checkpoint.snapshot.repo)
    return [*named, *(target for target in _list_like(facts) if _is_same_training(facts.checkpoint, target))]


def _list_like(facts: Facts) -> list[DraftTarget]:
    checkpoint, shape = facts.checkpoint, facts.checkpoint.shape
    sizes = (shape.layers, shape.hidden, shape.vocabulary, shape.experts)
    return [
        target
        for target in facts.rulebook.draft_targets
        if (wanted := target.shape)
        and (wanted.layers, wanted.hidden, wanted.vocabulary, wanted.experts) == sizes
        and not checkpoint.families.isdisjoint(wanted.family)
    ]


def _list_usable(facts: Facts, targets: Iterable[DraftTarget]) -> list[str]:
    usable = (
        draft.repo
        for target in targets
        for draft in target.drafts
        if rules.meets_conditions(facts, draft.when)
        and (not draft.method or flag_checks.is_known_draft(facts, draft.method))
    )
    return list(dict.fromkeys(usable))


def _is_same_training(checkpoint: Checkpoint, target: DraftTarget) -> bool:
    is_listed = _strip_owner(checkpoint.name) in map(_strip_owner, target.copies)
    return is_listed or _split_name(checkpoint.name) == _split_name(target.model)


def _split_name(name: str) -> list[str]:
    """Split a model's name into the words that tell models apart. A full stop parts words, except in a number."""
    words = re.split(r"[-_ ]|(?<!\d)\.|\.(?!\d)", _strip_owner(name))
    return [word for word in words if word and not _PACKAGING.fullmatch(word)]


def _strip_owner(name: str) -> str:
    """Return a model's name without its owner or revision. A folder may be called ORG--NAME or NAME@REVISION."""
    return re.split("/|--", name.partition("@")[0])[-1].lower()
