"""Launches whose every text holds what shells, systemd, YAML and llama-swap treat specially."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hypothesis import strategies

from support import checkpoints

TOKEN = "tok-3f9a"
PIECES = [
    " ",
    "'",
    '"',
    "$",
    "${x}",
    "${PORT}",
    "${env.HOME}",
    "$$",
    "%",
    "%h",
    "#",
    " #",
    "\\",
    "\\n",
    "é",
    "模型",
    "🙂",
]
PIECES += ["$(touch ran)", "`touch ran`", "; touch ran", ";", "*", "~", ",", ":", ": ", "=", "{{ x }}", "!", "&", "a"]


def texts(*more):
    return strategies.lists(strategies.sampled_from([*PIECES, *more]), min_size=1, max_size=7).map("".join)


@dataclass(frozen=True)
class Launch:
    folder: str
    name: str
    value: str
    variable: str

    def words(self, root):
        """The model and options for `emit`. Writes the model."""
        model = checkpoints.write(Path(tempfile.mkdtemp(dir=root), f"m{self.folder}"))
        options = [f"--name=n{self.name}", "--env", f"NOTE={self.variable}", "--env", f"HF_TOKEN={TOKEN}"]
        flags = ["--default-chat-template-kwargs", self.json, "--response-role", f"r{self.value}", "--api-key", TOKEN]
        return str(model), [*options, "--", *flags]

    @property
    def json(self):
        return json.dumps({"key": self.value}, ensure_ascii=False)

    def assert_arrived(self, model, argv, env):
        assert model in argv
        assert argv[argv.index("--served-model-name") + 1] == f"n{self.name}"
        assert argv[-6:-2] == ["--default-chat-template-kwargs", self.json, "--response-role", f"r{self.value}"]
        assert argv[-2:] == ["--middleware", "sparkserve_key.RequireKey"]
        assert env["NOTE"] == self.variable
        assert not Path("ran").exists()


launches = strategies.builds(Launch, texts(), texts(), texts("\n", "\t", "\x1b", "\u2028"), texts("\n", "\t"))
EVERYTHING = Launch(*["".join(PIECES).replace("/", "")[:150]] * 2, *["".join(PIECES)] * 2)
# Without what llama-swap refuses outside a command.
NO_MACROS = Launch(
    EVERYTHING.folder, EVERYTHING.name.replace("${", ""), EVERYTHING.value, EVERYTHING.variable.replace("${", "")
)
