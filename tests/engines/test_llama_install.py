"""Finding and installing llama.cpp, with the real rattler and a folder for a channel."""

from dataclasses import replace

import pytest

from sparkserve.core.errors import SparkserveError
from sparkserve.engines import registry
from sparkserve.engines.installed import conda, find, images, install, releases
from sparkserve.engines.llamacpp import conda_builds
from sparkserve.engines.llamacpp.help_text import read_help
from sparkserve.hardware import named
from support import conda_channel, gguf_files
from support.binaries import build_library

LLAMA = registry.find_engine("llama.cpp")
HELP = """\
-fa,   --flash-attn [on|off|auto]       whether to use it
-kvo,  --kv-offload, -nkvo, --no-kv-offload
                                        where the cache is
                                        (env: LLAMA_ARG_KV_OFFLOAD)
--no-host                               a switch with one side
-ctk,  --cache-type-k TYPE              the type of K
                                        allowed values: f16, q8_0,
                                        q4_0
                                        (default: f16)
--spec-draft-model, -md, --model-draft FNAME
                                        - a description may start with a dash
--layer-range START END                 two values
--draft, --draft-max N                  the argument has been removed. use --spec-draft-n-max or
                                        another
                                        (env: LLAMA_ARG_DRAFT_MAX)
"""


@pytest.fixture
def channel(tmp_path, monkeypatch):
    monkeypatch.setenv(conda.ALIAS_VARIABLE, tmp_path.as_uri())
    return lambda *build: conda_channel.publish(tmp_path, *build)


@pytest.fixture
def gguf(tmp_path):
    return gguf_files.write_model(tmp_path / "tiny.gguf")


def describe_gpu(cuda, sm=90):
    machine = named.load_machine("h100")
    return replace(machine, cuda=cuda, gpus=(replace(machine.gpus[0], sm=sm),))


def write_server(folder, version, *libraries):
    folder.mkdir()
    (folder / "llama-server").write_text(conda_channel.write_script(version))
    (folder / "llama-server").chmod(0o755)
    for name in libraries:
        (folder / name).touch()
    return folder


def test_help_gives_spellings_values_choices_variables_and_removed_flags():
    table = read_help(HELP, "b1")
    assert {name: (flag.takes, flag.aliases) for name, flag in table.flags.items()} == {
        "--flash-attn": ("one", ("-fa",)),
        "--kv-offload": ("nothing", ("-kvo",)),
        "--no-kv-offload": ("nothing", ("-nkvo",)),
        "--no-host": ("nothing", ()),
        "--cache-type-k": ("one", ("-ctk",)),
        "--model-draft": ("one", ("--spec-draft-model", "-md")),
        "--layer-range": ("many", ()),
    }
    assert table.flags["--no-kv-offload"].negates == "--kv-offload"
    assert table.flags["--cache-type-k"].choices == ("f16", "q8_0", "q4_0")
    assert [value for value in ("on", "1", "yes") if table.accepts("--flash-attn", value)] == ["on", "1"]
    assert table.variables == ("LLAMA_ARG_KV_OFFLOAD",)
    assert table.removed["--draft-max"] == "use --spec-draft-n-max or another"
    assert table.matches("--flash") == []


@pytest.mark.parametrize(
    ("said", "libraries", "version"),
    [
        ("8123 (abc1234)", [], "b8123+cpu"),
        ("0.8.0 (build 11960, commit abc1234)", ["libggml-cuda.so.0"], "b11960"),
        ("1 (abc1234)", [], "b0+cpu"),  # a shallow clone
    ],
)
def test_a_build_on_path_gives_its_own_release(tmp_path, monkeypatch, said, libraries, version):
    monkeypatch.setenv("PATH", str(write_server(tmp_path / "build", said, *libraries)), prepend=":")
    (found,) = find.list_installs(LLAMA)
    assert found.version == version
    assert releases.describe_install(LLAMA, found).guessed == version.startswith("b0")


@pytest.mark.parametrize(
    ("cuda", "sm", "chosen"),
    [
        ("13.0", 121, {9000: "cuda130", 8000: "cuda129"}),
        ("12.4", 89, {8000: "cuda129"}),
        ("13.0", 70, {8000: "cuda129"}),
        ("11.8", 80, {}),
    ],
)
def test_the_driver_and_the_gpu_choose_the_variant(cuda, sm, chosen):
    names = [("8000", "cuda129"), ("9000", "cuda130"), ("9000", "cuda132"), ("9222", "cpu_mkl"), ("0.8.0", "cuda130")]
    builds = [conda.CondaBuild(version, f"{variant}_h0_0") for version, variant in names]
    assert list(conda_builds.choose_variants(builds, describe_gpu(cuda, sm)).items()) == list(chosen.items())


