"""What `engine install` chooses, with the real uv and a folder of tiny wheels for an index."""

import zipfile
from dataclasses import replace

import pytest

from sparkserve.core.errors import SparkserveError
from sparkserve.engines import registry
from sparkserve.engines.installed import compressor, find, flashinfer, install
from sparkserve.hardware import detect, named
from sparkserve.runtime.doctor import toolchain
from support.binaries import build_library
from support.engines import environment

VLLM = registry.find_engine("vllm")
PROVIDERS = [f"flashinfer-jit-cache-{tag}" for tag in ("sm80", "sm89", "sm90a", "sm100a", "sm120f", "sm121a")]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path))
    monkeypatch.delenv("UV_CACHE_DIR", raising=False)  # which may hold the real packages

    def write_wheel(name, version, *requirements, library=b""):
        module = name.replace("-", "_")
        info = f"{module}-{version}.dist-info"
        needs = "".join(f"Requires-Dist: {each}\n" for each in requirements)
        with zipfile.ZipFile(tmp_path / f"{module}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{module}/__init__.py", "def main(): pass\n")
            wheel.writestr(f"{module}/_C.abi3.so", library)
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {module}:main\n")
            wheel.writestr(f"{info}/RECORD", "")

    return write_wheel


def test_only_the_kernels_of_this_gpu_are_installed(publish):
    publish("vllm", "0.34.0", "flashinfer-python==0.7.6")
    publish("flashinfer-python", "0.7.6")
    publish("flashinfer-cubin", "0.7.6")
    publish("flashinfer-jit-cache", "0.7.6+cu130", *(f"{name}==0.7.6+cu130" for name in PROVIDERS))
    for name in PROVIDERS:
        publish(name, "0.7.6+cu130")
    built = install.install_engine(VLLM, None, named.load_machine("dgx-spark"), print)
    assert {*flashinfer.list_kernel_packages(built)} == {"flashinfer-cubin", "flashinfer-jit-cache", PROVIDERS[-1]}


@pytest.mark.parametrize("is_at_flashinfer", [True, False])
def test_kernels_are_never_taken_from_the_default_index(publish, tmp_path, monkeypatch, is_at_flashinfer):
    def publish_at(site, version):
        publish(flashinfer.CACHE, version)
        (page := tmp_path / site / flashinfer.CACHE).mkdir(parents=True)
        (wheel,) = tmp_path.glob("flashinfer_jit_cache-*.whl")
        wheel.rename(page / wheel.name)
        (page / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')

    publish("vllm", "0.35.0", "flashinfer-python==0.6.9")
    publish("flashinfer-python", "0.6.9")
    publish_at("pypi", "0.6.9+stranger")
    if is_at_flashinfer:
        publish_at("flashinfer/cu130", "0.6.9+cu130")
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "pypi").as_uri())
    monkeypatch.setattr(flashinfer, "INDEX", (tmp_path / "flashinfer").as_uri())
    built = install.install_engine(VLLM, "0.35.0", named.load_machine("dgx-spark"), print)
    assert built.packages.get(flashinfer.CACHE) == ("0.6.9+cu130" if is_at_flashinfer else None)


@pytest.mark.parametrize(("sm", "tag"), [(86, "sm80"), (90, "sm90a"), (103, None), (120, "sm120f"), (122, "sm120f")])
def test_a_provider_is_chosen_as_flashinfer_does(sm, tag):
    assert flashinfer.choose_provider(PROVIDERS, sm) == (tag and f"flashinfer-jit-cache-{tag}")


@pytest.mark.parametrize(
    ("packages", "level"),
    [
        (["flashinfer_jit_cache-0.6.18+cu130"], "note"),
        (["flashinfer_jit_cache-0.7.6+cu130"], "warning"),
        (["flashinfer_jit_cache-0.7.6+cu130", "flashinfer_jit_cache_sm90a-0.7.6+cu130"], "warning"),
        (["flashinfer_jit_cache-0.7.6+cu130", "flashinfer_jit_cache_sm120f-0.7.6+cu130"], "note"),
    ],
)
def test_a_missing_nvcc_matters_unless_this_gpus_kernels_are_there(tmp_path, packages, level):
    found = find.find_at(VLLM, environment(tmp_path / "env", packages=packages))
    findings = toolchain.check_cuda_compiler(named.load_machine("dgx-spark"), found, {"PATH": str(tmp_path)})
    assert {finding.code: finding.level for finding in findings} == {"no-nvcc": level, "no-ninja": level}


