"""From a GGUF file to an answer, on a machine with no conda and no llama.cpp."""

import os
import shutil

import pytest

from support import real_gguf
from support.commands import run
from support.engines import free_port

pytestmark = pytest.mark.cpu_engine


def test_up_installs_the_engine_answers_and_pins_it(real_engines, cpu_environment, key, tmp_path, monkeypatch):
    import openai

    model = real_gguf.convert_test_model(real_engines, "smol.gguf", cpu_environment)
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    assert run("up", model, "--json").codes == ["no-engine"]

    up = run("up", model, "--yes", "-d", "--json", "--context", "512", "--port", free_port(), seconds=600)
    assert up.code == 0, up.err
    client = openai.OpenAI(base_url=f"{up.json['url']}/v1", api_key=key)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = client.chat.completions.create(model="smol", messages=question, max_tokens=12, temperature=0)
    assert "Paris" in answer.choices[0].message.content

    (found,) = [each for each in run("engine", "list", "--json").json["engines"] if each["engine"] == "llama.cpp"]
    assert (found["found_by"], found["pin"]) == ("sparkserve engine install", "remembered")
    assert run("down").code == 0
    shutil.rmtree(os.environ["XDG_DATA_HOME"])  # nearly 1 GiB, and pytest keeps the folders of its last runs
