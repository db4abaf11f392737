"""llama.cpp's failures, in its own words, among the lines that surround them."""

import io

import pytest

from sparkserve.diagnosis.causes import diagnose_stream

START = "0.00.010.000 I srv    load_model: loading model 'a.gguf'"
END = [
    "0.00.064.155 E srv    load_model: failed to load model, 'a.gguf'",
    "0.00.064.157 I srv    operator(): operator(): cleaning up before exit...",
    "0.00.064.922 E srv          main: exiting due to model loading error",
]
READY = "0.01.000.000 I srv          main: server is listening on http://127.0.0.1:9000"
WORKING = "slot update_slots: id  0 | task 8 | prompt done, n_past = 319, n_tokens = 307"
LOADING = "llama_model_load: error loading model:"


def causes(*lines):
    return diagnose_stream(io.BytesIO("\n".join(lines).encode()))


def codes(*lines):
    return [(cause.level, cause.code) for cause in causes(*lines)]


@pytest.mark.parametrize("prefix", ["", "0.00.050.000 E "])
@pytest.mark.parametrize(
    ("line", "code", "advice"),
    [
        (f"{LOADING} unknown model architecture: 'zebra'", "model-too-new", "zebra"),
        (f"{LOADING} unknown model architecture: 'clip'", "not-a-model", "--mmproj"),
        (f"{LOADING} tensor 'output.weight' data is not within the file bounds", "damaged-checkpoint", "verify"),
        (f"{LOADING} unable to allocate CUDA0 buffer", "weights-do-not-fit", "--n-cpu-moe"),
        ("llama_init_from_model: failed to allocate buffer for kv cache", "kv-too-small", "Lower -c"),
        ("llama_init_from_model: quantized V cache requires flash_attn to be enabled", "bad-kv-dtype", "-fa on"),
        (f"{LOADING} something new", "load-failed", "verify"),
    ],
)
def test_the_cause_of_a_failed_load_outranks_what_follows_it(prefix, line, code, advice):
    (cause,) = causes(START, prefix + line, *END)
    assert (cause.level, cause.code) == ("error", code)
    assert advice in cause.why + cause.fix


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("src/cache.cpp:35: GGML_ASSERT(n > 0) failed", "failed-assertion"),
        ("src/ggml-impl.h:31: fatal error", "failed-assertion"),
        ("libggml-base.so(ggml_abort+0x152)[0x7f00]", "aborted"),
        ("terminate called after throwing an instance of 'std::length_error'", "aborted"),
        ("CUDA error: out of memory", "out-of-memory"),
    ],
)
def test_a_crash_at_work_is_an_error_of_its_own_line(line, code):
    (cause,) = causes(READY, f"INFO {WORKING}", line)
    assert (cause.level, cause.code, cause.evidence) == ("error", code, line)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("request (900 tokens) exceeds the available context size (512 tokens)", "prompt-too-long"),
        ("Invalid input batch.", "batch-failed"),
        ("Failed to initialize samplers: failed to parse grammar", "bad-grammar"),
    ],
)
def test_a_refused_request_is_only_a_warning(line, code):
    assert codes(START, READY, f"0.02.000.000 E srv    send_error: task id = 3, error: {line}") == [("warning", code)]


def test_a_good_run_shows_nothing_but_a_missing_gpu():
    assert codes(START, READY, END[1]) == []
    blind = "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected"
    assert codes(blind, START, READY) == [("warning", "no-gpu")]


@pytest.mark.parametrize(
    "line", ["Killed", "start.sh: line 2:  4711 Killed  llama-server", "a.service: Main process exited, status=9/KILL"]
)
def test_a_kill_is_not_taken_for_the_rest_of_the_widest_line(line):
    assert codes(START, READY, line) == [("error", "killed")]


@pytest.mark.parametrize(
    "ready", [READY, *(f"0.01.575.709 I srv  server_on_li: listening on {at}" for at in ("http://a:1", "unix:///a"))]
)
def test_an_error_that_a_ready_server_lives_with_is_no_failure(ready):
    assert codes(START, ready, "0.02.000.000 E srv  handle: error: something new") == []


def test_a_proxys_log_gets_the_advice_of_the_engine_that_failed_last():
    theirs, ours = "INFO 03-04 10:00:00 [a.py:1] vllm starts", START
    assert "--gpu-memory-utilization" in causes(ours, READY, theirs, "RuntimeError: CUDA error: out of memory")[0].fix
    assert "--n-cpu-moe" in causes(theirs, ours, "CUDA error: out of memory")[0].fix


def test_a_failure_of_the_system_is_known_for_llama_cpp_too():
    assert codes(START, "0.00.050.000 E write: No space left on device") == [("error", "disk-full")]
