# ruff: noqa: E501 (log lines are long)
import io
import json
import re
import textwrap

import pytest

from sparkserve import disk
from sparkserve.catalog import documents, profiles
from sparkserve.core.finding import LONGEST_FIX
from sparkserve.core.settings import SETTING_NAMES
from sparkserve.diagnosis import clues, signatures
from sparkserve.diagnosis.causes import diagnose_stream
from sparkserve.store import servers
from support.commands import run

KV = (
    "ValueError: To serve at least one request with the model's max seq len (65536), (9.0 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (4.21 GiB). Based on the available memory, the estimated "
    "maximum model length is 30656. Try increasing `gpu_memory_utilization`."
)
CORE = "(EngineCore pid=7) ERROR 03-04 10:00:01 [core.py:1] "
WRAPPER = "(APIServer pid=5) RuntimeError: Engine core initialization failed. See root cause above."
READY = "(APIServer pid=5) INFO:     Application startup complete."
FAILED = ["INFO 03-04 10:00:00 [a.py:1] vllm starts", f"{CORE}EngineCore failed to start.", f"{CORE}{KV}", WRAPPER]

# A line in an engine's, a library's or the system's words; its code; and a piece of the fix.
WORDINGS = [
    ("ValueError: The model's max seq len (8192) is larger than the maximum number of tokens that can be stored in KV cache (4112).", "kv-too-small", "4112"),
    ("ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`", "no-room-for-kv", "--gpu-memory-utilization"),
    ("ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (77).", "state-too-small", "--max-num-seqs 77"),
    ("AssertionError: capture_bs=[0]", "state-too-small", "--mem-fraction-static"),
    ("RuntimeError: Hybrid (mamba/linear-attention) state cache is too small to serve any requests.", "state-too-small", "--mem-fraction-static"),
    ("ValueError: Loaded weights leave no GPU memory for the KV cache under --mem-fraction-static=0.7. Raise --mem-fraction-static above 0.812", "no-room-for-kv", "0.812"),
    ("ValueError: Free memory on device (20.5/79.19 GiB) on startup is less than desired GPU memory utilization (0.9, 71.27 GiB).", "memory-in-use", "20.5/79.19"),
    ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "out-of-memory", "--gpu-memory-utilization (SGLang: --mem-fraction-static)"),
    ("sglang: Exception: Capture cuda graph failed: CUDA error: out of memory", "out-of-memory", "Lower --mem-fraction-static by"),
    ("RuntimeError: CUDA out of memory occurred when warming up sampler with 1024 dummy requests.", "warm-up-out-of-memory", "from 1024"),
    ("ValueError: User-specified context_length (65536) is greater than the derived context_length (40960).", "context-too-long", "to 40960"),
    ("AssertionError: In Mamba cache align mode, block_size (2096) must be <= max_num_batched_tokens (2048).", "batch-too-small", "2096"),
    ("RuntimeError: flashinfer-jit-cache version (0.6.1+cu130) does not match flashinfer version (0.6.3).", "flashinfer-mismatch", "flashinfer-jit-cache==0.6.3"),
    ("RuntimeError: Failed to find C compiler. Please specify via CC environment variable.", "no-compiler", "build-essential"),
    ("/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found", "no-nvcc", "CUDA_HOME"),
    ("nvcc fatal   : Unsupported gpu architecture 'compute_121a'", "nvcc-too-old", "12.9"),
    ("ptxas fatal   : Value 'sm_110a' is not defined for option 'gpu-name'", "ptxas-too-old", "TRITON_PTXAS_PATH"),
    ("ImportError: libcudart.so.12: cannot open shared object file: No such file or directory", "wrong-cuda-build", "libcudart.so.12"),
    ("ImportError: /v/vllm/_C.abi3.so: undefined symbol: _ZN3c104cuda29c10_cuda_check", "torch-mismatch", "torch"),
    ("RuntimeError: ImportError: compressed-tensors>=0.15.0 is required for compressed-tensors quantization.", "missing-package", "compressed-tensors in that environment"),
    ("CUDA error: the provided PTX was compiled with an unsupported toolchain.", "driver-too-old", "driver"),
    ("RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing", "forked-cuda", "METHOD=spawn"),
    ("ValueError: Model architectures ['NewForCausalLM'] are not supported for now.", "model-too-new", "Upgrade"),
    ("AssertionError: Only {'triton', 'fa4'} backends are supported on Blackwell GPUs for hybrid GDN models.", "unfit-attention", "--attention-backend triton"),
    ("ValueError: NvFp4 MoE backend 'FLASHINFER_TRTLLM' does not support the deployment configuration since", "unfit-moe-kernel", "marlin"),
    ("ValueError: max_num_scheduled_tokens is set to -6144 based on the speculative decoding settings", "draft-batch", "--max-num-seqs"),
    ("launch_server.py: error: ambiguous option: --cuda-graph-max-bs could match", "unknown-flag", "--cuda-graph-max-bs-decode"),
    ("vllm serve: error: argument --tool-call-parser: invalid choice: 'new_v2' (choose from", "unknown-parser", "new_v2"),
    ("launch_server.py: error: argument --kv-cache-dtype: invalid choice: 'fp8'", "bad-flag-value", "--kv-cache-dtype"),
    ("Unknown vLLM environment variable detected: VLLM_ATTENTION_BACKEND", "dead-variable", "--attention-backend"),
    ("huggingface_hub.errors.GatedRepoError: 401 Client Error.", "gated-model", "HF_TOKEN"),
    ("safetensors_rust.SafetensorError: Error while deserializing header: incomplete metadata", "damaged-checkpoint", "sparkserve verify"),
    ("RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)", "nccl", "NCCL_IB_GID_INDEX"),
    ("RuntimeError: Gloo connectFullMesh failed with [pair.cc:1] timed out", "wrong-interface", "GLOO_SOCKET_IFNAME"),
    ("OSError: [Errno 98] Address already in use", "port-busy", "--port"),
    ("FileNotFoundError: [Errno 2] No such file or directory: '/psm_ab12'", "ipc-removed", "RemoveIPC"),
    ("[WARN] <big> health check timed out after 2m0s", "health-timeout", "healthCheckTimeout"),
    ("docker: Error response from daemon: could not select device driver \"\" with capabilities: [[gpu]]", "no-gpu", "--gpus all"),
    ("start.sh: line 9:  4242 Killed                  vllm serve m", "killed", "MAX_JOBS"),
]  # fmt: skip


