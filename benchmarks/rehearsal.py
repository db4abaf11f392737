"""Times a first start, from the end of its download to its first answer, against a warm `up`. Exits 1 on a miss.

    python benchmarks/rehearsal.py FOLDER [--download-seconds 110] [--logs FOLDER] [-- OPTION...]

A Hub on loopback serves the checkpoint in FOLDER, slowly. sparkserve's caches and the engine's begin empty, so all
that is compiled when the download ends was compiled by the rehearsal. The OPTIONs go to `up`. It needs as much free
RAM, and as much free disk in TMPDIR, as the checkpoint takes.
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import httpx
from scratch import open_scratch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import hub as hubs
from support.engines import free_port

MOST = 1.3  # times a warm `up`
REPO = "local/model"
PIECE_BYTES = 2**20
CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "HF_HOME")
SPARKSERVE = [sys.executable, "-m", "sparkserve"]


class Link:
    """A network link of a fixed rate, which all the streams share."""

    def __init__(self, bytes_per_second):
        self.rate, self.lock = bytes_per_second, threading.Lock()
        self.free_at = self.last_sent = 0

    def send(self, write, body):
        for start in range(0, len(body), PIECE_BYTES):
            piece = memoryview(body)[start : start + PIECE_BYTES]
            with self.lock:
                self.free_at = due = max(self.free_at, time.monotonic() - 0.1) + len(piece) / self.rate
            time.sleep(max(due - time.monotonic(), 0))
            write(piece)
            self.last_sent = time.monotonic()


def serve_slowly(hub, folder, seconds):
    """Publish a folder so that its download takes this long, and return the link."""

    def describe(file):
        name, data = file
        if not name.endswith(".safetensors"):
            return describe_small(file)
        return {"rfilename": name, "size": len(data), "lfs": {"sha256": hashlib.sha256(data).hexdigest()}}

    describe_small = hubs._sibling
    with ThreadPoolExecutor() as pool:
        files = dict(pool.map(lambda path: (path.name, path.read_bytes()), filter(Path.is_file, folder.iterdir())))
        described = {each["rfilename"]: each for each in pool.map(describe, files.items())}
    mock.patch.object(hubs, "_sibling", lambda file: described[file[0]]).start()  # or each listing hashes them again
    hub.heads[REPO] = "1" * 40
    hub.commits[REPO, hub.heads[REPO]] = files
    link = Link(sum(map(len, files.values())) / seconds)

    class SlowHandler(hub.RequestHandlerClass):
        def reply(self, status, body=b"", headers=None, length=None):
            super().reply(status, b"", headers, length or len(body))
            link.send(self.wfile.write, body)

    hub.RequestHandlerClass = SlowHandler
    return link


def start_and_ask(options, logs, label):
    """Run `up`, and return the time of the server's first answer after it."""
    try:
        argv = [*SPARKSERVE, "up", REPO, "-d", "--json", "--port", str(free_port()), *options]
        result = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)
        body = {"model": result["served_name"], "prompt": "The capital of France is", "max_tokens": 1}
        httpx.post(f"{result['url']}/v1/completions", json=body, trust_env=False, timeout=120).raise_for_status()
        return time.monotonic()
    finally:
        subprocess.run([*SPARKSERVE, "down", "--all"], stdout=subprocess.DEVNULL)
        for log in Path(os.environ["XDG_STATE_HOME"], "sparkserve", "logs").glob("*.log") if logs else ():
            shutil.move(log, logs / f"{label}-{log.name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--download-seconds", type=float, default=110)
    parser.add_argument("--logs", type=Path, help="an existing folder that gets the engines' logs")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given, options = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time limit stops the server too
    with open_scratch() as scratch, hubs.Hub() as hub:
        link = serve_slowly(hub, given.folder, given.download_seconds)
        os.environ |= {name: str(scratch / name) for name in CACHES}
        os.environ |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(scratch / "hub"), "HF_HUB_OFFLINE": "0"}
        os.environ["NO_PROXY"] = "127.0.0.1"
        began = time.monotonic()
        first = start_and_ask(options, given.logs, "first") - link.last_sent
        print(f"Until the download's end: {link.last_sent - began:.1f} s")
        print(f"From then to the first answer: {first:.1f} s", flush=True)
        began = time.monotonic()
        warm = start_and_ask(options, given.logs, "warm") - began
    print(f"A warm up: {warm:.1f} s\nRatio: {first / warm:.2f}, and the target is at most {MOST}")
    return first > MOST * warm


if __name__ == "__main__":
    sys.exit(main())
