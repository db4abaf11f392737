"""Dividing a machine among models that take turns."""

from dataclasses import replace

import pytest

from sparkserve.core.errors import SparkserveError
from sparkserve.core.preloads import SPARE_BYTES
from sparkserve.core.units import GIB
from sparkserve.hardware import named
from sparkserve.resolve import plans
from sparkserve.sharing import allotting, room, together
from sparkserve.sharing.evictions import choose_evictions
from sparkserve.sharing.swap_costs import estimate_swaps
from support.projects import make_options


@pytest.fixture
def alone(model):
    def plan(name, kind="dense-8b", hardware="h100", **options):
        return plans.plan_model(str(model(kind)), make_options(name=name, hardware=hardware, **options))

    return plan


@pytest.fixture
def replanned(monkeypatch):
    """Gives the name of each model that is planned again."""
    names, replan = [], plans.replan
    monkeypatch.setattr(plans, "replan", lambda model, **more: names.append(model.name) or replan(model, **more))
    return names


def test_a_model_that_takes_all_leaves_room_for_the_sleepers(alone):
    lone = allotting.allot_memory([alone("big", memory="max")]).allotments["big"]
    division = allotting.allot_memory([alone("big", memory="max"), *(alone(name) for name in "abc")])
    # A sleeping engine keeps its CUDA context and graphs, which took over 1 GiB on an H100.
    assert lone.awake_bytes - division.allotments["big"].awake_bytes > 3 * GIB


def test_sleepers_that_fill_the_gpu_are_stopped(alone):
    division = allotting.allot_memory([alone("big", memory=70 * GIB), *(alone(name) for name in "abcdef")])
    big, *asleep = (each.footprint for each in division.allotments.values())
    assert choose_evictions(division.room, big, [], asleep)["a"] is True


def test_each_is_planned_once_more_and_its_options_stay_the_users(alone, replanned):
    models = [alone("home", "tiny", resident=True), alone("drafted", "hybrid"), alone("plain", engine="sglang")]
    assert models[1].plan.settings.speculation
    allotments = allotting.allot_memory(models).allotments
    assert replanned == ["home", "drafted", "plain"]
    assert [each.model.options for each in allotments.values()] == [each.options for each in models]


def test_an_earlier_allotment_is_reused_only_while_its_inputs_hold(alone, replanned):
    earlier = allotting.allot_memory([alone("a"), alone("b"), alone("big", memory="max")]).allotments
    models = [alone("a"), alone("b", context=4096), alone("big", memory="max"), alone("new")]
    replanned.clear()
    again = allotting.allot_memory(models, earlier=earlier).allotments
    assert replanned == ["b", "big", "new"]  # big has one more sleeper to leave room for
    afresh = allotting.allot_memory(models).allotments
    assert [each.model.plan.settings for each in again.values()] == [
        each.model.plan.settings for each in afresh.values()
    ]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("hardware", ["h100", "dgx-spark"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("dense-8b", {}), ("dense-8b", {"context": 65536}), ("hybrid", {}), ("hybrid", {"users": 16}), ("sliding", {})],
)
def test_an_allotment_shrinks_to_its_least_and_no_further(alone, engine, hardware, kind, options):
    whole = allotting.allot_memory([alone("a", kind, hardware, engine=engine, **options)]).allotments["a"]
    assert whole.least_bytes < whole.awake_bytes
    for count in (whole.least_bytes, (whole.least_bytes + whole.awake_bytes) // 2):
        smaller = allotting.shrink_allotment(whole, count)
        assert smaller.awake_bytes <= count
        assert smaller.model.plan.verdict != "no"
    with pytest.raises(SparkserveError, match="It needs at least"):
        allotting.shrink_allotment(whole, whole.least_bytes - 1)


def test_an_amount_that_the_user_gave_does_not_shrink(alone):
    whole = allotting.allot_memory([alone("a", memory=30 * GIB)]).allotments["a"]
    assert whole.least_bytes == whole.awake_bytes


@pytest.mark.parametrize("hardware", ["h100", "dgx-spark"])
def test_the_room_follows_the_free_memory(alone, hardware):
    machine = named.load_machine(hardware)
    now = room.measure_room_by_gpu(machine, {0: machine.free_bytes - (SPARE_BYTES if machine.unified else 0)})
    assert now == allotting.allot_memory([alone("a", hardware=hardware)]).room
    assert 25 * GIB < room.measure_room_by_gpu(machine, {0: 40 * GIB})[0] < 40 * GIB


def test_a_pool_stays_capped_when_it_is_planned_again(alone):
    _, second = together.divide_memory([alone(name, engine="sglang") for name in "ab"])
    again = plans.replan(second, options=replace(second.options, port=8123))
    assert again.plan.settings.kv_cache_tokens == second.plan.settings.kv_cache_tokens is not None


def test_the_swaps_that_are_foreseen_are_those_that_evict(alone):
    models = [alone("home", "tiny", resident=True), alone("a"), alone("b"), alone("big", memory="max")]
    division = allotting.allot_memory(models)
    home, *others = division.allotments.values()
    room = {0: division.room[0] - home.awake_bytes}
    for newcomer in others:
        rivals = [each for each in others if each is not newcomer]
        evicted = {each.name for each in rivals if choose_evictions(room, newcomer.footprint, [each.footprint], [])}
        assert estimate_swaps(division, newcomer).swap_seconds.keys() == evicted
