# ruff: noqa: E501 (log lines are long)
"""Which exception ended the engine, and of what kind it is. Every log here was written for its test."""

import io
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkserve.core.finding import LONGEST_FIX
from sparkserve.diagnosis import causes
from sparkserve.diagnosis.causes import diagnose_stream

SITE = "/v/lib/python3.12/site-packages"
ENTRY = "vllm/v1/engine/core.py run_engine_core"
SCHEDULER = "sglang/srt/managers/scheduler.py run_scheduler_process"
ODD = "ZeroDivisionError: division by zero"
MISSING = "ModuleNotFoundError: No module named 'extra'"
WRAPPER = "(APIServer pid=5) RuntimeError: Engine core initialization failed. See root cause above."
LOADING = "INFO 03-04 10:00:02 [runner.py:1] Starting to load model"


def trace(message, *frames, prefix="", source="work()"):
    """A frame is a path and a function."""
    places = (frame.split() for frame in frames)
    lines = [line for path, name in places for line in (f'  File "{SITE}/{path}", line 1, in {name}', f"    {source}")]
    return [prefix + line for line in ("Traceback (most recent call last):", *lines, *message.split("\n"))]


def chain(inner, outer):
    return [*inner, "", "During handling of the above exception, another exception occurred:", "", *outer]


def diagnose(*lines):
    return diagnose_stream(io.BytesIO("\n".join(lines).encode()))


def list_codes(*lines):
    return [cause.code for cause in diagnose(*lines)]


CAUGHT = {
    "the start went on": [*trace(MISSING, "vllm/utils.py probe"), LOADING],
    "a warning": trace(MISSING, "vllm/utils.py probe", prefix="WARNING 03-04 10:00:00 [a.py:1] "),
    "its own words": ["No video decoder, falling back to another", *trace(MISSING, "vllm/utils.py probe")],
    "a destructor": ["Exception ignored in: <function Pool.__del__>", *trace(MISSING, "vllm/pool.py __del__")],
    "a line of its own": ["[2026-03-04 10:00:00] Ignore import error of a model: libnuma.so.1: cannot open shared object"],
}  # fmt: skip


@pytest.mark.parametrize("how", CAUGHT)
def test_a_caught_error_is_not_blamed_for_an_unknown_one(how):
    (cause,) = diagnose(*CAUGHT[how], "", *trace(ODD, ENTRY, "vllm/model.py forward"), WRAPPER)
    assert (cause.code, cause.evidence) == ("unknown-error", ODD)
    assert "not known" in cause.why
    assert "vllm/model.py (forward)" in cause.why


@pytest.mark.parametrize("how", CAUGHT)
def test_a_caught_error_is_no_alarm(how):
    assert list_codes(*CAUGHT[how], "INFO:     Application startup complete.") == []


STRANGE_CARRIERS = {
    "a launcher's logger": "2026-03-04 10:00:{n:02},5{n} - launcher - INFO - {line}",
    "a tag and two spaces": "[10:00:{n:02}] out/head  {line}",
    "a pod and its container": "llm-5c9d-x2 engine {line}",
    "line numbers": "{n:6}\t{line}",
    "a quotation": "> {line}",
    "a terminal's box": "│ {line:<150} │",
    "spelled-out colours": "^[[1;36m{line}^[[0m^M",
    "colours that lost their escape": "[1;36m{line}[0;0m",
}


@pytest.mark.parametrize("carrier", STRANGE_CARRIERS)
@pytest.mark.parametrize("how", CAUGHT)
def test_a_carrier_that_is_not_known_changes_nothing(how, carrier):
    failed = trace(ODD, ENTRY, "vllm/spec_decode/draft.py load", prefix="(EngineCore pid=8) ERROR 03-04 10:00:03 [a.py:1] ")  # fmt: skip
    clean = [*CAUGHT[how], "", *failed, WRAPPER]
    carried = [STRANGE_CARRIERS[carrier].format(n=n, line=line) for n, line in enumerate(clean)]
    assert list_codes(*clean) == ["draft-failed"]
    assert diagnose(*carried) == diagnose(*clean)


