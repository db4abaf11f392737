"""The parts that the keeper runs: the memory guard and the log's writer."""

import os
import stat

from hypothesis import given
from hypothesis import strategies as st

from sparkserve.core.units import GIB
from sparkserve.runtime.keeper import log_writer
from sparkserve.runtime.keeper.memory_guard import Guard


def test_a_fast_fall_hurries_the_guard_but_only_the_floor_trips_it():
    guard = Guard(3 * GIB)
    assert guard.look(1, 110 * GIB, 0) is None
    calm = guard.pause
    assert guard.look(2, 8 * GIB, 0) is None
    assert guard.pause < calm / 10
    assert guard.look(2.01, 2 * GIB, 0) == "2.0 GiB was available; the floor is 3.0 GiB"


def test_near_the_floor_it_looks_often_enough_even_when_nothing_moves():
    guard = Guard(3 * GIB)
    for now in (1, 2):
        guard.look(now, 4 * GIB, 0)
    assert 0.02 < guard.pause <= 0.05


def test_swapping_counts_only_while_it_is_recent():
    slow, fast = Guard(3 * GIB), Guard(3 * GIB)
    assert not any(slow.look(second, 8 * GIB, 9 * GIB + second * GIB // 10) for second in range(1, 200))
    reasons = [fast.look(second, 8 * GIB, 2 * second * GIB) for second in range(1, 5)]
    assert reasons[:3] == [None] * 3
    assert "swap had just grown by 6.0 GiB" in reasons[3]


@given(st.lists(st.sampled_from(["sesame", "ses", "ame", " ", "\n"])), st.integers(1, 9))
def test_a_secret_is_masked_wherever_the_stream_is_cut(parts, step):
    text, mask = "".join(parts).encode(), log_writer.Mask(["sesame", ""])
    written = b"".join(mask.feed(text[at : at + step]) for at in range(0, len(text), step)) + mask.feed(b"")
    assert written == text.replace(b"sesame", b"<hidden>")


def test_a_tiny_key_is_masked_only_in_quotes():
    assert log_writer.Mask(["k"]).feed(b"tokens api_key='k' ") == b"tokens api_key=<hidden> "


def test_the_log_is_bounded_and_keeps_its_end(tmp_path):
    path = tmp_path / "a.log"
    log = log_writer.LogWriter(path, descriptor := log_writer.begin_log(path), largest=1000)
    for number in range(500):
        log.say(f"line {number}")
    os.close(descriptor)
    written = (file for file in tmp_path.iterdir() if file.name != "home")
    assert {file.name: file.stat().st_size <= 1000 for file in written} == {"a.log": True, "a.log.1": True}
    assert path.read_text().endswith("line 499\n")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
