"""What the reader of scripts assumes, sees through and mends."""

from pathlib import Path

import pytest

from sparkserve.core.errors import InputError
from support.launch_files import advice_of, read, words_of

MEANT = ["m", "--port", "1", "--seed", "2"]
LINE = "vllm serve m --port 1 --seed 2"


@pytest.mark.parametrize(
    "text",
    [
        f"sudo -E -u vllm nohup nice -n 5 {LINE} > log 2>&1 &",
        f"timeout 5h uv run --with x {LINE}",
        f"conda run -n e --no-capture-output {LINE} |& tee log",
        f"docker exec -it -u 0 box bash -lc 'cd /x && {LINE}'",
        f"docker exec -i box bash <<'END'\n{LINE}\nEND",
        f"cat <<END | bash\n{LINE}\nEND",
        f"docker compose exec box {LINE}",
        f"kubectl exec pod -- {LINE}",
        f"CID=$(docker run -d -eA=1 -p8000:8000 nvcr.io/nvidia/vllm:26.05-py3 {LINE})",
        f"tmux new-session -d -s x '{LINE}'",
        f"tmux new -d -s x {LINE}",
        "tmux send-keys -t x 'P=1' Enter\ntmux send-keys -t x 'vllm serve m --port $P --seed 2' C-m",
        f"screen -dmS x bash -c '{LINE}; exec bash'",
        f"ssh -t spark '{LINE}'",
        f"./launch-cluster.sh -t image --solo exec {LINE}",
        f"cat > run.sh <<'END'\n{LINE}\nEND\nchmod +x run.sh\n./run.sh",
        f"sudo tee /etc/systemd/system/x.service <<END\n[Service]\nExecStart=/bin/{LINE}\nEND",
        f'CMD="{LINE}"\necho "$CMD"\npkill -f "vllm serve"\neval "$CMD"',
        f"while true; do\n  {LINE}\n  sleep 5\ndone",
        f'main() {{ {LINE}; }}\n[[ "${{BASH_SOURCE[0]}}" == "$0" ]] && main',
        f"command -v vllm >/dev/null || {{ echo missing; exit 1; }}\n{LINE}",
        f"if pgrep -f vllm; then exit 0; fi\n{LINE}",
        f"source .venv/bin/activate && cd /srv && {LINE}",
        f"({LINE}) &\nwait",
        f"me@spark:~/x$ {LINE}\nINFO 01-01 it's up (really\n(APIServer pid=1) done",
        f"(venv) root@abc:/# {LINE}",
        "$ vllm serve m \\\n> --port 1 \\\n> --seed 2",
        f"i don't get it.\n{LINE}\nit doesn't start (see below)",
        f"and then run vllm serve with these flags\n{LINE}",
        f"command: >\n  {LINE.replace(' --', chr(10) + '  --')}",
        "image: vllm/vllm-openai\nargs: [m, --port, 1, --seed, 2]",
        f"my command (from the docs):\n{LINE}",
        f"```\n| a | (table |\n```\n```\n{LINE}\n```",
        f'{LINE}\n\nValueError: it\'s bad\n  File "x", line 1\n    raise X(\nthe 5" screen went black',
        f"I ran this: {LINE}",
        f"Start it with `{LINE}`, and wait.",
        f"It's easy:\n```sh\nP=1\n```\nThen:\n```python\nx = '\n```\n```bash\n{LINE.replace('1', '$P')}\n```\n",
        f"\u8fd0\u884c\uff1a\n{LINE}\n\nif it fails try again later",
        "vllm serve m \\\n  --port 1 \\\n  --seed 2 \\\n\necho done",
        "vllm serve m \\\n  --port 1 \\\n  --seed 2\n  # --enforce-eager \\\n",
        f"echo \u201cstarting\u201d \u2013now\n{LINE}",
    ],
)
def test_the_command_is_found_with_no_warning(text):
    (launch,) = read(text)
    assert words_of(launch) == MEANT
    assert "warning" not in advice_of(launch) and "error" not in advice_of(launch)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("vllm serve m \\\n --port 1\n --seed 2", 2, "no backslash"),
        ("vllm serve m\n--port 1 # why\n--seed 2", 1, "no backslash"),
        ("vllm serve m --port\n  1 \\\n  --seed 2", 1, "no backslash"),
        ("vllm serve m `\n --port 1 `\n --seed 2", 1, "PowerShell"),
        ("vllm serve m ^\n --port 1 --seed 2", 1, "no backslash"),
        ("vllm serve m \\ \n --port 1 --seed 2", 1, "after its backslash"),
        ("vllm serve m --port 1 \\ # why\n --seed 2", 1, "after its backslash"),
        ("vllm serve m \\\\\n --port 1 --seed 2", 1, "after its backslash"),
        ("vllm serve m --port 1\\\n--seed 2", 1, "no space before"),
        ("vllm serve m \\ --port 1\\ --seed 2", 1, "in its middle"),
        ("vllm serve m \\\n # --x \\\n # --y \\\n --port 1 --seed 2", 2, "comment"),
        ("docker run \\\n  -it \\\n\n  vllm/vllm-openai m --port 1 --seed 2", 3, "blank"),
        ("docker run -it\n  vllm/vllm-openai:latest m --port 1 --seed 2", 1, "no backslash"),
        ("vllm serve m \\\r\n --port 1 --seed 2\r\n", 1, "CRLF"),
        ("vllm\u00a0serve m --port 1 --seed 2", 1, "non-breaking"),
        ("vllm serve m \\\n \u2014port 1 --seed 2", 2, "dash"),
        ("\nA=(\u2013\u2013port 1)\nvllm serve m ${A[@]} --seed 2", 2, "dash"),
        ("M=\u2018m\u2019\nvllm serve $M --port 1 --seed 2", 1, "quotes"),
        ("#!/bin/sh\nif true; then\n  bash -c 'vllm serve m\n  --port 1 --seed 2'\nfi", 3, "no backslash"),
    ],
)
def test_damage_is_mended_and_named_with_its_line(text, line, cause):
    (launch,) = read(text)
    assert words_of(launch) == MEANT
    assert f"error: Line {line} " in advice_of(launch) and cause in advice_of(launch)


