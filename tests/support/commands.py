"""Runs the command line, in this process or as a real one."""

import json
import subprocess
import sys
from dataclasses import dataclass

TEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For `python -c ASK URL MODEL`, where the server is in another network namespace.
ASK = """
import sys, httpx
url, model = sys.argv[1:]
question = {"model": model, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
print(httpx.post(f"{url}/v1/chat/completions", json=question | {"max_tokens": 12, "temperature": 0},
                 timeout=120, trust_env=False).text)
"""


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def codes(self):
        return [finding["code"] for finding in self.json["findings"]]

    @property
    def advice(self):
        return " ".join(f"{finding['message']} {finding['fix']}" for finding in self.json["findings"])

    @property
    def flags(self):
        argv = self.json["argv"]
        following = zip(argv, [*argv[1:], ""], strict=True)
        return {word: "" if value.startswith("--") else value for word, value in following if word.startswith("--")}


def spawn(*words, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "sparkserve", *map(str, words)], **pipes | options)


def finish(process, seconds=120):
    out, err = process.communicate(timeout=seconds)
    assert "Traceback" not in (err or "")
    return Result(process.returncode, out, err)


def run(*words, seconds=120, **options):
    """For commands that start processes or use the Hub, whose client reads its settings once."""
    return finish(spawn(*words, **options), seconds)
