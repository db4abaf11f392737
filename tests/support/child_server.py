"""A small real program that stands in for an engine. Variables make it misbehave:

CHILD_DELAY      seconds before it listens
CHILD_CRASH      a file whose text it prints before it exits with code 1
CHILD_STUBBORN   it ignores SIGTERM
CHILD_ORPHAN     it leaves a grandchild that ignores SIGTERM: `group` in its process group, `session` outside it
CHILD_STATUS     the HTTP status of its completions
CHILD_TEXT       what it answers; CHILD_BATCH_TEXT, what it answers to all but the counting question
CHILD_PACE       seconds for each word, which it then streams
CHILD_METRICS    the text of /metrics
CHILD_SAY        a line that it logs while it starts
CHILD_POOL       what it logs about its KV pool
CHILD_CURE       words in its command line or NAME=value in its environment that stop CHILD_CRASH and CHILD_TEXT
CHILD_ROUTES     by route, as JSON, its answer there; it then has no other routes to post to
CHILD_TOOLS      as JSON, its two messages in reply to a request with tools: unstreamed, and streamed
CHILD_PARSED     the same, for when it was started with the words of CHILD_CURE
CHILD_CHAT       as JSON, the deltas that it streams when asked for usage figures, CHILD_PACE apart
CHILD_TURNS      the most messages that fit its context
CHILD_REQUESTS   a file to which it appends the body of each request
CHILD_WORKER     a command, as JSON, that it starts as a child of its own

It appends a line of JSON about itself, and one about any grandchild, to the file CHILD_REPORT.
"""

import itertools
import json
import os
import signal
import socketserver
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def flag(name):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else None


def list_served_names():
    if "--served-model-name" not in sys.argv:
        return [sys.argv[2]]
    following = sys.argv[sys.argv.index("--served-model-name") + 1 :]
    return list(itertools.takewhile(lambda word: not word.startswith("--"), following))


def unless_cured(variable):
    cure, state = (
        os.environ.get("CHILD_CURE"),
        [*sys.argv, *(f"{k}={v}" for k, v in os.environ.items() if "CHILD" not in k)],
    )
    return None if cure and cure in " ".join(state) else os.environ.get(variable)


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
        if self.path == "/metrics":
            return self.stream([os.environ.get("CHILD_METRICS", "")], "text/plain")
        if self.path == "/v1/models" and self.lacks_key():
            return self.reply(401, {"error": "no key"})
        return self.reply(200, {"data": [{"id": flag("--served-model-name")}]})

    def lacks_key(self):
        key = os.environ.get("VLLM_API_KEY")
        return key and self.headers["Authorization"] != f"Bearer {key}"

    def do_POST(self):
        sent = self.rfile.read(int(self.headers["Content-Length"]))
        if routes := json.loads(os.environ.get("CHILD_ROUTES", "{}")):
            return self.reply(200 if self.path in routes else 404, routes.get(self.path))
        body = json.loads(sent)
        if "CHILD_REQUESTS" in os.environ:
            with Path(os.environ["CHILD_REQUESTS"]).open("a") as file:
                file.write(json.dumps(body) + "\n")
        if self.lacks_key():
            return self.reply(401, {"error": "no key"})
        if body["model"] not in (*list_served_names(), (flag("--lora-modules") or "").split("=")[0]):
            return self.reply(404, {"error": "no such model"})
        if "stream_options" in body and "CHILD_CHAT" in os.environ:
            return self.chat(body["messages"], json.loads(os.environ["CHILD_CHAT"]))
        if "tools" in body and "CHILD_TOOLS" in os.environ:
            messages = json.loads(unless_cured("CHILD_TOOLS") or os.environ["CHILD_PARSED"])
            return self.answer_with_tools(messages[body["stream"]], body["stream"])
        text = unless_cured("CHILD_TEXT") or "The capital of France is Paris."
        if "1" not in str(body.get("prompt") or body.get("messages")):
            text = os.environ.get("CHILD_BATCH_TEXT", text)
        if body.get("stream") and "CHILD_PACE" in os.environ:
            pieces = ({"choices": [{"delta": {"reasoning": f"{word} "}}]} for word in text.split())
            return self.stream((f"data: {json.dumps(piece)}\n\n" for piece in pieces), "text/event-stream")
        choice = {"text": text, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return self.reply(int(os.environ.get("CHILD_STATUS", 200)), {"choices": [choice]})

    def chat(self, messages, deltas):
        if len(messages) > int(os.environ.get("CHILD_TURNS", 1000)):
            return self.reply(400, {"error": {"message": "This model's maximum context length is 2048 tokens."}})
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
        events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        events.append({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2 * len(deltas)}})
        return self.stream((f"data: {json.dumps(event)}\n\n" for event in events), "text/event-stream")

    def answer_with_tools(self, message, streamed):
        if message is None:
            return self.reply(400, {"error": "tools are off"})
        if not streamed:
            return self.reply(200, {"choices": [{"message": message, "finish_reason": "stop"}]})
        deltas = [{"content": letter} for letter in message.pop("content", "")]
        choices = [*({"delta": delta} for delta in deltas), {"delta": message, "finish_reason": "stop"}]
        return self.stream((f"data: {json.dumps({'choices': [each]})}\n\n" for each in choices), "text/event-stream")

    def stream(self, pieces, kind):
        pieces = [piece.encode() for piece in pieces]
        self.send_response(200)
        self.send_header("Content-Length", str(sum(map(len, pieces))))  # so that a client can tell that it broke off
        self.send_header("Content-Type", kind)
        self.end_headers()
        for piece in pieces:
            time.sleep(float(os.environ.get("CHILD_PACE", 0)))
            self.wfile.write(piece)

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
    if "CHILD_SAY" in os.environ:
        print(os.environ["CHILD_SAY"])
    if "CHILD_WORKER" in os.environ:
        subprocess.Popen(json.loads(os.environ["CHILD_WORKER"]))
    time.sleep(float(os.environ.get("CHILD_DELAY", 0)))
    if crash := unless_cured("CHILD_CRASH"):
        sys.exit(Path(crash).read_text())
    print("INFO Model loading took 0.25 GiB memory")
    print(os.environ.get("CHILD_POOL", "INFO Available KV cache memory: 1.5 GiB"))
    signal.alarm(120)  # whatever a failing test leaves behind ends by itself
    if flag("--uds"):
        Handler.address_string = lambda _: "socket"
        socketserver.ThreadingUnixStreamServer(flag("--uds"), Handler).serve_forever()
    ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()


if __name__ == "__main__":
    main()