def test_the_default_falls_back_where_the_newest_does_not_resolve_and_a_named_release_does_not(publish):
    newest, fallback = install.list_default_versions(VLLM, named.load_machine("h100"))
    publish("vllm", newest, "kernels-that-were-never-published==9")
    publish("vllm", fallback)
    said, machine = [], named.load_machine("h100")
    with pytest.raises(SparkserveError, match="kernels-that-were-never-published"):
        install.install_engine(VLLM, newest, machine, said.append)
    assert install.install_engine(VLLM, None, machine, said.append).version == fallback
    assert any(f"taking {fallback}" in line for line in said)


@pytest.mark.parametrize(("name", "version"), [("vllm", None), ("vllm", "0.28.0"), ("sglang", "1.0.1")])
def test_a_driver_for_cuda_12_is_refused_before_anything_is_fetched(name, version):
    said, machine = [], replace(named.load_machine("h100"), cuda="12.8", driver="570.86")
    with pytest.raises(SparkserveError, match=r"driver 570\.86 runs only CUDA 12\.8") as caught:
        install.install_engine(registry.find_engine(name), version, machine, said.append)
    assert (caught.value.code, said) == ("driver-too-old", [])


def test_packages_are_added_to_an_engines_environment(publish, tmp_path):
    publish("soundfile", "1.0")
    found = find.find_at(VLLM, environment(tmp_path / "env"))
    install.add_packages(found, ["soundfile"])
    assert "soundfile" in find.find_at(VLLM, tmp_path / "env").packages
    with pytest.raises(SparkserveError, match="Could not install absent"):
        install.add_packages(found, ["absent"])


def test_a_default_whose_fresh_install_cannot_run_is_not_kept(publish):
    machine = named.load_machine("dgx-spark")
    newest, fallback = install.list_default_versions(VLLM, machine)
    publish("vllm", newest, library=build_library(ptx=(9, 2)))
    publish("vllm", fallback, library=build_library(ptx=(9, 0)))
    install.install_engine(VLLM, None, machine, [].append)
    assert [each.name for each in find.locate_own_folder().iterdir() if each.is_dir()] == [f"vllm-{fallback}"]


@pytest.mark.parametrize(("ptx", "code", "codes"), [((9, 0), 0, []), ((9, 2), 1, ["driver-too-old"])])
def test_an_upgrade_to_a_release_with_no_table_goes_by_its_binaries(publish, cli, monkeypatch, ptx, code, codes):
    machine = replace(named.load_machine("dgx-spark"), detected=True)
    monkeypatch.setattr(detect, "detect_machine", lambda _: machine)
    publish("vllm", "0.99.0", library=build_library(ptx=ptx))
    result = cli("engine", "upgrade", "vllm==0.99.0", "--yes", "--json")
    assert (result.code, result.codes) == (code, codes)


def test_what_uv_built_is_known_as_sparkserves_own_and_can_be_removed(publish, cli):
    publish("vllm", "0.35.0")
    built = install.install_engine(VLLM, "0.35.0", named.load_machine("h100"), [].append)
    result = cli("engine", "rm", "vllm", "--yes", "--json")
    assert (result.code, result.json["freed_bytes"] > 0, built.executable.parents[1].exists()) == (0, True, False)


def test_llm_compressor_is_installed_listed_and_pruned_like_an_engine(cli, publish):
    assert cli("engine", "install", "llm-compressor", "--json").codes == ["install"]
    for name in (needs := ("compressed-tensors", "transformers", "torch")):
        publish(name, "1.0")
    for version in (compressor.VERSION, "99.0"):
        publish("llmcompressor", version, *needs)
    assert cli("engine", "install", "llm-compressor", "--json").json["engine_version"] == compressor.VERSION
    assert f"llm-compressor {compressor.VERSION}" in " ".join(cli("engine", "list").out.split())
    (older := find.locate_own_folder() / "llm-compressor-0.1.0").mkdir()
    (older / ".sparkserve").touch()
    assert cli("prune", "--yes").code == 0
    assert (older.exists(), compressor.locate_own().exists()) == (False, True)
    assert cli("engine", "rm", "llm-compressor", "--yes").code == 0
    assert not compressor.locate_own().exists()
