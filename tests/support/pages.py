"""A gateway over stand-in engines on two described GPUs, and a browser for its page."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import tomlkit

from support import gateways

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def enter_folder(monkeypatch, folder):
    """Makes this the working folder and the user's home, with no GPU or key of this machine in sight."""
    for kind in ("CONFIG", "CACHE", "STATE", "DATA"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(folder / kind.lower()))
    for name in ("SPARKSERVE_API_KEY", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CHILD_REPORT", os.devnull)
    monkeypatch.chdir(folder)


def write_config(models, presets):
    gpus = [{"name": "H100", "sm": 90, "total_bytes": 80 << 30, "free_bytes": 80 << 30, "index": n} for n in range(2)]
    host = {"host_total_bytes": 512 << 30, "host_free_bytes": 500 << 30}
    Path("machine.json").write_text(json.dumps({"name": "H100", "gpus": gpus, "detected": True, **host}))
    engine = gateways.make_sleepy_engine(Path("engine").resolve())
    shared = {"hardware": str(Path("machine.json").resolve()), "engine_path": str(engine)}
    config = {"version": 1, "defaults": shared, "models": models, "presets": presets}
    Path("sparkserve.toml").write_text(tomlkit.dumps(config))


@contextlib.contextmanager
def open_browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)


def sign_in(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Sign in").click()