def test_a_later_error_of_a_known_kind_does_not_outrank_the_root():
    later = trace("OSError: [Errno 98] Address already in use", ENTRY, prefix="(EngineCore pid=8) ")
    assert list_codes(*trace(ODD, ENTRY, prefix="(Worker pid=7) "), *later)[0] == "unknown-error"


def test_interleaved_ranks_are_told_apart():
    failed = trace(ODD, "vllm/worker.py work", "vllm/model.py forward", prefix="(Worker_TP1 pid=8) ")
    working = [f"(Worker_TP0 pid=7) {LOADING}"] * len(failed)
    (cause,) = diagnose(*itertools.chain(*zip(failed, working, strict=True)), WRAPPER)
    assert (cause.level, cause.evidence, "vllm/model.py" in cause.why) == ("error", ODD, True)


def test_a_rank_that_only_lost_another_is_not_the_root():
    lost = trace("RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer", ENTRY, prefix="[rank0]: ")
    assert list_codes(*lost) == ["peer-lost"]
    assert diagnose(*lost, *trace(ODD, ENTRY, prefix="[rank1]: "))[0].evidence == ODD


def test_a_chain_is_one_failure():
    outer = "ValueError: The checkpoint has model type `new` but Transformers does not recognize this architecture."
    assert list_codes(*chain(trace("KeyError: 'new'", "a/b.py c"), trace(outer, ENTRY))) == ["model-too-new"]


def test_stock_advice_on_an_unknown_error_is_not_passed_on():
    outer = "Exception: Capture cuda graph failed: by zero\nPossible solutions:\n1. set --mem-fraction-static lower"
    (cause,) = diagnose(*chain(trace(ODD, "sglang/a.py b"), trace(outer, SCHEDULER)))
    assert (cause.code, cause.evidence) == ("unknown-error", ODD)


def test_a_signal_is_the_cause_only_if_it_is_not_the_clean_up():
    killed, ending = "sparkserve: the engine exited with code -9", "[2026-03-04 10:00:01] Received sigquit from a child"
    assert list_codes(*CAUGHT["the start went on"], killed) == ["killed"]
    assert list_codes(*trace(ODD, SCHEDULER), "", ending, killed) == ["unknown-error"]
    assert list_codes(ending, killed) == ["cause-not-in-log"]


def test_the_latest_of_several_failed_runs_comes_first():
    run = "INFO 03-04 10:00:00 [a.py:1] non-default args: {}"
    assert diagnose(run, *trace(MISSING, ENTRY), run, *trace(ODD, ENTRY))[0].evidence == ODD
    assert [(cause.level, cause.evidence) for cause in diagnose(run, *trace(ODD, ENTRY), run)] == [("error", ODD)]


def test_a_compilers_last_words_explain_the_exception():
    failed = trace("subprocess.CalledProcessError: Command '['/usr/bin/gcc', 'a.c']' returned non-zero exit status 1.", ENTRY)  # fmt: skip
    dump = "INFO 03-04 10:00:00 [a.py:1] config: " + "x" * 300
    assert list_codes(dump, LOADING, "/t/a.c:5:10: fatal error: Python.h: No such file", *failed) == [
        "no-python-headers"
    ]


def test_a_traceback_that_lost_its_indentation_quotes_no_false_cause():
    lines = trace(ODD, ENTRY, source='raise RuntimeError("CUDA out of memory")')
    assert list_codes(*(line.strip() for line in lines)) == ["unknown-error"]


