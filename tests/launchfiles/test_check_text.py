"""What `check` prints for a person."""

import json
from pathlib import Path


def check(cli, **commands):
    Path("swap.yaml").write_text(json.dumps({"models": {name: {"cmd": cmd} for name, cmd in commands.items()}}))
    return cli("check", "swap.yaml", "--hardware", "h100").out


def test_what_holds_for_every_server_is_said_once(cli, model):
    text = check(cli, a=f"vllm serve {model()}", b=f"vllm serve {model()} --host ::1", c="vllm serve ./gone")
    own, common = text.split("For the whole file:")
    assert (own.count("not judged"), common.count("c was not judged")) == (0, 1)
    assert own.count("every network interface") == 1


def test_nothing_to_correct_never_stands_beside_a_warning(cli, model):
    assert "Nothing to correct" in check(cli, a=f"vllm serve {model()}")
    assert "Nothing to correct" not in check(cli, a=f"vllm serve {model()}", c="vllm serve ./gone")