def test_a_gpu_gets_an_older_cuda_build_and_never_the_one_for_the_cpu(channel):
    channel(9222, "cpu_mkl")
    channel(8000, "cuda130", build_library(ptx=(9, 0)))
    built = install.install_engine(LLAMA, None, describe_gpu("13.0"), print)
    assert built.version == "b8000"
    assert (built.executable.parents[1] / "variant").read_text() == "cuda130"


@pytest.mark.parametrize(("cuda", "sm", "code"), [("12.4", 90, "driver-too-old"), ("12.9", 75, "no-kernel-image")])
def test_a_build_whose_kernels_cannot_run_is_not_kept(channel, cuda, sm, code):
    channel(8000, "cuda129", build_library(ptx=(8, 8), native=("86",), runtime=12))
    with pytest.raises(SparkserveError) as caught:
        install.install_engine(LLAMA, "8000", describe_gpu(cuda, sm), print)
    assert caught.value.code == code
    assert [path for path in find.locate_own_folder().iterdir() if path.is_dir()] == []


def test_a_damaged_package_leaves_nothing(cli, channel):
    channel(9222, "cpu_mkl").write_bytes(b"cut")
    result = cli("engine", "install", "llama.cpp")
    assert result.code != 0
    assert "nothing of it was kept" in result.err
    assert [path for path in find.locate_own_folder().iterdir() if path.is_dir()] == []


def test_it_is_pinned_upgraded_and_removed_like_the_others(cli, channel):
    channel(8000, "cpu_mkl")
    channel(9222, "cpu_mkl")
    assert cli("engine", "install", "llama.cpp==8000", "--json").json["engine_version"] == "b8000+cpu"
    assert cli("engine", "upgrade", "--yes").code == 0
    listed = cli("engine", "list", "--json").json["engines"]
    assert [(each["engine_version"], each["pin"]) for each in listed] == [
        ("b9222+cpu", "remembered"),
        ("b8000+cpu", None),
    ]
    assert "llama.cpp b9222+cpu: C compiler" not in cli("doctor", "--json").out
    assert cli("engine", "rm", "llama.cpp==8000", "--yes").code == 0
    assert [each.version for each in find.list_installs(LLAMA)] == ["b9222+cpu"]


def test_an_interrupted_install_leaves_nothing(channel):
    def interrupt(step):
        if step.startswith("downloading"):
            raise KeyboardInterrupt

    channel(9222, "cpu_mkl")
    with pytest.raises(KeyboardInterrupt):
        install.install_engine(LLAMA, None, named.load_machine("cpu"), interrupt)
    assert [path for path in find.locate_own_folder().iterdir() if path.is_dir()] == []


@pytest.mark.parametrize(
    ("image", "version", "entrypoint"),
    [
        ("ghcr.io/ggml-org/llama.cpp:server-cuda13-b10524", "b10524", ("/app/llama-server",)),
        ("mirror.test/ggml-org/llama.cpp:server-b9282@sha256:ab", "b9282+cpu", ("/app/llama-server",)),
        ("ghcr.io/ggerganov/llama.cpp:full-cuda-b4500", "b4500", None),
        ("ghcr.io/ggml-org/llama.cpp:server-cuda", None, ("/app/llama-server",)),
    ],
)
def test_the_makers_tags_give_the_release_and_the_program(image, version, entrypoint):
    release = images.find_release(LLAMA, image, None, describe_gpu("13.0"))
    assert (None if release.assumed else release.version) == version
    assert str(release.install.executable) == "/app/llama-server"
    assert images.find_entrypoint(image) == entrypoint


@pytest.mark.parametrize(
    ("words", "tag"),
    [
        (["--hardware", "dgx-spark"], "server-cuda13-b9294"),
        (["--hardware", "rtx-4090", "--engine-version", "9246"], "server-cuda-b9246"),
        (["--hardware", "cpu"], "server-b9294"),
    ],
)
def test_a_gguf_gets_the_makers_image_for_the_machine(cli, gguf, words, tag):
    assert f"ghcr.io/ggml-org/llama.cpp:{tag}" in cli("emit", "compose", gguf, *words).out


def test_an_image_of_the_other_format_is_refused(cli, gguf, model):
    for checkpoint, image in ((model(), "ghcr.io/ggml-org/llama.cpp:server"), (gguf, "vllm/vllm-openai:latest")):
        assert cli("plan", checkpoint, "--image", image, "--json").codes == ["no-engine"]


@pytest.mark.parametrize(("hardware", "is_noted"), [("h100", True), ("rtx-4090", False)])
def test_a_plan_tells_of_a_slow_first_start_where_the_build_has_only_ptx(cli, channel, gguf, hardware, is_noted):
    channel(8000, "cuda130", build_library(ptx=(9, 0), native=("86",)))
    built = install.install_engine(LLAMA, None, describe_gpu("13.0"), lambda _: None)
    result = cli("plan", gguf, "--hardware", hardware, "--engine-path", built.executable, "--json")
    assert ("compiles-kernels" in result.codes) is is_noted
