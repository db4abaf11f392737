"""What holds for every plan."""

import functools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkserve.catalog import profiles
from sparkserve.checkpoint import files, read
from sparkserve.core.command import Site
from sparkserve.core.plan import Facts, Request
from sparkserve.core.units import GIB
from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from sparkserve.hardware import named
from sparkserve.planning import planner
from sparkserve.planning.correction import review_command
from support.checkpoints import MODELS
from support.projects import here

RELEASES = [
    (name, version) for name in ("vllm", "sglang") for version in releases.list_versions(registry.find_engine(name))
]
VERDICTS = ("no", "tight", "fits")

situations = st.tuples(
    st.sampled_from([name for name in MODELS if name != "dflash"]),
    st.sampled_from(["dgx-spark", "jetson-thor", "rtx-pro-6000", "rtx-5090", "rtx-4090", "h100", "b200"]),
    st.sampled_from(RELEASES),
)
requests = st.builds(
    Request,
    context=st.none() | st.sampled_from([2048, 10000, 32768, 131072]),
    users=st.none() | st.sampled_from([1, 4, 64, 300]),
    draft=st.sampled_from([None, "off", "ngram", "mtp"]),
    text_only=st.booleans(),
)


@pytest.fixture(scope="module")
def facts_of(model):
    rulebook = profiles.load_rulebook()

    @functools.cache
    def make(name, hardware, release):
        engine = registry.find_engine(release[0])
        checkpoint = read.read_checkpoint(files.read_folder(model(name)), rulebook.config_defaults)
        return Facts(
            checkpoint,
            named.load_machine(hardware),
            engine,
            releases.describe_version(engine, release[1]),
            rulebook,
            project=here(),
        )

    return make


def words_of(plan):
    command = plan.facts.engine.command(plan, Site("MODEL", "name"))
    return list(command.argv[plan.facts.engine.recognise(command.argv) :]), command.env


@settings(max_examples=150)
@given(situations, requests, st.sampled_from([1, 2, 3]))
def test_check_agrees_with_plan(facts_of, situation, wishes, gpus):
    facts = facts_of(*situation)
    plan = planner.plan_without_advice(facts, replace(wishes, gpus=1 if facts.machine.unified else gpus))
    if plan.verdict == "no":
        return
    typed = review_command(plan.facts, facts.engine.read(*words_of(plan), facts.release.table)).typed
    assert (typed.verdict, typed.memory) == (plan.verdict, plan.memory)


@settings(max_examples=150)
@given(situations, requests, st.floats(8, 170), st.floats(0, 12), st.floats(0, 3) | st.floats(0, 40), st.floats(0, 1))
def test_more_memory_is_never_worse(facts_of, situation, wishes, free, used, more, share):
    facts = facts_of(*situation)

    def on(total, free):
        machine = facts.machine.with_memory(int(total * GIB), int(free * GIB))
        return planner.plan_without_advice(replace(facts, machine=machine), wishes)

    small, large = on(free + used, free), on(free + used + more, free + more * share)
    assert large.effective.context >= small.effective.context
    assert (small.verdict, large.verdict) != ("fits", "no")


FLAGS = {
    "vllm": ["--max_model_len=2K", "--max-num-seqs 7", "--gpu-memory-utilization .5", "-tp 1", "--kv-cache-dtype auto"],
    "sglang": ["--context-length=2048", "--max-running-requests 7", "--mem-fraction-static .5", "--tp 1"],
}
SHARED_FLAGS = ["--host 0.0.0.0", "--port 9", "--served-model-name x", "--tool-call-parser mistral", "--novel a b"]


@settings(max_examples=100)
@given(situations, requests, st.data())
def test_given_flags_appear_once_and_unchanged(facts_of, situation, wishes, data):
    facts = facts_of(*situation)
    engine, table = facts.engine, facts.release.table
    typed = " ".join(data.draw(st.lists(st.sampled_from(FLAGS[engine.name] + SHARED_FLAGS), unique=True))).split()
    words, _ = words_of(planner.plan_without_advice(facts, replace(wishes, given=engine.read(typed, {}, table))))
    assert words[len(words) - len(typed) :] == typed
    flags = [argument.flag for argument in engine.read(words, {}, table).arguments]
    assert len(flags) == len(set(flags))
