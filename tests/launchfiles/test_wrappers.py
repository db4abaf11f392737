"""What reaches an engine through wrappers, containers and included files, and what is said where nothing does."""

from pathlib import Path

import pytest

from sparkserve.launchfiles.shell import unknowns
from support.launch_files import advice_of, read, words_of


@pytest.mark.parametrize(
    ("before", "env"),
    [
        ("systemd-run --scope -p CPUQuota=50% -E A=1 --setenv=B=2", {"A": "1", "B": "2"}),
        ("ssh -o BatchMode=yes box A=1", {"A": "1"}),
        ("srun --export=ALL,A=1,B=2 --comment x=y", {"A": "1", "B": "2"}),
        ("sudo -H A=1", {"A": "1"}),
        ("B=2 env -i A=1", {"A": "1"}),
        ("B=2 env -u B A=1", {"A": "1"}),
        ("A=1 APPTAINERENV_B=2 apptainer exec --nv --env C=3,D=4,5 x.sif", {"A": "1", "B": "2", "C": "3", "D": "4,5"}),
        ("A=1 SINGULARITYENV_B=2 singularity exec -e x.sif", {"B": "2"}),
        ("python3", {}),
    ],
)
def test_only_variables_reach_the_engine_as_variables(before, env):
    (launch,) = read(f"{before} /opt/bin/vllm serve m")
    assert (words_of(launch), launch.call.env, advice_of(launch)) == (["m"], env, "")


def test_apptainer_has_an_image_and_mounts():
    (launch,) = read("apptainer run --nv -B /same,/a:/b:ro docker://vllm/vllm-openai:v0.25.1 /b/m --seed 1")
    assert (launch.call.container.image, words_of(launch)) == ("vllm/vllm-openai:v0.25.1", ["/b/m", "--seed", "1"])
    assert launch.call.on_host("/b/m") == "/a/m"


def test_import_says_that_an_image_file_is_left_out(cli):
    Path("job").write_text("apptainer exec engine.sif vllm serve a/b")
    assert "Not imported: its container" in cli("import", "job", "--json").advice


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("for n in 1 2 1; do MAX_JOBS=$n vllm serve m; done", 2),
        ("for tag in a b; do docker run vllm/vllm-openai:$tag m; done", 2),
        ("vllm serve m\nvllm serve m", 1),
    ],
)
def test_launches_differ_by_their_variables_and_images_too(text, count):
    assert len(read(text)) == count


@pytest.mark.parametrize(("outside", "name"), [("", "PATH"), ("docker exec box", "LD_LIBRARY_PATH")])
def test_a_search_path_is_not_taken_to_be_empty(outside, name):
    (launch,) = read(f"{outside} bash -c 'export {name}=/mine:${{{name}:-}}; vllm serve m'")
    assert unknowns.show(launch.call.env[name]) == f"/mine:${name}"


def test_a_substitution_that_only_passes_a_value_on_keeps_the_rest():
    (launch,) = read('N=$(nproc)\nflags() { echo --seed "$N" --port 1; }\nvllm serve m $(flags)')
    assert words_of(launch) == ["m", "--seed", "$(nproc)", "--port", "1"]


def test_a_backslash_at_the_end_of_a_comment():
    (launch,) = read("vllm serve m # the small one \\\n  --seed 1")
    assert words_of(launch) == ["m", "--seed", "1"] and "Line 1 has its backslash inside a comment" in advice_of(launch)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("docker compose -f gpu.yaml up -d", "so give gpu.yaml instead"),
        ("[Service]\nExecStart=/usr/bin/docker-compose up", "so give the Compose file instead"),
        ("python3 mine.py serve m --max-model-len 9", "starts mine.py, and Python is not read"),
        ('exec vllm serve "$@"', "may come from the script's arguments"),
        ('M=\n. ./gone.conf\nvllm serve --model "$M"', "reads ./gone.conf, which is not here"),
        ("include: [gone.yaml]", "gone.yaml is not here"),
        ("include: [{path: [a.yaml, b.yaml]}]", "merges several files"),
        ("include: [launch]", "nests more than"),
    ],
)
def test_a_refusal_says_where_the_launch_is(cli, text, reason):
    Path("launch").write_text(text)
    for words in (("check", "--hardware", "h100"), ("import",)):
        result = cli(*words, "launch", "--json")
        assert result.code == 2 and reason in result.advice


def test_an_included_compose_file_has_its_own_folder_and_variables():
    Path("part").mkdir()
    Path(".env").write_text("SEED=1")
    Path("part/.env").write_text("SEED=2\nPORT=3")
    service = "{image: vllm/vllm-openai, volumes: ['./w:/w'], command: '/w --seed $SEED --port $PORT $MORE'}"
    Path("part/chat.yaml").write_text(f"services:\n  chat: {service}")
    (launch,) = read("include:\n  - part/chat.yaml", "compose.yaml")
    assert words_of(launch)[:5] == ["/w", "--seed", "1", "--port", "3"]
    assert launch.call.on_host("/w") == str(Path.cwd() / "part/w") and "line 2 of chat.yaml" in advice_of(launch)


def test_a_units_drop_ins_are_applied_in_order():
    Path("llm.service.d").mkdir()
    Path("llm.service.d/20-late.conf").write_text("[Service]\nEnvironment=B=3\n")
    Path("llm.service.d/10-early.conf").write_text("[Service]\nEnvironment=B=2\nExecStart=\nExecStart=vllm serve new\n")
    (launch,) = read("[Service]\nEnvironment=A=1 B=1\nExecStart=vllm serve old\n", "llm.service")
    assert (words_of(launch), launch.call.env) == (["new"], {"A": "1", "B": "3"})
    assert str(launch.call.place) == "line 4 of 10-early.conf"


def test_an_override_file_that_compose_would_merge_is_named():
    text = "services:\n  llm:\n    image: vllm/vllm-openai\n    command: a/b\n"
    Path("compose.override.yml").write_text("services:\n  llm:\n    command: c/d\n")
    assert "warning: Line 1 and the rest are read without compose.override.yml" in advice_of(
        *read(text, "compose.yaml")
    )
    assert advice_of(*read(text, "other.yaml")) == ""
