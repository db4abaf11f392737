"""`check` and `import` on each kind of launch file."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from support import commands
from support.launch_files import advice_of, read, words_of

FILES = {
    "compose-string": """
x-base: &base {image: "vllm/vllm-openai:${TAG:-v0.25.1}", volumes: ["FOLDER:/m:ro"]}
services:
  db: {image: postgres}
  chat:
    <<: *base
    environment: {MAX_JOBS: 02}
    command: >
      /m --max-model-len ${LENGTH:-4096}
""",
    "compose-shell": """
services:
  chat:
    image: mine
    environment: [MAX_JOBS=02, N=4096]
    entrypoint: [bash, -c]
    command:
      - |
        pip list
        exec vllm serve FOLDER \\
          --max-model-len $$N
""",
    "unit": """
[Service]
Environment="OPTIONS=--max-model-len 4096" MAX_JOBS=02 MODEL=FOLDER
ExecStart=/usr/bin/env vllm serve ${MODEL} \\
# why
  $OPTIONS
""",
    "quadlet": """
[Container]
Image=docker.io/vllm/vllm-openai:v0.25.1
Volume=FOLDER:/m
Environment=MAX_JOBS=02
Exec=/m --max-model-len 4096
""",
    "kubernetes": """
apiVersion: v1
kind: ConfigMap
metadata: {name: c}
data: {length: "4096"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  template:
    spec:
      volumes: [{name: v, hostPath: {path: FOLDER}}]
      containers:
        - {name: proxy, image: nginx}
        - name: engine
          image: lmsysorg/sglang:v0.5.9
          command: [python3, -m, sglang.launch_server]
          args: [--model-path, /m, --context-length=$(N)]
          volumeMounts: [{name: v, mountPath: /m}]
          env:
            - {name: MAX_JOBS, value: 02}
            - {name: N, valueFrom: {configMapKeyRef: {name: c, key: length}}}
""",
    "llama-swap-entry": "cmd: vllm serve FOLDER --port ${PORT} --max-model-len 4096\nenv: [MAX_JOBS=02]\n",
    "recipe": "model: FOLDER\nruntime: vllm\ndefaults: {max_model_len: 4096}\nenv: {MAX_JOBS: 02}\n",
    "fenced": "My file:\n```yaml\nchat:\n  cmd: vllm serve FOLDER --max-model-len 4096\n  env: [MAX_JOBS=02]\n```\n",
}


@pytest.fixture
def check(cli):
    def run(text, *words, name="launch"):
        Path(name).write_text(text)
        return cli("check", name, "--json", "--hardware", "h100", *words)

    return run


def entries():
    return tomllib.loads(Path("sparkserve.toml").read_text())["models"]


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_each_kind_is_told_by_its_content(cli, model, kind, newline, encoding):
    Path("launch").write_text(FILES[kind].replace("FOLDER", str(model("dense-8b"))), encoding, newline=newline)
    result = cli("check", "launch", "--json", "--hardware", "h100")
    assert (result.code, result.json["context"], result.json["env"]["MAX_JOBS"]) == (0, 4096, "02"), result.advice
    assert cli("import", "launch").code == 0
    (entry,) = entries().values()
    assert (entry["model"], entry["context"], entry["env"]["MAX_JOBS"]) == (str(model("dense-8b")), 4096, "02")


@pytest.mark.parametrize(
    ("text", "engine"), [("model: M\nmax_model_len: 4096", "vllm"), ("model-path: M\ncontext-length: 4096", "sglang")]
)
def test_an_engines_own_config(check, model, text, engine):
    result = check(text.replace("M", str(model("dense-8b"))) + "\ntrust-remote-code: false")
    assert (result.json["engine"], result.json["context"]) == (engine, 4096)
    assert "--trust-remote-code" not in result.flags


def test_import_takes_the_flags_of_the_config_that_a_script_names(cli):
    Path("c.yaml").write_text("model: a/b\nrevision: 0761412\nseed: 1\nhf-overrides: {a: 1, b: '2'}\napi-key: hush")
    Path("a.sh").write_text("vllm serve --config c.yaml --seed 2")
    assert cli("import", "a.sh").code == 0
    assert entries()["b"] == {
        "model": "a/b@0761412",
        "engine": "vllm",
        "args": ["--seed", "2", "--hf-overrides", '{"a":1,"b":"2"}'],
    }


@pytest.mark.parametrize("target", ["shell", "llama-swap", "systemd", "docker", "podman", "compose"])
@pytest.mark.parametrize("more", [(), ("--engine", "sglang"), ("--together",), ("--guard",)], ids=" ".join)
def test_check_reads_back_what_emit_wrote(cli, model, target, more):
    models = [model("dense-8b"), model("hybrid")][: 1 if "--engine" in more else 2]
    more = () if (target, more) == ("compose", ("--guard",)) else more  # Compose takes no --guard
    made = cli(
        "emit", target, *models, *more, "--hardware", "dgx-spark", "--json", "-o", "out/", "--", "--api-key", "hush"
    ).json
    found = []
    for file in made["files"]:
        result = cli("check", file["path"], "--json", "--hardware", "dgx-spark")
        assert result.code == 0, result.advice
        found += result.json.get("servers", [result.json])
    assert [(each["verdict"], each["context"]) for each in found] == [
        (each["verdict"], each["context"]) for each in made["models"]
    ]


def test_the_gateways_unit_points_to_its_plan(check):
    result = check("[Service]\nExecStart=/opt/bin/sparkserve serve --port 8000\n")
    assert result.code == 2 and "plan --serve" in result.advice


def test_each_server_is_judged_and_a_name_picks_one(cli, check, model):
    cmds = {
        "long": f"vllm serve {model()} --max-model-len 99M",
        "fine": f"vllm serve {model()}",
        "gone": "vllm serve ./gone",
        "other": "whisper-server",
    }
    text = json.dumps({"models": {name: {"cmd": cmd} for name, cmd in cmds.items()}})
    result = check(text)
    assert [(each["name"], each["verdict"]) for each in result.json["servers"]] == [("long", "no"), ("fine", "fits")]
    assert (result.code, result.json["verdict"]) == (3, "no")
    assert "gone was not judged" in result.advice and "found in other" in result.advice
    assert (check(text, "--name", "fine").code, "Did you mean fine?" in check(text, "--name", "fin").advice) == (
        0,
        True,
    )
    assert cli("import", "launch", "--name", "fine").code == 0 and list(entries()) == ["fine"]


@pytest.mark.parametrize(
    ("typed", "meant", "advice"),
    [
        ("--enable-prefix-caching true", "--enable-prefix-caching", "takes none"),
        ("--enable-prefix-caching=False", "--no-enable-prefix-caching", "takes none"),
        ("\\\n --seed 1 ...", "--seed 1", "Line 2 has a stray word '...'"),
        ("--max-num-seqs $(nproc) --seed 1", "--seed 1 --max-num-seqs 256", "sparkserve would choose"),
        ('--hf-overrides {"a": 1, "b": {"c": 2}} --seed 1', '--hf-overrides {"a": 1, "b": {"c": 2}} --seed 1', "JSON"),
        ('--hf-overrides "{"a":1}"', '--hf-overrides {"a":1}', "JSON"),
        ("--seed = 1 -max-num-seqs 2", "--seed 1 --max-num-seqs 2", "one dash"),
        ("--enforce-eager $EXTRA", "--enforce-eager", "EXTRA (line 1)"),
        ("--host <your address>", "--host <your address>", "placeholder"),
        ("--chat-template ./gone.jinja", "--chat-template ./gone.jinja", "not on this machine"),
    ],
)
def test_the_corrected_command_is_what_was_meant(check, model, typed, meant, advice):
    result = check(f"vllm serve {model()} {typed}")
    assert (" ".join(result.json["argv"][3:]), result.json["corrected_verdict"]) == (meant, "fits")
    assert advice in result.advice


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("|\n      M \\\n        --seed 1 \\\n      --port 2", "backslash"),
        (">\n      M --seed 1 # the usual\n      # --dtype half\n      --port 2", "comment"),
        ("[M, --seed 1, --port, 2]", "one word"),
        ("M --seed 1 --port 2 && sleep 1", "cuts the command off"),
        ("vllm serve M --seed 1 --port 2", "entrypoint is already"),
    ],
)
def test_mistakes_that_compose_invites(check, model, command, advice):
    result = check(f"services:\n  a:\n    image: vllm/vllm-openai\n    command: {command.replace('M', str(model()))}\n")
    assert result.json["argv"][3:] == ["--seed", "1", "--port", "2"] and advice in result.advice


def test_a_unit_with_a_lost_backslash():
    (launch,) = read("[Service]\nExecStart=/bin/vllm serve m \\\n  --port 1\n  --seed 2\nRestart=no\n")
    assert words_of(launch) == ["m", "--port", "1", "--seed", "2"] and "error: Line 3" in advice_of(launch)


def test_a_script_that_is_installed_elsewhere_is_read_from_beside_the_unit():
    unit = "[Service]\nExecStart=/opt/no/such/run.sh 1\n"
    assert read(unit, "a.service") == []
    Path("run.sh").write_text("vllm serve m --port $1")
    (launch,) = read(unit, "a.service")
    assert words_of(launch) == ["m", "--port", "1"] and "in its place" in advice_of(launch)


SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    "text",
    [
        "export PLAIN=S\nvllm serve M --api-key $PLAIN",
        "export KEY=S PASSWORD=S APIKEY=S\nvllm serve M",
        "HF_TOKEN=S\nexport OTHER=$HF_TOKEN\nvllm serve M",
        "export https_proxy=http://me:S@proxy:1\nvllm serve M",
        "export HEADERS='Authorization: Bearer S'\nvllm serve M",
        "sglang serve --model-path M --hf-token S --ssl-keyfile-password=S",
        'vllm serve M --model-loader-extra-config \'{"s3_secret_access_key": "S"}\'',
        "vllm serve M --model-loader-extra-config.api_key S",
        "vllm serve M --api_key S --apikey S",
        "vllm serve M --api-key S --served-model-name S",
        "vllm serve M\n--api-key S",
        "vllm serve M --port 1 S",
        "login S\nS\nvllm serve M --api-key $(echo S | rev) --seed $(curl -H 'Bearer S' x)",
        'K=S\n[ "$(date)" = "$K" ] && A=1\nvllm serve M --api-key $K --seed 1$A',
        "a:\n  cmd: vllm serve M\n  env: {HF_TOKEN: S}",
        "services:\n  a:\n    image: vllm/vllm-openai\n    environment: [X=S]\n    command: M --api-key ${K:-S}",
        "[Service]\nEnvironment=X=S\nExecStart=/bin/vllm serve M --api-key ${X}",
    ],
)
def test_a_secret_is_neither_printed_nor_written(cli, model, text):
    Path("launch").write_text(re.sub(r"\bS\b", SECRET, text).replace(" M", f" {model()}"))
    for words in (("check", "--hardware", "h100"), ("import",)):
        for result in (cli(*words, "launch"), cli(*words, "launch", "--json")):
            assert result.code in (0, 3) and SECRET not in result.out + result.err
    assert SECRET not in Path("sparkserve.toml").read_text()


def test_imports_at_the_same_time_lose_nothing():
    for seed in range(4):
        Path(f"{seed}.sh").write_text(f"vllm serve a/b --seed {seed}")
    processes = [commands.spawn("import", f"{seed}.sh") for seed in range(4)]
    assert [commands.finish(process).code for process in processes] == [0] * 4
    assert sorted(entry["args"][1] for entry in entries().values()) == ["0", "1", "2", "3"]


@pytest.mark.parametrize("value", ["2025-02-30", "0x_", "!!bool maybe", "9" * 5000, "{2025-01-01: a}"], ids=range(5))
def test_odd_yaml_is_only_text(cli, model, value):
    text = f"models:\n  other:\n    cmd: vllm serve a/b\n    description: {value}\n    ttl: {value}\n"
    Path("c.yaml").write_text(text)
    assert cli("import", "c.yaml").code == 0
    assert cli("emit", "llama-swap", model(), "--hardware", "h100", "--merge", "c.yaml").code == 0
    assert text in Path("c.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "9" * 5000, "too large"),
        ("a = 0x" + "f" * 5000, "too large"),
        ("a." * 2000 + "a = 1", "nests"),
        ("a = " + "[" * 99 + "]" * 99, "nests"),
    ],
    ids=range(4),
)
def test_odd_toml_gets_a_plain_error(cli, text, cause):
    Path("sparkserve.toml").write_text(text)
    result = cli("pin", "--json")
    assert result.code == 2 and cause in result.advice


@pytest.mark.parametrize(("place", "cause"), [("loop", "symbolic links"), ("~nobody9/x", "no user nobody9")])
@pytest.mark.parametrize("option", ["-o", "--merge"])
def test_odd_paths_get_a_plain_error(cli, model, option, place, cause):
    Path("loop").symlink_to("loop")
    result = cli("emit", "llama-swap", model(), "--hardware", "h100", "--json", option, place)
    assert result.code in (1, 2) and cause in result.advice


def test_output_to_a_full_disk_gets_a_plain_error():
    with Path("/dev/full").open("w") as full:
        result = commands.run("ps", "--json", stdout=full)
    assert result.code == 1 and result.err.count("No space left") == 1


@pytest.mark.parametrize(
    ("volume", "expected"), [("{}", "/w/small"), ("{driver_opts: {o: bind, device: /srv/all}}", "/srv/all/small")]
)
def test_a_volumes_name_is_no_path(cli, volume, expected):
    service = "{image: vllm/vllm-openai, volumes: ['w:/w'], command: /w/small}"
    Path("c.yaml").write_text(f"services:\n  chat: {service}\nvolumes:\n  w: {volume}\n")
    result = cli("import", "c.yaml", "--json")
    assert entries()["chat"]["model"] == expected
    assert ("the mount of w" in result.advice) == (volume == "{}")


def test_an_image_with_no_command_is_named(check):
    assert "gives me/my-sglang no command" in check("services:\n  chat: {image: me/my-sglang}\n").advice


def test_flags_in_the_place_of_a_program():
    (launch,) = read("containers:\n- {image: vllm/vllm-openai, command: [--model, a/b]}\n", "pod.yaml")
    assert words_of(launch) == ["--model", "a/b"] and "in the place of the program" in advice_of(launch)


def test_import_keeps_the_port_that_sglang_takes_by_default(cli):
    Path("a.sh").write_text("sglang serve --model-path a/b")
    assert cli("import", "a.sh").code == 0 and entries()["b"]["port"] == 30000


def test_a_compose_service_is_no_image():
    (launch,) = read("docker compose -f a.yaml -p b run --service-ports -e A=1 chat vllm serve a/b")
    assert (words_of(launch), launch.call.env, launch.call.container.image) == (["a/b"], {"A": "1"}, None)
    assert "Compose service chat" in advice_of(launch)


def test_popd_goes_back():
    (launch,) = read("cd /srv\npushd build\npushd /opt\npopd\npopd\nvllm serve $(pwd)/m")
    assert words_of(launch) == ["/srv/m"]


@pytest.mark.parametrize(
    "text",
    [
        'I ran\n"""\nCOMMAND\n"""\nand it hung.',
        'COMMAND\n\nThen I sent\n```\n{"model": "b", "messages": []}\n```\n',
        "3.\u542f\u52a8\uff1aCOMMAND\n",
        "(work) \u2b22 [me@box ~]$ COMMAND\n",
        "COMMAND\n=====\nACME Runtime 1.0 (built today)\n",
    ],
    ids=["triple quotes", "request", "wide colon", "symbol in a prompt", "banner"],
)
def test_what_stands_around_a_pasted_command(text):
    (launch,) = read(text.replace("COMMAND", "A=1 vllm serve a/b --seed 1"), "page.md")
    assert (words_of(launch), launch.call.env, advice_of(launch)) == (["a/b", "--seed", "1"], {"A": "1"}, "")
