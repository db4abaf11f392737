"""The test model as a GGUF file."""

import subprocess
from pathlib import Path

from support.commands import TEST_MODEL, run

CONVERTER = Path(__file__).parents[1] / "full/to_gguf.py"


def convert_test_model(real_engines, path, env=None):
    """Write the file. `env` may lead to a cache that has the model already."""
    folder = run("pull", TEST_MODEL, "--json", env=env).json["models"][0]["repos"][0]["folder"]
    subprocess.run([real_engines / "gguf/bin/python", CONVERTER, folder, path], check=True)
    return Path(path).absolute()


def convert_bert(real_engines, repo, path):
    folder = run("pull", repo, "--json").json["models"][0]["repos"][0]["folder"]
    subprocess.run([real_engines / "gguf/bin/python", CONVERTER.with_name("bert_to_gguf.py"), folder, path], check=True)
    return Path(path).absolute()
