"""A model that thinks by default is offered no draft that was trained with thinking off."""

from sparkserve.catalog import profiles


def test_the_catalogue_has_no_draft_that_was_trained_without_thinking():
    repos = {draft.repo for target in profiles.load_rulebook().draft_targets for draft in target.drafts}
    assert repos.isdisjoint({"z-lab/Qwen3-4B-DFlash-b16", "z-lab/Qwen3-8B-DFlash-b16"})
