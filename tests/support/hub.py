"""A Hugging Face Hub on loopback, with the routes that the real client uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repo, commit): {name: bytes}
        self.heads = {}
        self.gated = set()
        self.status = None  # every reply's, if set
        self.cut_after = None  # long files stop at this offset
        self.sent = []  # (name, first byte, count)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, folder):
        """Make a folder the repo's main branch, and return its commit."""
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
        commit = self.heads[repo] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repo, commit] = files
        return commit

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose


def _sibling(name, data):
    blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    large = {"lfs": {"sha256": hashlib.sha256(data).hexdigest()}} if name.endswith(".safetensors") else {}
    return {"rfilename": name, "size": len(data), "blobId": blob, **large}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api/models)?/(.+?)/(?:revision|resolve)/([^/]+)(?:/(.+))?", path)
        repo, revision, name = match.groups() if match else (None, None, None)
        if hub.status:
            return self.reply(hub.status)
        if repo not in hub.heads:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.heads[repo] if revision == "main" else revision
        files = hub.commits.get((repo, commit))
        if files is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if name is None:
            siblings = [_sibling(*file) for file in files.items()]
            return self.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        if repo in hub.gated and self.headers["Authorization"] != "Bearer hf_granted":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        body = files[name][first : last + 1]
        sent = body if hub.cut_after is None else body[: max(hub.cut_after - first, 0)]
        hub.sent.append((name, first, len(sent)))
        return self.reply(206, sent, length=len(body))

    def reply(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
