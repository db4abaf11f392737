"""Dockerfiles, alone and behind a Compose service."""

from pathlib import Path

import pytest

from support.launch_files import advice_of, read, words_of

OWN = "FROM vllm/vllm-openai:v0.25.1\n"
PLAIN = "FROM python:3.12\n"


@pytest.mark.parametrize(
    "text",
    [
        OWN + 'CMD ["a/b", "--seed", "1"]',
        OWN + 'ENTRYPOINT []\nCMD ["vllm", "serve", \\\n  # why\n\n  "a/b", "--seed", "1"]',
        OWN + 'ENTRYPOINT ["vllm", "serve", "a/b"]\nCMD ["--seed", "1"]',
        OWN + 'CMD ["--seed", "2"]\nENTRYPOINT exec vllm serve a/b --seed 1',
        PLAIN + "ENV M=a/b \\\n  N='1'\nCMD vllm serve $M \\\n  --seed ${N}",
        PLAIN + 'ENV M a/b\nCMD ["sh", "-c", "vllm serve $M --seed ${N:-1}"]',
        "ARG M=a/b\n" + PLAIN + 'ARG M\nARG N=1\nENV FLAGS="$M --seed $N"\nCMD vllm serve $FLAGS',
        "ARG TAG=v0.25.1\nfrom --platform=linux/arm64 vllm/vllm-openai:${TAG} as one\nenv N=1\n"
        'FROM alpine\nCMD ["true"]\nFROM one\nentrypoint vllm serve a/b --seed $N',
        'FROM python:3.12 AS one\nCMD ["--seed", "2"]\nFROM one\nENTRYPOINT ["vllm", "serve", "a/b", "--seed", "1"]',
        PLAIN + 'COPY <<"END" /go.sh\n#!/bin/sh\nvllm serve a/b "$@"\nEND\nCMD ["/go.sh", "--seed", "1"]',
        PLAIN + "RUN echo 'vllm serve a/b --seed 1' > /go.sh && chmod +x /go.sh\nCMD /go.sh",
        PLAIN + "CMD vllm serve a/b --seed 1\nRUN <<END\nCMD other\nEND",
        "# escape=`\n" + PLAIN + "CMD vllm serve a/b `\n  --seed 1",
        "Build this:\n```dockerfile\n" + PLAIN + "CMD vllm serve a/b --seed 1\n```",
    ],
)
def test_the_command_that_the_container_runs(text):
    (launch,) = read(text, "Dockerfile")
    assert words_of(launch) == ["a/b", "--seed", "1"]
    assert "warning" not in advice_of(launch)


def test_an_argument_is_gone_when_the_container_runs():
    (launch,) = read(PLAIN + "ARG N=2\nCMD vllm serve a/b --seed ${N:-1}", "Dockerfile")
    assert words_of(launch)[-1] == "1"


def test_no_shell_expands_a_list():
    (launch,) = read(OWN + 'ENV M=a/b\nCMD ["$M"]', "Dockerfile")
    assert "error: Line 3 has $M in a list, where no shell expands it" in advice_of(launch)
    assert words_of(launch) == ["a/b"]


def test_a_list_in_single_quotes_is_damage():
    (launch,) = read(OWN + "CMD ['a/b', '--seed', '1']", "Dockerfile")
    assert "error: Line 2 is not a JSON list" in advice_of(launch)
    assert words_of(launch) == ["a/b", "--seed", "1"]


def test_a_whole_command_after_the_base_images_entrypoint_is_damage():
    (launch,) = read(OWN + "CMD vllm serve a/b", "Dockerfile")
    assert "error: Line 2 starts a command of its own" in advice_of(launch)


def test_a_copied_script_is_followed():
    Path("launch.sh").write_text("#!/bin/sh\nexec vllm serve $M\n")
    (launch,) = read(PLAIN + 'WORKDIR /app\nENV M=a/b\nCOPY launch.sh run\nCMD ["./run"]', "Dockerfile")
    assert (words_of(launch), advice_of(launch)) == (["a/b"], "")


def test_an_installed_release_is_the_one_that_is_judged():
    (launch,) = read(PLAIN + 'RUN pip install "vllm[audio]==0.25.1"\nCMD vllm serve a/b', "Dockerfile")
    assert (launch.call.container.image, launch.call.container.version) == (None, "0.25.1")


@pytest.mark.parametrize(
    ("more", "words"), [("", ["c/d", "--seed", "1"]), ("command: --seed 2", ["c/d", "--seed", "2"])]
)
def test_a_compose_service_runs_what_it_builds(more, words):
    Path("app").mkdir()
    entrypoint = """ENTRYPOINT ["sh", "-c", "vllm serve $M \\"$@\\"", "sh"]"""
    Path("app/Dockerfile").write_text(f'{PLAIN}ARG M=a/b\nENV M=$M\n{entrypoint}\nCMD ["--seed", "1"]')
    (launch,) = read(f"services:\n  llm:\n    build: {{context: app, args: [M=c/d]}}\n    {more}", "compose.yaml")
    assert words_of(launch) == words


def test_a_dockerfile_with_no_command_says_so(cli):
    Path("Dockerfile").write_text(OWN + "RUN vllm serve a/b --help\n")
    assert "has no CMD or ENTRYPOINT" in cli("check", "Dockerfile", "--json").advice
