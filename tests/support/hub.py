"""A Hugging Face Hub on loopback, with the routes that the real client uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_granted"  # opens the gated repos


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repo, commit): {name: bytes}
        self.heads = {}
        self.gated = set()
        self.cards = {}  # by repo: its tags and downloads
        self.searches = []
        self.status = None  # every reply's, if set
        self.refusal_headers = {}  # sent with that status
        self.cut_after = None  # long files stop at this offset
        self.names_only = False  # lists files without sizes, as some mirrors do
        self.before_reply = lambda path: None
        self.requests = []
        self.sent = []  # (name, first byte, count)
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        """The client reads its variables once, so the one in this process is told directly."""
        self._client = mock.patch.multiple(
            "huggingface_hub.constants",
            ENDPOINT=self.url,
            HUGGINGFACE_CO_URL_TEMPLATE=self.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_OFFLINE=False,
        )
        self._client.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._client.stop()
        self.server_close()

    def publish(self, repo, folder):
        """Make a folder the repo's main branch, and return its commit."""
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
        commit = self.heads[repo] = hashlib.sha1(repr([*map(_sibling, files.items())]).encode()).hexdigest()
        self.commits[repo, commit] = files
        return commit

    def stall(self):
        self.before_reply = lambda path: self.closing.wait()

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose


def _sibling(file):
    name, data = file
    blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    large = {"lfs": {"sha256": hashlib.sha256(data).hexdigest()}} if name.endswith((".safetensors", ".gguf")) else {}
    return {"rfilename": name, "size": len(data), "blobId": blob, **large}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        hub.before_reply(path)
        if path == "/api/models" and not hub.status:
            return self.search(parse_qs(urlsplit(self.path).query))
        if (repo := path.removeprefix("/api/models/")) in hub.heads and not hub.status:
            return self.reply(200, json.dumps({"id": repo, **hub.cards.get(repo, {})}).encode())
        match = re.fullmatch(r"(?:/api/models)?/(.+?)/(?:revision|resolve)/([^/]+)(?:/(.+))?", path)
        repo, revision, name = match.groups() if match else (None, None, None)
        if hub.status:
            return self.reply(hub.status, headers=hub.refusal_headers)
        if repo not in hub.heads:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.heads[repo] if revision == "main" else revision
        files = hub.commits.get((repo, commit))
        if files is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if name is None:
            siblings = [{"rfilename": file[0]} if hub.names_only else _sibling(file) for file in files.items()]
            return self.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.send_file(commit, name, files[name])

    def do_HEAD(self):
        self.do_GET()

    def search(self, query):
        if self.server.searches is None:  # as on a mirror
            return self.reply(403)
        self.server.searches.append(query)
        listings = [{"id": repo, "tags": [], **self.server.cards.get(repo, {})} for repo in self.server.heads]
        found = [each for each in listings if {*query.get("filter", ())} <= {*each["tags"]}]
        found = [each for each in found if query.get("search", [""])[0].lower() in each["id"].lower()]
        return self.reply(200, json.dumps(found).encode())

    def send_file(self, commit, name, data):
        hub = self.server
        if self.command == "HEAD":
            facts = _sibling((name, data))
            etag = facts["lfs"]["sha256"] if "lfs" in facts else facts["blobId"]
            return self.reply(200, headers={"ETag": f'"{etag}"', "X-Repo-Commit": commit}, length=len(data))
        first, last = map(int, re.findall(r"\d+", self.headers["Range"] or f"0-{len(data)}"))
        body = data[first : last + 1]
        sent = body if hub.cut_after is None else body[: max(hub.cut_after - first, 0)]
        hub.sent.append((name, first, len(sent)))
        return self.reply(206 if self.headers["Range"] else 200, sent, length=len(body))

    def reply(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
