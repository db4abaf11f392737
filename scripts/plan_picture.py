"""Draws what `sparkserve plan` prints on a terminal as docs/plan.svg, for the README.

python scripts/plan_picture.py MODEL [OPTION]...
"""

import io
import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

COLUMNS = 124


def capture_output(words: list[str]) -> str:
    leader, follower = pty.openpty()
    env = os.environ | {"COLUMNS": str(COLUMNS)}
    with subprocess.Popen([sys.executable, "-m", "sparkserve", *words], stdout=follower, env=env) as process:
        os.close(follower)
        text = b""
        try:
            while piece := os.read(leader, 4096):
                text += piece
        except OSError:  # a terminal raises this where a pipe would give no more bytes
            pass
    if process.returncode:
        sys.exit(process.returncode)
    return text.decode().replace("\r\n", "\n").rstrip()


def main() -> None:
    words = ["plan", *sys.argv[1:]]
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    prompt = Text(f"$ sparkserve {shlex.join(words)}", "bold")
    console.print(prompt, Text.from_ansi(capture_output(words)), "", sep="\n")
    svg = console.export_svg(title="", theme=MONOKAI, unique_id="plan")
    svg = re.sub(r"@font-face \{.*?\}\s*", "", svg, flags=re.DOTALL)  # it would fetch a font
    svg = svg.replace("<text ", '<text xml:space="preserve" ')
    (Path(__file__).parents[1] / "docs" / "plan.svg").write_text(svg)


if __name__ == "__main__":
    main()
