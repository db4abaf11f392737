"""Draws the gateway's page as docs/page.png, for the README. Its engines are the tests' stand-ins.

python scripts/page_picture.py     (needs chromium on PATH, and the `browser` extra)
"""

import random
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import checkpoints, commands, gateways, pages  # noqa: E402

ENTRIES = {
    "coder": {"memory": "60GiB"},
    "chat": {"memory": "44GiB", "ttl": 1800},
    "small": {"memory": "12GiB", "resident": True},
}


def draw_page(gateway: gateways.Gateway, key: str) -> None:
    pace = random.Random(0)
    with pages.open_browser() as browser:
        page = browser.new_page(viewport={"width": 1180, "height": 560}, color_scheme="dark")
        page.goto(gateway.url)
        pages.sign_in(page, key)
        for name in ("small", "chat", "coder"):
            for _ in range(12):
                gateway.ask(name, f"slow:{pace.uniform(0.1, 0.3)}")
                page.wait_for_timeout(300)
            if name == "chat":
                gateway.http.post("/unload", json={"model": name})
        page.screenshot(path=ROOT / "docs" / "page.png")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as monkeypatch:
        pages.enter_folder(monkeypatch, Path(scratch))
        folders = {name: checkpoints.write(Path(scratch, f"stand-in-{name}"), "tiny") for name in ENTRIES}
        pages.write_config({name: {"model": str(folders[name]), **entry} for name, entry in ENTRIES.items()}, {})
        key = gateways.add_key("ann", admin=True)
        try:
            draw_page(gateways.Gateway.start().using(key), key)
        finally:
            commands.run("down", "--all")


if __name__ == "__main__":
    main()