# The last line, the frame that raised it, the code, and words of the finding.
KINDS = [
    (f"ImportError: {SITE}/flash_attn/_C.so: undefined symbol: _ZN3c105ErrorC2E", "", "torch-mismatch", "flash_attn was built for another version of torch"),
    (f"ImportError: {SITE}/torch/lib/libtorch_cuda.so: undefined symbol: ncclNew", "", "library-mismatch", "torch needs a newer nccl"),
    ("ImportError: cannot import name 'New' from 'triton.runtime' (/x)", "vllm/a.py <module>", "changed-interface", "version of triton that vllm pins"),
    ("TypeError: Layer.__init__() got an unexpected keyword argument 'new'", "", "changed-interface", "Layer.__init__"),
    ("NotImplementedError: This operator requires SM90 or SM100.", "", "no-kernel-for-gpu", "not made for this GPU"),
    ("ptxas a.ptx, line 6; error   : PTX .version 8.4 does not support .target sm_120a", "", "ptxas-too-old", "sm_120a"),
    ("vllm: error: unrecognized arguments: --max-model-lenght 9", "", "unknown-flag", "Did you mean --max-model-len?"),
    ("vllm serve: error: argument --dtype: invalid choice: 'bfloat' (choose from auto, bfloat16, half)", "", "bad-flag-value", "Did you mean bfloat16?"),
    ("ValueError: Unknown cache layout: 'pagd'. Valid options are: flat, paged, rocm_pagd", "", "bad-choice", "Did you mean paged?"),
    ("FileNotFoundError: [Errno 2] No such file or directory: '/opt/parser.py'", "", "missing-file", "/opt/parser.py"),
    ("RuntimeError: Not enough free slots in the encoder pool", "", "pool-too-small", "--max-num-seqs"),
    ("RuntimeError: connect: Network is unreachable", "torch/distributed/c10d.py init", "network", "GLOO_SOCKET_IFNAME"),
    ("ValueError: The window is too short. Please lower `max_model_len` or set NEW_VAR=1.", "", "engine-advice", "lower --max-model-len (sparkserve: --context) or set NEW_VAR=1"),
    ("ValueError: Prefix caching is not compatible with --new-mode.", "", "settings-conflict", "--new-mode; --enable-prefix-caching"),
    ("RuntimeError: shape '[4, 8]' is invalid for input of size 16", "vllm/linear.py weight_loader", "weights-mismatch", "sparkserve verify"),
    ("RuntimeError: This kernel requires CUDA 13.1 or later.", "", "nvcc-too-old", "toolkit 13.1"),
    ("ValueError: A model with architecture new is not supported yet.", "", "unsupported", "Upgrade"),
    ("AssertionError", "vllm/v1/spec_decode/eagle.py load_model", "draft-failed", "--draft off"),
    ("IndexError: 3", "vllm/v1/attention/backends/flashinfer.py build", "attention-failed", "not known"),
    ("RuntimeError: Assertion error (csrc/apis/attention.hpp:1): block_kv == 64", "", "sparse-attention", "--block-size"),
    ("RuntimeError: Assertion error (csrc/apis/gemm.hpp:1): false", "", "deep-gemm", "Turn it off"),
    ("BackendSupportedError: bmm_fp8 does not support backend 'new'", "", "unfit-linear-kernel", "--fp8-gemm-backend"),
    ("KeyError: 'layers.9.up.weight'", "", "weights-mismatch", "--pipeline-parallel-size"),
    ("KeyError: 'layers.9.down.weight'", "sglang/srt/speculative/worker.py __init__", "draft-failed", "--draft off"),
    ("RuntimeError: sizes differ", "vllm/model_executor/models/transformers/base.py forward", "no-native-model", "Upgrade"),
    ("AttributeError: 'NoneType' object has no attribute 'bits'", "vllm/layers/quantization/a.py get_moe_scheme", "unknown-quantization", "another build"),
    ("InternalError: Check failed: rank > 1", "tilelang/engine/lower.py lower", "kernel-compiler-failed", "tilelang"),
    ("AttributeError: module 'torch' has no attribute 'fp8_new'", "", "bad-kv-dtype", "--kv-cache-dtype"),
    ("ValueError: Unknown packed cache dtype: 'auto'. Valid ones are: k8, k4", "", "bad-kv-dtype", "--kv-cache-dtype"),
    ("RuntimeError: width must be 8 for new_ds_mla", "", "bad-kv-dtype", "newer release"),
    ("ValueError: Unknown packed cache dtype: 'k3'", "", "bad-choice", "--kv-cache-dtype"),
    ("RuntimeError: Worker failed with error 'module 'tiles.core' has no attribute 'Old'', see above", "", "changed-interface", "installed tiles"),
    ("RuntimeError: Worker failed with error 'plan() takes 2 arguments', see above", "", "changed-interface", "plan is called"),
    ("AssertionError", "vllm/models/new_mtp.py load_weights", "draft-weights", "--draft off"),
    ("AttributeError: Layer layers.2.experts has no parameter 'scale'", "", "weights-mismatch", "layers.2.experts"),
    ("IndexError: 4", "sglang/srt/eplb/manager.py step", "feature-failed", "--enable-eplb"),
    ("IndexError: 5", "vllm/distributed/kv_transfer/store.py save", "feature-failed", "--kv-transfer-config"),
    ("IndexError: 6", "vllm/lora/layers/base.py set_lora", "feature-failed", "adapters"),
    ("RuntimeError: gate must be bfloat16", "", "dtype-mismatch", "--dtype"),
    ("RuntimeError: Check failed: 3 must go through sparse_mla_sm120_decode_new", "", "sparse-attention", "--draft off"),
    ("NotImplementedError: Layer 2: page size is not divisible by the maximum page size", "", "uneven-pages", "--kv-cache-dtype"),
    ("/bin/sh: /bin/sh: cannot execute binary file", "", "bad-command", "--entrypoint"),
    ("RuntimeError: 9 B exceeds device memory budget", "", "loader-failed", "page cache"),
]  # fmt: skip


