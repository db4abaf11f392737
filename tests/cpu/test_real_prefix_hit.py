"""A start's proof of the prefix cache, against real vLLM's metrics."""

import pytest

pytestmark = pytest.mark.cpu_engine


def test_a_repeated_prompt_is_found_in_the_cache(cpu_server):
    observed = cpu_server["observed"]
    assert observed["prefix_sent_tokens"] / 2 < observed["prefix_cached_tokens"] < observed["prefix_sent_tokens"]
