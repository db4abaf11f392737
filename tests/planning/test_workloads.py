"""What --workload turns on, on every release."""

import json

import pytest

from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from support import checkpoints

RELEASES = [
    (name, version) for name in ("vllm", "sglang") for version in releases.list_versions(registry.find_engine(name))
]
SCHEDULE = "num_speculative_tokens_per_batch_size"


@pytest.fixture
def plan(cli, model):
    def run(name, version, *more, hardware="h100"):
        engine = "sglang" if ("sglang", version) in RELEASES else "vllm"
        place = ("--hardware", hardware, "--engine", engine, "--engine-version", version)
        return cli("plan", model(name) if isinstance(name, str) else name, "--json", *place, *more)

    return run


def read_draft(result):
    return json.loads(result.flags.get("--speculative-config", "{}"))


@pytest.mark.parametrize(
    ("version", "method", "turns_down"),
    [("0.20.2", "ngram", False), ("0.25.1", "ngram", True), ("0.32.0", "ngram_gpu", True), ("0.35.0", "suffix", True)],
)
def test_code_gets_the_best_look_up_of_a_release(plan, version, method, turns_down):
    result = plan("dense-8b", version, "--workload", "code")
    assert (read_draft(result)["method"], SCHEDULE in read_draft(result)) == (method, turns_down)
    assert "--enable-prefix-caching" in result.flags


def test_sglang_looks_up_one_long_guess(plan):
    flags = plan("dense-8b", "0.5.23", "--workload", "code").flags
    assert (flags["--speculative-algorithm"], flags["--speculative-ngram-max-bfs-breadth"]) == ("NGRAM", "1")


@pytest.mark.parametrize("workload", [(), ("--workload", "chat"), ("--workload", "batch")])
def test_other_work_gets_no_look_up(plan, workload):
    assert not read_draft(plan("dense-8b", "0.35.0", *workload))


def test_a_schedule_is_never_given_to_a_method_that_asserts_on_one(plan):
    assert SCHEDULE not in read_draft(plan("dense-8b", "0.25.1", "--workload", "code", "--draft", "ngram_gpu"))


def test_the_user_outranks_the_workload(plan):
    result = plan("dense-8b", "0.25.1", "--workload", "code", "--draft", "off", "--", "--no-enable-prefix-caching")
    assert not {"--speculative-config", "--enable-prefix-caching"} & result.flags.keys()


def test_a_hybrid_keeps_its_prefix_cache_and_no_draft_where_the_two_corrupt_it(plan):
    old, new = (plan("hybrid", version, "--workload", "code") for version in ("0.25.1", "0.35.0"))
    assert "--enable-prefix-caching" in old.flags.keys() & new.flags.keys()
    assert (read_draft(old), read_draft(new)["method"]) == ({}, "mtp")
    assert "turns off the prefix cache" in old.out


def test_a_look_up_named_for_such_a_hybrid_is_refused(plan):
    result = plan("hybrid", "0.25.1", "--draft", "ngram")
    assert (result.code, result.codes) == (3, ["hybrid-lookup"])


@pytest.mark.parametrize(("version", "words"), [("0.25.1", ["--workload", "code"]), ("0.30.0", [])])
def test_a_draft_named_for_such_a_hybrid_costs_its_prefix_cache(plan, version, words):
    result = plan("hybrid", version, *words, "--draft", "mtp")
    assert "--no-enable-prefix-caching" in result.flags
    assert "hybrid-draft-cache" not in result.codes


def test_a_user_who_asks_for_both_is_warned(plan):
    assert "hybrid-draft-cache" in plan("hybrid", "0.25.1", "--draft", "mtp", "--", "--enable-prefix-caching").codes


def test_chat_keeps_the_draft_of_such_a_hybrid(plan):
    result = plan("hybrid", "0.25.1", "--workload", "chat")
    assert read_draft(result)["method"] == "mtp"
    assert "--enable-prefix-caching" not in result.flags


def test_an_old_sglang_gives_up_the_draft_that_would_turn_off_its_prefix_cache(plan):
    assert "--speculative-algorithm" in plan("hybrid", "0.5.9").flags
    assert "--speculative-algorithm" not in plan("hybrid", "0.5.9", "--workload", "code").flags


def test_the_states_of_a_prefix_cache_are_counted(plan):
    plain, cached = (plan("hybrid", "0.25.1", "--draft", "off", *more) for more in ((), ("--workload", "code")))
    assert cached.json["memory"]["request_bytes"] > plain.json["memory"]["request_bytes"]


def test_options_of_several_rules_reach_one_draft(plan):
    draft = read_draft(plan("dense-8b", "0.25.1", "--workload", "code"))
    assert {"prompt_lookup_min", SCHEDULE} <= draft.keys()


@pytest.mark.parametrize("hardware", ["h100", "dgx-spark"])
def test_batch_runs_more_at_once_and_has_no_draft(plan, hardware):
    usual, batch = (plan("hybrid", "0.25.1", *more, hardware=hardware) for more in ((), ("--workload", "batch")))
    assert int(batch.flags["--max-num-seqs"]) >= 8 * int(usual.flags["--max-num-seqs"])
    assert read_draft(usual)
    assert not read_draft(batch)


def test_an_embedding_model_ignores_the_workload(plan, tmp_path):
    folder = checkpoints.write(tmp_path / "embedder")
    flags = [plan(folder, "0.35.0", "--task", "embed", *more).flags for more in ((), ("--workload", "code"))]
    assert flags[0] == flags[1]


@pytest.mark.parametrize(("engine", "version"), RELEASES)
@pytest.mark.parametrize("name", ["dense-8b", "hybrid"])
@pytest.mark.parametrize("workload", ["code", "batch"])
def test_check_accepts_what_plan_writes(cli, plan, engine, version, name, workload):
    planned = plan(name, version, "--workload", workload).json
    checked = cli("check", "--json", "--hardware", "h100", "--engine-version", version, "--", *planned["argv"])
    assert (checked.json["verdict"], checked.json["memory"]) == (planned["verdict"], planned["memory"])
