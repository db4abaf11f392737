"""A small real program that stands in for an engine. Variables make it misbehave:

CHILD_DELAY      seconds before it listens
CHILD_CRASH      a file whose text it prints before it exits with code 1
CHILD_STUBBORN   it ignores SIGTERM
CHILD_ORPHAN     it leaves a grandchild that ignores SIGTERM: `group` in its process group, `session` outside it
CHILD_STATUS     the HTTP status of its completions

It appends a line of JSON about itself, and one about any grandchild, to the file CHILD_REPORT.
"""

import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def flag(name):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else None


def report():
    with Path(os.environ["CHILD_REPORT"]).open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "argv": sys.argv, "env": dict(os.environ)}) + "\n")


def orphan(kind):
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    reader, writer = os.pipe()
    if os.fork():
        os.read(reader, 1)
        os._exit(0)
    if kind == "session":
        os.setsid()
    report()
    os.write(writer, b"!")
    time.sleep(120)
    os._exit(0)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": flag("--served-model-name")}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = os.environ.get("VLLM_API_KEY")
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self.reply(401, {"error": "no key"})
        if body["model"] != (flag("--served-model-name") or sys.argv[2]):
            return self.reply(404, {"error": "no such model"})
        text = "The capital of France is Paris."
        choice = {"text": text, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return self.reply(int(os.environ.get("CHILD_STATUS", 200)), {"choices": [choice]})

    def reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main():
    if "CHILD_STUBBORN" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    report()
    if kind := os.environ.get("CHILD_ORPHAN"):
        orphan(kind)
    print("INFO Starting to load model")
    time.sleep(float(os.environ.get("CHILD_DELAY", 0)))
    if crash := os.environ.get("CHILD_CRASH"):
        sys.exit(Path(crash).read_text())
    print("INFO Model loading took 0.25 GiB memory\nINFO Available KV cache memory: 1.5 GiB")
    signal.alarm(120)  # whatever a failing test leaves behind ends by itself
    ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()


if __name__ == "__main__":
    main()