def causes(*lines, **options):
    return diagnose_stream(io.BytesIO("\n".join(lines).encode()), **options)


def codes(*lines):
    return [(cause.level, cause.code) for cause in causes(*lines)]


@pytest.mark.parametrize(("line", "code", "advice"), WORDINGS, ids=[code for _, code, _ in WORDINGS])
def test_wordings(line, code, advice):
    first = causes("Traceback (most recent call last):", line, "INFO shutting down")[0]
    assert first.code == code
    assert advice in first.fix


def chopped(line, width):
    return [line[at : at + width] for at in range(0, len(line), width)]


CARRIERS = {
    "plain": lambda line: [line],
    "colours": lambda line: [re.sub(r"(\(\w+ pid=\d+\)|KV cache)", "\x1b[1;36m\\1\x1b[0;0m", line)],
    "carriage returns": lambda line: [f"Loading:  50%\rLoading: 100%\r{line}\r"],
    "journald": lambda line: [f"Mar  4 10:00:01 spark vllm[77]: {line}"],
    "docker": lambda line: [f"vllm-1  | 2026-03-04T10:00:01.123456789Z {line}"],
    "docker's file": lambda line: [json.dumps({"log": f"{line}\n", "stream": "stderr"}, separators=(",", ":"))],
    "wrapped between words": lambda line: textwrap.wrap(line, 60),
    "wrapped, indented": lambda line: textwrap.wrap(line, 80, subsequent_indent="      "),
    "wrapped in journald": lambda line: [f"Mar 04 10:00:01 spark sh[7]: {part}" for part in chopped(line, 61)],
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_the_root_cause_comes_first_however_the_log_was_carried(carrier):
    (cause,) = causes(*(part for line in FAILED for part in CARRIERS[carrier](line)))
    assert (cause.code, cause.values["length"]) == ("kv-too-small", "30656")
    assert cause.evidence.startswith("ValueError: To")


def test_a_wrap_inside_a_word_or_a_number_loses_nothing():
    for width in range(60, 130, 3):
        assert causes(*(part for line in FAILED for part in chopped(line, width)))[0].values["length"] == "30656"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings(encoding):
    assert diagnose_stream(io.BytesIO("\r\n".join(FAILED).encode(encoding)))[0].code == "kv-too-small"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_mark_is_named(encoding):
    found = diagnose_stream(io.BytesIO("\r\n".join(FAILED).encode(encoding)))
    assert [cause.code for cause in found] == ["log-not-utf8"]


@pytest.mark.parametrize(("before", "after"), [(0, 2**23), (2**23, 0), (2**23 - 100, 0)])
def test_both_ends_of_a_very_long_line_are_searched(before, after):
    assert codes(f"{'x' * before} {KV} {'x' * after}") == [("error", "kv-too-small"), ("warning", "line-too-long")]


@pytest.mark.parametrize("before", [2**19 - 200, 3 * 2**19])
def test_a_cause_deep_in_a_long_log(before):
    chatter = "".join(f"INFO 03-04 10:00:00 [a.py:1] request {n:08}\n" for n in range(before // 46))
    assert codes(chatter + KV, chatter, WRAPPER) == [("error", "kv-too-small")]


def test_an_unknown_error_outranks_its_symptoms():
    first = causes(f"{CORE}ZeroDivisionError: division by zero", "RuntimeError: NCCL error", WRAPPER)[0]
    assert (first.code, first.evidence) == ("unknown-error", "ZeroDivisionError: division by zero")


def test_a_known_cause_outranks_a_symptom_that_comes_before_it():
    assert (
        codes("RuntimeError: Ninja build failed", "x.cu:1: fatal error: nvrtc.h: No such file")[0][1]
        == "no-cuda-headers"
    )


def test_a_wrapper_alone_says_that_the_cause_is_missing():
    assert codes(WRAPPER) == [("error", "cause-not-in-log")]


def test_what_a_server_lived_through_is_no_alarm():
    warned = "WARNING 03-04 10:00:00 [a.py:1] Failed to import: ImportError('libnuma.so.1: cannot open shared object')"
    refused = "(APIServer pid=5) ERROR 03-04 10:09:00 [serving.py:1] ValueError: temperature must be positive"
    assert codes(warned, "ImportError: optional", READY, refused) == []
    assert codes(warned, WRAPPER) == [("warning", "missing-library"), ("error", "cause-not-in-log")]


def test_the_latest_run_of_a_service_comes_first():
    crash = "RuntimeError: CUDA error: an illegal memory access was encountered"
    assert codes(*FAILED, READY, crash, "EngineDeadError") == [("error", "kernel-crash"), ("warning", "kv-too-small")]


def test_secrets_stay_out_of_the_evidence():
    (cause,) = causes("vllm: error: unrecognized arguments: --old --api-key hunter2")
    assert "hunter2" not in cause.finding.message + cause.fix


def test_shipped_signatures_are_valid():
    for path, document in profiles.load("failures"):
        documents.validate(document, documents.load_schema("failures"), path)
    for signature in signatures.load_signatures():
        signatures.validate(signature, path)
        captured = {
            name
            for text in (*signature.match, *signature.details)
            for name in signatures.compile_pattern(text).groupindex
        }
        for at, name in re.findall(r"\{(@?)(\w+)", signature.why + signature.fix):
            assert name in (SETTING_NAMES if at else {*captured, *clues.NAMES}), signature.code
        assert len(signatures.fill_template(signature.fix, {}.get, None)) <= LONGEST_FIX, signature.code


def test_a_signature_of_the_user_comes_first_and_a_bad_one_is_named(cli, tmp_path):
    own = disk.locate_config_folder() / "profiles" / "failures" / "own.toml"
    entry = "[[failure]]\ncode = 'mine'\nwhy = 'w'\nfix = 'f'\nsource = 's'\nmatch = ['%s']\n"
    (tmp_path / "log").write_text(KV)
    disk.write(own, entry % "To serve")
    assert cli("diagnose", "log", "--json").codes == ["mine"]
    disk.write(own, entry % "(unclosed")
    result = cli("diagnose", "log", "--json")
    assert (result.code, "own.toml" in result.advice) == (2, True)


def test_the_command(cli, tmp_path):
    (tmp_path / "log").write_text("\n".join(FAILED))
    with (tmp_path / "log").open() as log:
        assert run("diagnose", "-", "--json", stdin=log).json["findings"][0]["evidence"] == KV
    (tmp_path / "binary").write_bytes(bytes(range(256)) * 9)
    (tmp_path / "empty").touch()
    assert cli("diagnose", "empty").out == cli("diagnose", "binary").out == "The log shows no failure.\n"
    assert [cli("diagnose", *words, "--json").code for words in (["absent"], ["."], [], ["x" * 5000])] == [2] * 4


def test_a_rename_is_offered_only_for_the_engine_that_has_it():
    fixes = [causes(f"{name}: error: unrecognized arguments: --max-model-len 9")[0].fix for name in ("sglang", "vllm")]
    assert ["--context-length" in fix for fix in fixes] == [True, False]


def test_an_orderly_stop_is_no_failure_and_hides_no_later_one():
    stopped = [READY, "INFO 03-04 10:00:00 [a.py:1] [shutdown] API server: shutdown triggered", "EngineDeadError: gone"]
    assert codes(*stopped) == []
    assert codes(*stopped, "INFO non-default args: {}", "ZeroDivisionError: oh", WRAPPER) == [
        ("error", "unknown-error")
    ]


def test_with_no_name_a_model_that_failed_behind_the_running_gateway_is_found(cli, monkeypatch):
    gateway = servers.ServerRecord("gateway", "", "", 0, "", "", "", is_gateway=True)
    monkeypatch.setattr(servers, "list_running", lambda: [gateway])
    disk.write(servers.locate_log("chat"), "OSError: [Errno 98] Address already in use\n")
    disk.write(gateway.log, "chat failed\n")
    assert cli("diagnose", "--json").codes == ["port-busy"]
