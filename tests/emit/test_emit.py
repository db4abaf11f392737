"""What each target says, and where it is written."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from unittest.mock import ANY

import jsonschema
import pytest
import yaml

from support import awkward, consumers
from support.engines import free_port, is_alive, wait_for

SPARK = ("--hardware", "dgx-spark")
SCHEMA = Path(__file__).parents[3] / "shared/cases/llama-swap.schema.json"
TARGETS = ["shell", "llama-swap", "systemd", "docker", "podman", "compose"]


@pytest.fixture
def two_models(model, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_CONTAINER_TOOL", "docker")
    Path("sparkserve.toml").write_text(
        f'[defaults]\nhardware = "dgx-spark"\n'
        f'[models.small]\nmodel = "{model("dense-8b")}"\nttl = 600\naliases = ["fast"]\n'
        f'[models.big]\nmodel = "{model("dense-105b-nvfp4")}"\nimage = "vllm/vllm-openai:v0.25.1"\n'
    )


@pytest.fixture
def cached_repo(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return consumers.cached_repo(tmp_path / "hub")


def run_line(cli, *words):
    """The words of the docker or podman command, read from an emitted script."""
    result = cli("emit", *words)
    assert result.code == 0, result.err
    return shlex.split(result.out.partition("\nexec ")[2].replace("\\\n", " "))


@pytest.mark.parametrize("target", TARGETS)
def test_the_same_input_gives_the_same_bytes_pinned_to_a_commit(cli, cached_repo, monkeypatch, target):
    first = cli("emit", target, "acme/tiny", *SPARK)
    monkeypatch.setenv("MAX_JOBS", "64")
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    assert (first.code, first.out) == (0, cli("emit", target, "acme/tiny", *SPARK).out)
    assert f"snapshots/{consumers.COMMIT}" in first.out
    assert "# memory_fraction 0." in first.out


def test_llama_swap_entries(cli, two_models):
    text = cli("emit", "llama-swap").out
    config = yaml.safe_load(text)
    small, big = config["models"]["small"], config["models"]["big"]
    assert config.keys() == {"healthCheckTimeout", "models"}
    assert config["healthCheckTimeout"] > 2 * 520  # what a model of this size was seen to take on a Spark
    usual = {"cmd", "proxy", "useModelName", "unloadTimeout", "concurrencyLimit"}
    assert (small.keys(), big.keys()) == (usual | {"env", "ttl", "aliases"}, usual | {"cmdStop"})
    assert (small["proxy"], small["ttl"], small["aliases"]) == ("http://127.0.0.1:${PORT}", 600, ["fast"])
    argv, env = consumers.llama_swap(text, "small", 5801)
    assert argv[0].startswith("/") and argv[argv.index("--port") + 1] == "5801"
    assert small["concurrencyLimit"] > 2 * int(argv[argv.index("--max-num-seqs") + 1])
    assert "/usr/local/cuda/bin" in env["PATH"].split(":")
    argv = consumers.llama_swap(text, "big")[0]
    assert "--rm" in argv and "127.0.0.1:5800:8000" in argv
    assert big["cmdStop"].endswith(f" stop {argv[argv.index('--name') + 1]}")
    assert big["unloadTimeout"] > int(argv[argv.index("--stop-timeout") + 1])


def test_llama_swap_groups_what_runs_together(cli, two_models):
    config = yaml.safe_load(cli("emit", "llama-swap", "--together").out)
    assert config.keys() == {"healthCheckTimeout", "models", "groups", "hooks"}
    assert config["groups"] == {"sparkserve": {"swap": False, "exclusive": True, "members": ["small", "big"]}}


@pytest.mark.full
@pytest.mark.skipif(not SCHEMA.exists(), reason="needs a copy of llama-swap's schema")
def test_llama_swaps_schema_accepts_it_and_knows_every_key(cli, two_models):
    schema, config = json.loads(SCHEMA.read_text()), yaml.safe_load(cli("emit", "llama-swap", "--together").out)
    schema["additionalProperties"] = False
    schema["properties"]["models"]["additionalProperties"]["additionalProperties"] = False
    schema["definitions"]["groupsConfig"]["additionalProperties"]["additionalProperties"] = False
    assert config["groups"]
    jsonschema.validate(config, schema)


def test_a_port_for_the_engine_itself_is_where_llama_swap_looks(cli, model):
    text = cli("emit", "llama-swap", model(), *SPARK, "--", "--port", "9100").out
    assert yaml.safe_load(text)["models"]["tiny"]["proxy"] == "http://127.0.0.1:9100"
    assert consumers.llama_swap(text)[0].count("--port") == 1


def test_install_puts_units_in_place_and_says_how_to_enable_them(cli, two_models, tmp_path):
    result = cli("emit", "systemd", "--install")
    small, big = ((tmp_path / f"home/config/systemd/user/sparkserve-{n}.service").read_text() for n in ("small", "big"))
    assert "systemctl --user enable --now sparkserve-small.service\n" in result.out
    assert "loginctl enable-linger" in result.out
    assert {"Conflicts=sparkserve-big.service", "KillMode=control-group", "StartLimitBurst=3"} <= set(small.split("\n"))
    assert "docker stop sparkserve-big" in big and "ExecStop" not in small
    assert "User=" not in small and "\nUser=" in cli("emit", "systemd", "small", "--system").out


@pytest.mark.parametrize(
    ("image", "start"),
    [
        ("vllm/vllm-openai:v0.25.1", ["vllm/vllm-openai:v0.25.1"]),
        ("nvcr.io/nvidia/vllm:26.05-py3", ["nvcr.io/nvidia/vllm:26.05-py3", "vllm", "serve"]),
        (
            "lmsysorg/sglang:v0.5.23",
            ["lmsysorg/sglang:v0.5.23", "python3", "-c", ANY, "-m", "sglang.launch_server", "--model-path"],
        ),
        ("vllm-node", ["--entrypoint", "vllm", "vllm-node", "serve"]),
    ],
)
def test_each_family_of_images_is_started_its_own_way(cli, model, image, start):
    argv = run_line(cli, "docker", model(), *SPARK, "--image", image)
    assert argv[: argv.index(str(model()))][-len(start) :] == start


def test_a_container_is_closed_to_the_network_and_cannot_write_the_model(cli, cached_repo):
    argv = run_line(cli, "docker", "acme/tiny", *SPARK, "--", "--host", "127.0.0.1", "--port", "9100")
    command, env, mounts = consumers.container(argv, {"HF_TOKEN": "passed"})
    assert mounts == {str(cached_repo): str(cached_repo)}
    assert argv[argv.index("-p") + 1] == "127.0.0.1:9100:9100"
    assert [command[i + 1] for i, word in enumerate(command) if word == "--host"] == ["0.0.0.0"]
    assert (env["HF_TOKEN"], argv[argv.index("--gpus") + 1]) == ("passed", "all")
    assert argv[argv.index("-v") + 1].endswith(":/root/.cache")


def test_whatever_the_engine_will_open_is_mounted(cli, model, tmp_path):
    folder, template = tmp_path / "linked", tmp_path / "chat.jinja"
    folder.mkdir()
    template.write_text("")
    for file in model().iterdir():
        (folder / file.name).symlink_to(file)
    argv = run_line(cli, "docker", folder, *SPARK, "--", "--chat-template", template, "--root-path", "/tmp")
    assert consumers.container(argv, {})[2].keys() == set(map(str, [folder, template, *model().iterdir()]))
    assert cli("emit", "docker", folder, *SPARK, "--", "--chat-template", "chat.jinja").code == 2


def test_podman_gets_a_full_image_name_and_its_own_way_to_the_gpu(cli, model):
    assert {"podman", "docker.io/vllm/vllm-openai:v0.34.0", "nvidia.com/gpu=all"} <= {
        *run_line(cli, "podman", model(), *SPARK)
    }


def test_the_images_release_decides_the_flags(cli, model):
    def planned(*words):
        return cli("emit", "docker", model("dense-105b-nvfp4"), *SPARK, "--json", *words)

    old, new = planned("--image", "vllm/vllm-openai:v0.20.2"), planned("--engine-version", "0.35.0")
    assert "VLLM_NVFP4_GEMM_BACKEND=marlin" in old.out and "VLLM_NVFP4_GEMM_BACKEND" not in new.out
    assert "vllm/vllm-openai:v0.35.0" in new.out
    assert "assumed-release" in planned("--image", "vllm/vllm-openai:latest").codes
    assert "holds release 0.20.2" in planned("--image", "vllm/vllm-openai:v0.20.2", "--engine-version", "0.35.0").advice


def test_models_that_do_not_fit_at_once_are_not_all_started_by_compose(cli, two_models):
    alone, together = (yaml.safe_load(cli("emit", "compose", *more).out)["services"] for more in ((), ["--together"]))
    assert all(service["profiles"] for service in alone.values())
    assert together["big"]["depends_on"] == {"small": {"condition": "service_healthy"}}
    assert [service["ports"] for service in together.values()] == [["127.0.0.1:8000:8000"], ["127.0.0.1:8001:8001"]]


@pytest.mark.parametrize("target", ["shell", "llama-swap"])
def test_guarded_output_serves_through_sparkserve_from_any_folder(
    cli, child_engine, children, tmp_path, monkeypatch, target
):
    launch, port = awkward.NO_MACROS, free_port()
    model, words = launch.words(tmp_path)
    assert (
        cli("emit", target, model, "--guard", "--engine-path", child_engine, "--port", port, "-o", "out", *words).code
        == 0
    )
    for name in ("HF_TOKEN", "VLLM_API_KEY"):
        monkeypatch.setenv(name, awkward.TOKEN)
    text = Path("out").read_text()
    argv = [tmp_path / "out"] if target == "shell" else consumers.llama_swap(text, port=port)[0]
    with subprocess.Popen(argv, cwd="/", stdout=subprocess.PIPE, text=True) as process:
        try:
            assert " is ready" in process.stdout.readline()
            assert cli("ps", "--json").json["servers"][0]["url"] == f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
    (child,) = children()
    launch.assert_arrived(model, child["argv"], child["env"])
    assert awkward.TOKEN not in text and not is_alive(child["pid"])


def test_guarded_output_is_pinned_too(cli, cached_repo):
    argv, env = consumers.systemd(cli("emit", "systemd", "acme/tiny", "--guard", *SPARK).out)
    assert argv[argv.index("up") + 1] == f"acme/tiny@{consumers.COMMIT}"
    assert env["HF_HUB_CACHE"] == str(cached_repo.parent)


def test_a_script_starts_models_in_turn_and_stops_them_all(cli, model, child_engine, children):
    ports = [free_port(), free_port()]
    entries = (f'[models.m{n}]\nmodel = "{model()}"\nport = {port}\n' for n, port in enumerate(ports))
    Path("sparkserve.toml").write_text("".join(entries))
    assert (
        cli("emit", "shell", "--together", "--engine-path", child_engine, "--hardware", "cpu", "-o", "all.sh").code == 0
    )
    assert subprocess.run(["./all.sh", "nothing"], capture_output=True).returncode == 2
    with subprocess.Popen(["./all.sh"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as script:
        try:
            wait_for(lambda: len(children()) == 2)
            assert consumers.is_healthy(ports[0])
        finally:
            script.terminate()
    assert not any(is_alive(child["pid"]) for child in children())


def test_writing_over_a_file_keeps_the_old_one(cli, model):
    Path("start.sh").write_text("mine")
    for _ in range(2):
        assert cli("emit", "shell", model(), *SPARK, "-o", "start.sh").code == 0
    assert [path.read_text() for path in Path().glob("start.sh.*")] == ["mine"]
    assert os.access("start.sh", os.X_OK)


def test_a_plan_that_does_not_fit_is_refused_unless_forced(cli, model):
    words = ("emit", "shell", model("dense-105b-nvfp4"), "--hardware", "rtx-4090", "-o", "start.sh", "--json")
    refused = cli(*words)
    assert (refused.code, refused.json["verdict"], Path("start.sh").exists()) == (3, "no", False)
    assert (cli(*words, "--force").code, Path("start.sh").exists()) == (0, True)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["sytemd", "M"], "Did you mean systemd?"),
        (["shell"], "No model was named"),
        (["shell", "M", "M"], "Two of the models answer to tiny"),
        (["shell", "M", "--merge", "x"], "only for the llama-swap target"),
        (["docker", "M", "--image=--privileged"], "not the name of an image"),
        (["compose", "M", "--guard"], "cannot be guarded"),
        (["llama-swap", "M", "--nodes", "2"], "several machines"),
        (["shell", "M", "--host", "a b"], "not an address"),
        (["shell", "M", "--env", "A B=1"], "neither NAME=VALUE"),
        (["llama-swap", "M", "--env", "http_proxy=x"], "in capitals"),
        (["shell", "M", "-o", "/dev/null"], "not an ordinary file"),
    ],
)
def test_bad_input(cli, model, words, advice):
    result = cli("emit", *(model() if word == "M" else word for word in words), *SPARK, "--json")
    assert result.code == 2 and advice in result.advice


@pytest.mark.parametrize(
    ("host", "is_open"),
    [("localhost", False), ("127.0.0.2", False), ("::1", False), ("::1:2", True), ("localhost2", True)],
)
def test_only_loopback_goes_without_a_warning(cli, model, host, is_open):
    result = cli("emit", "shell", model(), "--hardware", "h100", "--host", host, "--json")
    assert ("open-to-network" in result.codes) == is_open
