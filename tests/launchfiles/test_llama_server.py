"""llama-server's commands are judged and imported wherever they stand, and what cannot be carried is named."""

import json
import tomllib
from pathlib import Path

import pytest

from support import gguf_files

IMAGE = "ghcr.io/ggml-org/llama.cpp:server-cuda"
REPO = "org/Model-GGUF"


@pytest.fixture
def gguf(tmp_path):
    return gguf_files.write_model(tmp_path / "models" / "Chat-Q4_K_M.gguf")


@pytest.fixture
def imported(cli):
    def run(text):
        Path("launch").write_text(text)
        result = cli("import", "launch", "--json")
        assert result.code == 0, result.advice
        return tomllib.loads(Path("sparkserve.toml").read_text())["models"], result.advice

    return run


@pytest.fixture
def check(cli):
    def run(text):
        Path("launch").write_text(text)
        return cli("check", "launch", "--json", "--hardware", "dgx-spark")

    return run


def swap(**commands):
    return json.dumps({"models": {name: {"cmd": f"{cmd} --port ${{PORT}}"} for name, cmd in commands.items()}})


@pytest.mark.parametrize(
    "text",
    [
        "cd models && llama-server -m Chat-Q4_K_M.gguf -c 512 -np 2",
        "LLAMA_ARG_MODEL=FILE LLAMA_ARG_CTX_SIZE=64 LLAMA_ARG_N_PARALLEL=2 llama-server -c 512",
        f"docker run -v ./models:/m {IMAGE} -m /m/Chat-Q4_K_M.gguf -c 512 -np 2",
        f"services:\n  Chat-Q4_K_M:\n    image: {IMAGE}\n    volumes: [./models:/app/m]\n    environment:\n"
        "      {LLAMA_ARG_MODEL: m/Chat-Q4_K_M.gguf, LLAMA_ARG_CTX_SIZE: 512, LLAMA_ARG_N_PARALLEL: 2}",
        "[Service]\nEnvironment=LLAMA_ARG_N_PARALLEL=2\nExecStart=/opt/llama-server --model FILE --ctx-size 512",
        swap(**{"Chat-Q4_K_M": "llama-server -m FILE -c 512 -np 2"}),
    ],
    ids=["script", "variables", "docker", "compose", "systemd", "llama-swap"],
)
def test_a_command_means_the_same_wherever_it_stands(check, imported, gguf, text):
    text = text.replace("FILE", str(gguf))
    result = check(text)
    assert (result.json["verdict"], result.json["context"]) == ("fits", 256), result.advice
    entry = imported(text)[0]["Chat-Q4_K_M"]
    assert (entry["model"], entry["engine"], "env" in entry) == (str(gguf), "llama.cpp", False)
    assert sorted(word for word in entry["args"] if word.isdigit()) == ["2", "512"]


@pytest.mark.parametrize(
    ("typed", "meant"), [("-fa -c 512", "-fa on -c 512"), ("--ngl 9", "-ngl 9"), ("--ctx-size=512", "--ctx-size 512")]
)
def test_what_llama_server_would_refuse_is_corrected(check, gguf, typed, meant):
    result = check(f"llama-server -m {gguf} {typed}").json
    assert (result["verdict"], result["corrected_verdict"]) == ("no", "fits")
    assert " ".join(result["argv"]).endswith(f"{gguf} {meant}")


@pytest.mark.parametrize(
    ("named", "quant"),
    [
        (REPO, "Q8_0"),
        (f"{REPO}:q4_k_xl", "UD-Q4_K_XL"),
        (f"{REPO}:F16", "BF16"),
        (f"{REPO} -hff Model-F16.gguf", "F16"),
    ],
)
def test_a_repo_becomes_the_build_that_llama_cpp_would_take(imported, hub, tmp_path, named, quant):
    for each in ("BF16", "F16", "Q8_0", "UD-Q4_K_XL"):
        gguf_files.write_model(tmp_path / "upload" / f"Model-{each}.gguf")
    hub.publish(REPO, tmp_path / "upload")
    models, advice = imported(f"llama-server -hf {named} -a chat,gpt")
    assert (models["chat"]["model"], models["chat"]["aliases"]) == (f"{REPO}:{quant}", ["gpt"])
    assert ("takes the first" in advice) == (quant == "BF16")


