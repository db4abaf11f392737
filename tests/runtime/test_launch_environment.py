"""The environment that an engine is started in."""

from sparkserve.runtime import launch


def test_tritons_cache_stays_in_one_place(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    given = ({}, {"TRITON_HOME": "/fast"}, {"TRITON_CACHE_DIR": "/mine"})
    found = [launch.build_environment(None, each)["TRITON_CACHE_DIR"] for each in given]
    assert found == [f"{tmp_path}/.triton/cache", "/fast/.triton/cache", "/mine"]
