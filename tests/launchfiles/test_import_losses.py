"""`import` opens no server to more machines than its file did, and names what it leaves out."""

import tomllib
from pathlib import Path

import pytest

IMAGE = "vllm/vllm-openai:v0.25.1"
OPEN = "a/b --host 0.0.0.0"
SERVICE = f"services:\n  b:\n    image: {IMAGE}\n    command: {OPEN}\n"
PUBLISHED = SERVICE + "    ports: ['8000:8000']\n"
POD = f"apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - image: {IMAGE}\n    args: [a/b, --host, 0.0.0.0]\n"
SWAP = f"models:\n  b:\n    cmd: vllm serve {OPEN} --port 9000\n"
UNIT = f"[Service]\nExecStart=vllm serve {OPEN}\n"


@pytest.fixture
def imported(cli):
    def run(text):
        Path("file").write_text(text)
        result = cli("import", "file", "--json")
        assert result.code == 0, result.advice
        return tomllib.loads(Path("sparkserve.toml").read_text())["models"]["b"], result

    return run


@pytest.mark.parametrize(
    "text",
    [
        SERVICE,
        SERVICE + "    ports: ['127.0.0.1:8000:8000']",
        SERVICE + "    ports: [{host_ip: '::1', published: 8000, target: 8000}]",
        SERVICE + "    ports: ['${ADDRESS}:8000:8000']",
        SERVICE + "    ports: ['9090:9090']",
        PUBLISHED + "    networks: [back]\nnetworks: {back: {internal: true}}",
        PUBLISHED + "    environment: [VLLM_API_KEY]",
        PUBLISHED + "    env_file: not-here.env",
        f"docker run {IMAGE} {OPEN}",
        f"docker run -p 127.0.0.1:9000:8000 {IMAGE} {OPEN}",
        f"docker run -p 8000:8000 {IMAGE} a/b --host 127.0.0.1",
        f"docker run -p 8000:8000 -e VLLM_API_KEY {IMAGE} {OPEN}",
        f"docker exec box vllm serve {OPEN}",
        f"FROM {IMAGE}\nEXPOSE 8000\nENTRYPOINT vllm serve {OPEN}",
        POD,
        SWAP + "apiKeys: [hush-hush]",
        UNIT + "IPAddressDeny=any",
        f"[Container]\nImage={IMAGE}\nExec={OPEN}\nPublishPort=8000:8000\nSecret=VLLM_API_KEY,type=env",
        f"[Container]\nImage={IMAGE}\nExec={OPEN}\nPublishPort=8000:8000\nPodmanArgs=-e VLLM_API_KEY",
        UNIT + "EnvironmentFile=/not/here",
        f"vllm serve {OPEN} --api-key hush-hush",
        f"sglang serve --model-path {OPEN} --api-key $KEY",
        f"vllm serve {OPEN} ${{API_KEY:+--api-key $API_KEY}}",
        f"vllm serve {OPEN} $(cat flags)",
        f"sparkserve up {OPEN} -- --api-key hush-hush",
        f"SPARKSERVE_API_KEY=hush-hush sparkserve up {OPEN}",
    ],
)
def test_a_private_or_keyed_server_stays_on_this_machine(imported, text):
    entry, result = imported(text)
    assert "host" not in entry
    assert "hush" not in result.advice


@pytest.mark.parametrize(
    ("text", "host"),
    [
        (PUBLISHED, "0.0.0.0"),
        (SERVICE + "    network_mode: host", "0.0.0.0"),
        (f"docker run --net=host {IMAGE} {OPEN}", "0.0.0.0"),
        (f"docker run -p 10.0.0.5:9000:8000 -e HF_TOKEN {IMAGE} a/b", "10.0.0.5"),
        (UNIT, "0.0.0.0"),
        (f"sparkserve up {OPEN}", "0.0.0.0"),
    ],
)
def test_an_open_server_keeps_its_address(imported, text, host):
    assert imported(text)[0]["host"] == host


def test_a_private_server_does_not_take_an_open_default(imported):
    Path("sparkserve.toml").write_text('version = 1\n[defaults]\nhost = "0.0.0.0"\n')
    assert imported(SERVICE)[0]["host"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        (f"docker run --gpus device=1 {IMAGE} a/b", "1"),
        (f"""docker run --gpus '"device=2,3"' -e CUDA_VISIBLE_DEVICES=1 {IMAGE} a/b""", "3"),
        (f"podman run --device nvidia.com/gpu=2 {IMAGE} a/b", "2"),
        (f"docker run --runtime nvidia -e NVIDIA_VISIBLE_DEVICES=1,2 {IMAGE} a/b", "1,2"),
        (SERVICE + "    deploy: {resources: {reservations: {devices: [{device_ids: ['0', '3']}]}}}", "0,3"),
    ],
)
def test_a_containers_choice_of_gpus_is_kept(imported, text, gpus):
    assert imported(text)[0]["env"] == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": gpus}


@pytest.mark.parametrize(
    ("text", "loss"),
    [
        (f"docker run --gpus 2 {IMAGE} a/b", "--gpus 2"),
        (f"docker run -v /data/hub:/root/.cache/huggingface {IMAGE} a/b", "the mount of /data/hub"),
        ("ssh far numactl -N 0 vllm serve a/b", "the wrappers ssh, numactl"),
        (SERVICE + "    restart: always\n    deploy: {replicas: 2}", "the settings `restart`, `deploy.replicas`"),
        (POD + "    resources: {}\n  nodeSelector: {}", "the settings `resources`, `nodeSelector`"),
        (POD + "  - {name: proxy, image: nginx}\n---\napiVersion: v1\nkind: Service", "proxy; the object Service"),
        (UNIT + "User=llm\nExecStartPre=/bin/true", "the settings `User`, `ExecStartPre`"),
        (f'FROM {IMAGE}\nRUN pip install x\nCMD ["a/b"]', "the Dockerfile's RUN"),
        (f"docker run {IMAGE} /baked/in/b", "the folder /baked/in/b, which is inside the container"),
        ("sparkserve up a/b --context $(pick)", "--context, which is not known"),
    ],
)
def test_what_is_left_out_is_named(imported, text, loss):
    assert loss in imported(text)[1].advice


def test_the_release_that_a_dockerfile_installs_is_kept(imported):
    entry, _ = imported("FROM python:3.12\nRUN pip install vllm==0.25.1\nCMD vllm serve a/b")
    assert entry["engine_version"] == "0.25.1"


def test_a_loss_is_named_once_for_all_its_models(imported):
    entry = "{cmd: 'vllm serve a/b --port ${PORT}', metadata: {}%s}"
    text = f"apiKeys: [hush-hush]\nmodels:\n  b: {entry % ''}\n  c: {entry % ', name: C, unlisted: true'}"
    assert [finding["message"] for finding in imported(text)[1].json["findings"]] == [
        "The API key of b, c was not imported, so only this machine is served.",
        "Not imported: the setting `metadata`.",
        "Not imported for c: the settings `name`, `unlisted`.",
    ]


def test_curly_quotes_are_no_part_of_a_llama_swap_name(imported):
    command = "vllm serve a/b --served-model-name \u201cmy model\u201d"
    entry, result = imported(f"models:\n  \u201cb\u201d:\n    aliases: [\u2018gpt\u2019]\n    cmd: {command}\n")
    assert (entry["aliases"], entry["args"]) == (["gpt"], ["--served-model-name", "my model"])
    assert "curly quotes" in result.advice