@pytest.mark.parametrize(
    "value", ["\u2018{\u201ca\u201d:1,\u201cb\u201d:2}\u2019", "'{\u201ca\u201d:1,\u201cb\u201d:2}'", '{"a":1,"b":2}']
)
def test_json_with_wrong_quotes(value):
    (launch,) = read(f"vllm serve m --hf-overrides {value}")
    assert words_of(launch)[-1] == '{"a":1,"b":2}' and "quotes" in advice_of(launch)


@pytest.mark.parametrize(
    ("before", "length", "advice"),
    [
        ('N=1\n[ -n "$LONG" ] && N=2', "1", "note: Taken as not set: LONG (line 2)"),
        ('N=1\nif [ "$(uname -m)" = arm ]; then N=2; fi', "1", "warning: Line 2 tests $(uname -m) = arm"),
        ("N=1\nif nvidia-smi | grep -q GB10; then N=2; fi", "2", "warning: Line 2 runs grep"),
        ("big() { nvidia-smi || return 1; }\nN=1\nbig && N=2", "2", "warning: Line 1 runs nvidia-smi"),
        ("N=1\n[ -d /no/such ] && N=2", "1", "note: Line 2 looks for /no/such"),
        ("N=1\ncase $(hostname) in a) N=2;; esac", "1", "warning: Line 2 chooses by $(hostname)"),
        ("N=1\nsource ./gone.env", "1", "warning: Line 2 reads ./gone.env"),
        ("N=1\nexport $(grep -v x .env | xargs)", "1", "warning: Line 2 sets variables from"),
        ("N=1\nwhile read line; do N=2; done < file", "1", "warning: Line 2 has a loop"),
        ("N=1\nif curl x; then export A=1; else :; fi", "1", "warning: Line 2 runs curl"),
        ("N=1\nexit 1", "1", "warning: Line 2 ends the script"),
        ("N=1\nfi", "1", "is not valid bash"),
        ("N=$(nproc)", "$(nproc)", ""),
    ],
)
def test_what_was_assumed_is_said(before, length, advice):
    (launch,) = read(f"{before}\nvllm serve m --max-model-len $N")
    assert words_of(launch)[-1] == length and advice in advice_of(launch)


def test_an_assumption_that_does_not_bear_on_the_launch_is_not_said():
    (launch,) = read(f'if curl x; then COLOUR=red; fi\necho "$COLOUR ${{NAME:-x}}"\n{LINE}')
    assert advice_of(launch) == ""


def test_a_menu_gives_a_launch_for_each_choice():
    launches = read("case $1 in\n a) M=x;;\n b|c) M=y;;\n *) exit 1;;\nesac\nvllm serve $M")
    assert [(each.name, *words_of(each)) for each in launches] == [("a", "x"), ("b", "y")]


def test_start_and_stop_are_one_launch():
    text = f"up() {{ {LINE}; }}\ncase $1 in start) up;; stop) pkill x;; restart) pkill x; up;; esac"
    assert [(each.name, words_of(each)) for each in read(text)] == [(None, MEANT)]


def test_a_script_finds_its_own_folder_and_starts_another():
    Path("bin").mkdir()
    Path("bin/inner.sh").write_text('. "$(dirname "$0")/vars"\nvllm serve "$1" --port $PORT \\\n\n --seed "$SEED"')
    Path("bin/vars").write_text("PORT=1")
    (launch,) = read('cd "$(dirname "$(readlink -f "$0")")"\nSEED=2 ./inner.sh m', "bin/outer.sh")
    assert words_of(launch) == MEANT and "Line 3 of inner.sh is a blank line" in advice_of(launch)


def test_docker_exec_is_in_the_container_that_the_script_started():
    (launch,) = read(f"docker run -d --name x -v /a:/b -e A=1 image sleep inf\ndocker exec -e B=2 x {LINE}")
    assert (launch.call.container.image, launch.call.on_host("/b/c")) == ("image", "/a/c")
    assert launch.call.env == {"A": "1", "B": "2"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("echo " + "$(" * 5000, "nests more than 50"),
        ("{ " * 5000 + ":" + "; }" * 5000, "nests more than 50"),
        ("a=x\n" + "a=$a$a\n" * 40, "100,000 characters"),
        ("a=" + "x" * 9000 + "\nb=${a%y}", "steps"),
        ("a " * 60_000, "50,000 words"),
        ("#" * 2**21, "1 MiB"),
        ("a: " + "[" * 100_000, "nest"),
        ("models: &a0 [x]\n" + "".join(f"k{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)), "1,000,000 values"),
    ],
    ids=range(8),
)
def test_input_past_a_limit_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text, "a.yaml" if ":" in text[:9] else "a.sh")


@pytest.mark.parametrize(("letters", "is_guessed"), [("a", True), ("a/", False)])
def test_only_a_regular_expression_that_may_backtrack_for_long_is_left_untried(letters, is_guessed):
    (launch,) = read(f"N=1\n[[ {letters * 40}! =~ ^(a|a)+$ ]] && N=2\nvllm serve m --seed $N")
    assert (words_of(launch)[-1], "regular expression" in advice_of(launch)) == ("2" if is_guessed else "1", is_guessed)
