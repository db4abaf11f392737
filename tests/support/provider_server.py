"""A stand-in for a provider of models. It answers "Paris" in the three APIs that agents speak.

It listens on loopback at --port, and appends each request to PORT.jsonl in the folder PROVIDER_LOGS. That includes
requests that reach it as a proxy, which it never passes on.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT = int(sys.argv[sys.argv.index("--port") + 1])
USAGE = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
MESSAGE = {"id": "m", "type": "message", "role": "assistant", "content": []}
ITEM = MESSAGE | {"content": [{"type": "output_text", "text": "Paris"}]}
EVENTS = {
    "messages": [
        {"type": "message_start", "message": MESSAGE | {"model": "tiny", "usage": USAGE}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Paris"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
        {"type": "message_stop"},
    ],
    "responses": [
        {"type": "response.output_item.done", "item": ITEM},
        {"type": "response.completed", "response": {"id": "r", "usage": USAGE}},
    ],
    "completions": [
        {"id": "c", "choices": [{"index": 0, "delta": {"role": "assistant", "content": "Paris"}}]},
        {"id": "c", "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    ],
}
WHOLE = {"choices": [{"text": "Paris", "message": {"role": "assistant", "content": "Paris"}, "finish_reason": "stop"}]}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode(errors="replace")
        headers = {name.lower(): value for name, value in self.headers.items()}
        with Path(os.environ["PROVIDER_LOGS"], f"{PORT}.jsonl").open("a") as file:
            file.write(json.dumps({"line": f"{self.command} {self.path}", "headers": headers, "body": body}) + "\n")
        route = self.path.partition("?")[0].rpartition("/")[2]
        if route in EVENTS and json.loads(body).get("stream"):
            lines = (f"event: {each.get('type', 'message')}\ndata: {json.dumps(each)}\n\n" for each in EVENTS[route])
            return self.reply(200, "".join(lines), "text/event-stream")
        if route in (*EVENTS, "health", "models"):
            return self.reply(200, json.dumps(WHOLE | {"data": [{"id": "tiny"}]}))
        return self.reply(404, "{}")

    do_GET = do_HEAD = do_POST = do_CONNECT = answer

    def reply(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


with ThreadingHTTPServer(("127.0.0.1", PORT), Handler) as server:
    print("Listening", flush=True)
    server.serve_forever()
