"""Stands in for an SGLang 1.0 that can sleep, and is as strict as one.

It warms up by calling itself through `http_proxy`, wants the admin key for sleep and wake, and chats under any name
while /v1/responses takes only its own. With CHILD_RENAME it wakes under its folder's name, as after a reload.
"""

import json
import os
import signal
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def flag(name):
    """Return a flag's value, from the command or else from the config file."""
    if name in sys.argv:
        return sys.argv[sys.argv.index(name) + 1]
    lines = Path(flag("--config")).read_text().splitlines() if "--config" in sys.argv else ()
    return dict(line.split(": ") for line in lines).get(name[2:])


state = {"name": flag("--served-model-name"), "asleep": False, "warm": False}
KEY, ADMIN_KEY = flag("--api-key"), flag("--admin-api-key")


def report(event, **more):
    with Path(os.environ["CHILD_REPORT"]).open("a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), "name": flag("--served-model-name"), **more}) + "\n")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path == "/health":
            return self.reply(200 if state["warm"] else 503)
        return self.reply(200 if self.holds(KEY) else 401, data=[{"id": state["name"]}])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.startswith("/v1/"):
            return self.reply(self.obey(body))
        if not self.holds(KEY):
            return self.reply(401)
        if state["asleep"] or (self.path == "/v1/responses" and body["model"] != state["name"]):
            return self.reply(500 if state["asleep"] else 404)
        text = "The capital of France is Paris."
        choice = {"text": text, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return self.reply(200, choices=[choice], usage={"completion_tokens": 7})

    def obey(self, body):
        if not (ADMIN_KEY and self.holds(ADMIN_KEY)):
            return 401 if ADMIN_KEY else 403
        report(self.path)
        state["asleep"] = self.path == "/release_memory_occupation"
        if self.path == "/update_weights_from_disk" or "CHILD_RENAME" in os.environ:
            state["name"] = body.get("model_path", flag("--model-path"))
        return 200

    def holds(self, key):
        return not key or self.headers["Authorization"] == f"Bearer {key}"

    def reply(self, status, **document):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())


if __name__ == "__main__":
    report("started", argv=sys.argv, admin_key=ADMIN_KEY)
    print(f"server_args: {ADMIN_KEY}", flush=True)
    signal.alarm(900)  # whatever a failing test leaves behind ends by itself
    server = ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://{flag('--host')}:{flag('--port')}/model_info"
    urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": f"Bearer {KEY}"})).close()
    state["warm"] = True
    signal.pause()