@pytest.mark.parametrize(("line", "frame", "code", "words"), KINDS, ids=[kind[2] for kind in KINDS])
def test_an_exception_is_judged_by_its_kind(line, frame, code, words):
    cause = diagnose(*trace(line, ENTRY, *filter(None, [frame])), WRAPPER)[0]
    assert (cause.code, words in f"{cause.why} {cause.fix}") == (code, True), cause


def test_a_message_with_no_type_is_still_an_error():
    assert list_codes(*trace("something odd has happened")) == ["unknown-error"]


def test_a_worker_that_vanished_is_named_before_the_noise_of_the_exit():
    def find_first(*lines):
        log = "\n".join([*lines, "", "leaked 5 functions", "sparkserve: the engine exited with code 1"])
        return diagnose_stream(io.BytesIO(log.encode()), died=True)[0]

    assert find_first(WRAPPER).code == "cause-not-in-log"
    assert "leaked 5 functions" in find_first().evidence


def test_a_secret_in_the_engines_advice_is_hidden():
    (cause,) = diagnose(*trace("ValueError: Bad launch. Please use --api-key hunter2 with --new.", ENTRY))
    assert (cause.code, "hunter2" in cause.fix + cause.finding.message) == ("engine-advice", False)


PIECES = [*itertools.chain(*CAUGHT.values()), *chain(trace(ODD, ENTRY), trace("KeyboardInterrupt")), WRAPPER, "  "]


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*PIECES, *(kind[0] for kind in KINDS)]), max_size=12))
def test_any_jumble_of_lines_gets_a_whole_answer(lines):
    assert all(cause.why and 0 < len(cause.fix) <= LONGEST_FIX for cause in diagnose(*lines))


def test_a_log_that_shows_no_cause_gets_a_fix_with_no_blank_left(tmp_path):
    (log := tmp_path / "quiet.log").write_text("Loading the model\n")
    (cause,) = causes.diagnose_file(log, died=True)
    assert "Try without your own flags" in cause.fix
