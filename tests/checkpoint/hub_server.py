"""As much of the Hugging Face Hub as its client needs to download a model, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.downloads = []
        self.halfway, self.go_on = threading.Event(), threading.Event()
        """A shard stops halfway while `go_on` is clear."""
        self.go_on.set()

    def push(self, name, folder, ref="main"):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[name, ref] = self.refs[name, commit] = commit
        return commit

    @property
    def shards_sent(self):
        return sorted(file for file in self.downloads if file.endswith(".safetensors"))

    def handle_error(self, *_):
        """Clients are killed on purpose."""


def describe(file, data):
    entry = {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if file.endswith(".safetensors"):
        sha256 = hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 134}
    return entry


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, owner, model, action, revision, *rest = path.split("/")
        name = f"{owner}/{model}"
        if (commit := hub.refs.get((name, revision))) is None:
            code = "RevisionNotFound" if (name, "main") in hub.refs else "RepoNotFound"
            return self.reply(b"{}", 404, {"X-Error-Code": code})
        files = hub.commits[commit]
        if action == "revision":
            return self.reply(json.dumps({"id": name, "sha": commit}).encode())
        if action == "tree":
            return self.reply(json.dumps([describe(*each) for each in files.items()]).encode())
        [file] = rest
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
            return self.reply(files[file][int(span[1]) : int(span[2]) + 1], 206)
        entry = describe(file, files[file])
        if self.command == "GET":
            hub.downloads.append(file)
        headers = {"X-Repo-Commit": commit, "ETag": entry.get("lfs", entry)["oid"]}
        return self.reply(files[file], 200, headers, pause="lfs" in entry)

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=(), pause=False):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if pause:
                self.server.halfway.set()
                self.server.go_on.wait()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
