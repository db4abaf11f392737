"""Where the caches are, going by the variables that name them."""

from sparkserve.checkpoint import cache
from sparkserve.engines.installed import compile_caches


def test_the_home_of_an_unknown_user_stays_as_typed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", "~no-such-user/hub")
    assert cache.locate_root() == tmp_path / "~no-such-user/hub"
    assert compile_caches.list_folders({"VLLM_CACHE_ROOT": "~no-such-user/vllm"}) == set()