def test_with_no_hub_a_missing_quant_is_not_made_up(imported, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    models, advice = imported(f"llama-server -hf {REPO}")
    assert (models["Model-GGUF"]["model"], "names no quant" in advice) == (REPO, True)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("llama-server -m FILE -fmoe", "a fork"),
        ("llama-server -m FILE -dev Vulkan0", "for Vulkan"),
        ("llama-server -m FILE --rpc box:50052", "--rpc"),
        ("llama-server -m FILE -ngl 9,9", "a whole number"),
        ("llama-server --fim-qwen-7b-default", "--fim-qwen-7b-default"),
    ],
)
def test_what_cannot_be_planned_stays_a_command(check, imported, gguf, command, reason):
    command = command.replace("FILE", str(gguf))
    models, advice = imported(swap(kept=command))
    assert models["kept"]["command"][:-2] == command.split() and "model" not in models["kept"]
    assert reason in advice and reason in check(command).advice


def test_a_key_is_not_imported_and_closes_the_address(imported, gguf):
    models, advice = imported(f"llama-server -m {gguf} --host 0.0.0.0 --api-key-file keys --api-key hunter22")
    assert models["Chat-Q4_K_M"].keys() == {"model", "engine", "port"}
    assert "--api-key-file" in advice and "hunter22" not in advice


def test_a_projector_that_the_command_left_out_stays_out(imported, gguf):
    gguf_files.write_projector(gguf.parent / "mmproj-F16.gguf")
    assert imported(f"llama-server -m {gguf}")[0]["Chat-Q4_K_M"]["text_only"] is True


def test_a_routers_presets_become_entries(imported, gguf):
    Path("models.ini").write_text(f"[*]\nc = 256\nmmap = false\n[a]\nmodel = {gguf}\n[b]\nm = {gguf}\nc = 512\nodd = 1")
    models, advice = imported("llama-server --models-preset models.ini -ngl 9")
    assert models["a"]["args"] == ["--ctx-size", "256", "--no-mmap", "-ngl", "9"]
    assert models["b"]["args"][:2] == ["--ctx-size", "512"] and "`odd`" in advice


def test_a_recipes_revision_is_named_and_is_no_flag(imported, gguf):
    recipe = f"recipe_version: '2'\nmodel: {gguf}\nmodel_revision: abc\ncommand: llama-server -m {{model}} -ts 1,1"
    models, advice = imported(recipe)
    assert (models["launch"]["args"], "nodes" in models["launch"], "@abc" in advice) == (["-ts", "1,1"], False, True)


def test_a_flag_with_its_words_in_another_order_is_recognised(check, gguf):
    assert "Did you mean --model-draft?" in check(f"llama-server -m {gguf} --draft-model {gguf}").advice


@pytest.mark.parametrize("start", ["cd models; llama-server", f"docker run -v ./models:/m -w /m {IMAGE}"])
def test_each_path_in_a_flag_is_carried_from_where_the_command_ran(check, imported, gguf, start):
    text, folder = f"{start} -m {gguf.name} --lora a,{gguf.name} --lora-scaled b:0.5 --slot-save-path s", gguf.parent
    paths = [f"{folder}/a,{gguf}", f"{folder}/b:0.5", f"{folder}/s"]
    assert imported(text)[0]["Chat-Q4_K_M"]["args"][1::2] == paths
    assert f"--lora names {folder}/a, which" in check(text).advice


def test_what_is_unknown_or_uncounted_is_a_warning(check, gguf):
    result = check(f"LLAMA_ARG_N_GPU_LAYERS=$(cat n) llama-server -m {gguf} -hfd org/draft")
    assert result.code == 0
    assert "$(cat n), in the command" in result.advice and "--hf-repo-draft, whose download" in result.advice


def test_a_container_gets_each_adapter_of_an_imported_list(cli, imported, gguf, tmp_path):
    adapters = [gguf_files.write_model(tmp_path / name / "lora.gguf") for name in "ab"]
    imported(f"docker run -v .:/m {IMAGE} -m /m/models/{gguf.name} -a chat --lora /m/a/lora.gguf,/m/b/lora.gguf")
    script = cli("emit", "docker", "chat", "--hardware", "dgx-spark").out
    assert all(f"source={each}," in script for each in adapters)


def test_a_windows_command_is_declined_and_not_mangled(imported, gguf):
    models, advice = imported(swap(here=f"llama-server -m {gguf}", there=r"C:\bin\llama-server.exe -m F:\a.gguf"))
    assert (list(models), "for Windows" in advice) == (["here"], True)
