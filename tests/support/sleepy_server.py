"""Stands in for a vLLM that can sleep, and is as strict as one. Its answers name it, and repeat the request's `user`.

It appends what it does to the file CHILD_REPORT. A request's `user` can start with an order:

    die      exit with an out-of-memory error, after a second and a half
    cut      the same, but between the headers and the body of an answer
    crash    the same, at once
    flood:N  stream N megabytes as fast as they are taken
    refuse   answer with a 400
    hang     answer nothing from now on but /health
    spoil    answer gibberish after the next wake
    fall     exit when it is next told to sleep
    slow:S   take S seconds over the answer

A streamed answer to a message that starts with "echo" first thinks that message, and then repeats it.
"""

import contextlib
import email
import json
import os
import signal
import socketserver
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
state = {"asleep": set(), "has_weights": True, "hung": False, "spoil": False, "spoilt": False, "fall": False}


def flag(name):
    return sys.argv[sys.argv.index(name) + 1]


def report(event, **more):
    line = {"event": event, "pid": os.getpid(), "name": flag("--served-model-name"), "at": time.monotonic(), **more}
    with Path(os.environ["CHILD_REPORT"]).open("a") as file:
        file.write(json.dumps(line) + "\n")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = "--uds" not in sys.argv

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.reply(200, {"data": [{"id": flag("--served-model-name")}]})

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/v1/"):
            return self.obey(data)
        if "multipart" in self.headers["Content-Type"]:
            form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + data)
            parts = {
                p.get_param("name", header="content-disposition"): p.get_payload(decode=True)
                for p in form.get_payload()
            }
            return self.reply(200, {name: value.hex() for name, value in parts.items()})
        body = json.loads(data)
        if body["model"] not in (
            flag("--served-model-name"),
            *(word.partition("=")[0] for word in sys.argv if "=" in word),
        ):
            return self.reply(404, {"error": "no such model"})
        if state["asleep"]:
            report("asked while asleep")
            return self.reply(500, {"error": "asleep"})
        with contextlib.suppress(OSError):
            self.answer(body, data)
        return None

    def obey(self, data):
        report(self.path)
        if "--enable-sleep-mode" not in sys.argv or os.environ.get("VLLM_SERVER_DEV_MODE") != "1":
            return self.reply(404, {})
        if self.path.startswith("/sleep") and state["fall"]:
            print(OUT_OF_MEMORY, flush=True)
            os._exit(1)
        if self.path.startswith("/sleep") and (machine := os.environ.get("CHILD_FREES")):
            Path(machine).with_suffix(".asleep").replace(machine)
        if self.path.startswith("/sleep"):
            state.update(asleep={"weights", "kv_cache"}, has_weights="level=1" in self.path, spoilt=state["spoil"])
        elif self.path.startswith("/wake_up"):
            state["asleep"] -= {self.path.partition("=")[2]} if "=" in self.path else {"weights", "kv_cache"}
        elif b"reload_weights" in data and "weights" not in state["asleep"]:
            state["has_weights"] = True
        return self.reply(200, {})

    def answer(self, body, data):
        user = body.get("user", "")
        state["hung"] |= user.startswith("hang")
        state["spoil"] |= user.startswith("spoil")
        state["fall"] |= user.startswith("fall")
        if user.startswith("crash"):
            print(OUT_OF_MEMORY, flush=True)
            os._exit(1)
        if user.startswith("refuse"):
            self.reply(400, {"error": {"message": "The prompt is too long."}})
            return
        if state["hung"]:
            time.sleep(600)
        text = "The capital of France is Paris." if state["has_weights"] and not state["spoilt"] else "!" * 40
        seconds = (
            float(user.split(":")[1]) if user.startswith("slow") else 1.5 if user.startswith(("die", "cut")) else 0
        )
        about = {"model": body["model"], "user": user, "engine": flag("--served-model-name")}
        if body.get("stream"):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for _ in range(int(user.split(":")[1]) * 10 if user.startswith("flood") else 0):
                self.send_chunk(f": {'x' * 100_000}\n\n")
            if str(asked := (body.get("messages") or [{}])[-1].get("content")).startswith("echo"):
                text = asked
                self.send_chunk(f"data: {json.dumps({'choices': [{'delta': {'reasoning': f'Hm: {asked}'}}]})}\n\n")
            for word in text.split():
                if not self.send_chunk(
                    f"data: {json.dumps(about | {'choices': [{'delta': {'content': f'{word} '}}]})}\n\n"
                ):
                    return
                time.sleep(seconds / len(text.split()))
        else:
            time.sleep(seconds)
        if user.startswith("cut"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{")
        if user.startswith(("die", "cut")):
            print(OUT_OF_MEMORY, flush=True)
            os._exit(1)
        if state["asleep"]:
            report("cut off")
        usage = {"prompt_tokens": 5, "completion_tokens": 7}
        if body.get("stream"):
            if (body.get("stream_options") or {}).get("include_usage"):
                self.send_chunk(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n")
            self.send_chunk("data: [DONE]\n\n")
            self.send_chunk("")
            return
        choice = {"text": text, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        seen = {"body": data[:100_000].decode(), "headers": dict(self.headers), "usage": usage}
        self.reply(200, about | {"choices": [choice]} | seen)

    def send_chunk(self, text):
        try:
            self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())
        except OSError:
            report("cancelled")
            return False
        return True

    def reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    report("started", host=flag("--host"), argv=sys.argv)
    print(os.environ.get("CHILD_SAY", "INFO Starting to load model"), flush=True)
    time.sleep(float(os.environ.get("CHILD_DELAY", 0)))
    if "CHILD_FAIL" in os.environ or os.path.exists(os.environ.get("CHILD_FAIL_WHILE", "")):
        sys.exit(OUT_OF_MEMORY)
    if os.environ.get("CHILD_REFUSES") in sys.argv:
        sys.exit("AssertionError")
    signal.alarm(900)  # whatever a failing test leaves behind ends by itself
    socketserver.TCPServer.request_queue_size = int(os.environ.get("CHILD_BACKLOG", 4096))
    if "--uds" in sys.argv:
        socketserver.ThreadingUnixStreamServer(flag("--uds"), Handler).serve_forever()
    ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()
