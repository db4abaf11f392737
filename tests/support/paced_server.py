"""A stand-in for an engine whose speed is known. A word is a token, and chunks hold three. Variables:

PACED_SECONDS  JSON: seconds a token, by text in its command line; the last that matches wins
PACED_CRASH    it exits at once if this is in its command line; PACED_GIBBERISH, it then answers nonsense
PACED_HANG     it never gets ready if this is in its command line
PACED_SKEW     if this is in its command line, each token is 0.1 nats less likely, and a tenth lose first place

It appends a line of JSON about itself to the file CHILD_REPORT.
"""

import json
import os
import signal
import socket
import socketserver
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    pace, wait, pool = 0.002, 0, 100_000
    key = dies_at = None
    route = None  # the only one that it answers, if it writes no text
    skewed, echoes = False, True
    usage, tokenizes, strict, drafts, gibberish = True, True, False, False, False

    def __init__(self, port=0, path=None, **traits):
        self.address_family = socket.AF_UNIX if path else socket.AF_INET
        super().__init__(path or ("127.0.0.1", port), Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        vars(self).update(traits)

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)  # HTTPServer's own takes every address for a host and a port
        self.server_port = self.server_address[1]

    def handle_error(self, *_):
        pass  # a client that hangs up


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/metrics":
            return self.reply(200, json.dumps({"data": [{"id": "paced", "max_model_len": 4096}]}))
        count = len(self.server.requests) * self.server.drafts
        lines = [
            f'vllm:cache_config_info{{block_size="10",num_gpu_blocks="{self.server.pool // 10}"}} 1.0',
            f'vllm:spec_decode_num_drafts_total{{engine="0"}} {1000 + 10 * count}.0',
            f'vllm:spec_decode_num_accepted_tokens_total{{engine="0"}} {15 * count}.0',
        ]
        return self.reply(200, "\n".join(lines))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.route:
            return self.reply(200 if self.path == server.route else 404, '{"data": [1]}')
        text = body.get("prompt") or "\n".join(message["content"] for message in body.get("messages", ()))
        if not text:
            return self.reply(404, "no such route")
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.reply(401, f"{self.headers['Authorization']} is wrong")
        if self.path == "/tokenize":
            return self.reply(200 if server.tokenizes else 404, json.dumps({"tokens": text.split()}))
        if server.strict and ("ignore_eos" in body or "messages" in body):
            return self.reply(422, "unknown field")
        if body.get("echo") and server.echoes:
            return self.echo(text.split(), body["max_tokens"])
        if "stream_options" not in body:
            answer = "!" * 60 if server.gibberish else "The capital of France is Paris."
            return self.reply(200, json.dumps({"choices": [{"message": {"content": answer}, "text": answer}]}))
        server.requests.append(text)
        return self.generate(len(text.split()), min(body["max_tokens"], 4 if server.strict else 10**6))

    def echo(self, words, count):
        tokens, skewed = [*words, *["word"] * count], self.server.skewed
        logprob = -1.1 if skewed else -1
        tops = [{token: logprob, "rival": -0.5 if skewed and n % 10 == 0 else -2} for n, token in enumerate(tokens)]
        figures = {"token_logprobs": [None, *[logprob] * (len(tokens) - 1)], "top_logprobs": [None, *tops[1:]]}
        answer = {"choices": [{"logprobs": {"tokens": tokens, **figures}}], "usage": {"completion_tokens": count}}
        self.reply(200, json.dumps(answer))

    def generate(self, read, tokens):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")  # as the engines answer, and dearer to read
        self.end_headers()
        self.send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        began = time.monotonic() + self.server.wait
        for done in [*range(1, tokens, 3), tokens]:
            time.sleep(max(began + (done - 1) * self.server.pace - time.monotonic(), 0))
            self.send({"choices": [{"delta": {"content": "word "}}]})
        if tokens == self.server.dies_at:
            self.send({"error": {"message": "the engine is dead"}})
        elif self.server.usage:
            self.send({"choices": [], "usage": {"prompt_tokens": read, "completion_tokens": tokens}})
        self.write(b"data: [DONE]\n\n")
        self.write(b"")

    def send(self, chunk):
        self.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def write(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def main():
    line = " ".join(sys.argv)
    with Path(os.environ["CHILD_REPORT"]).open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "argv": sys.argv}) + "\n")
    crash, gibberish, hang = (os.environ.get(f"PACED_{name}", "\0") in line for name in ("CRASH", "GIBBERISH", "HANG"))
    if crash:
        sys.exit("RuntimeError: no such kernel")
    signal.alarm(120)  # whatever a failing test leaves behind ends by itself
    time.sleep(120 * hang)
    paces = [pace for text, pace in json.loads(os.environ.get("PACED_SECONDS", "{}")).items() if text in line]
    port = int(sys.argv[sys.argv.index("--port") + 1])
    skewed = os.environ.get("PACED_SKEW", "\0") in line
    path = sys.argv[sys.argv.index("--uds") + 1] if "--uds" in sys.argv else None
    Server(port, path, skewed=skewed, pace=paces[-1] if paces else Server.pace, gibberish=gibberish).serve_forever()


if __name__ == "__main__":
    main()
