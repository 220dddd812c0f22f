"""A stand-in for the Hugging Face Hub on loopback, with the routes that `snapshot_download` uses."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub:
    def __init__(self):
        self.url = None
        self.main = {}  # each repository's newest commit
        self.files = {}  # each commit's files, by name
        self.gated = set()
        self.requests = []

    def push(self, name, folder):
        commit = hashlib.sha1(f"{name} {len(self.files)}".encode()).hexdigest()
        files = [file for file in folder.rglob("*") if file.is_file()]
        self.files[commit] = {str(file.relative_to(folder)): file.read_bytes() for file in files}
        self.main[name] = commit
        return commit

    def answer(self, path):
        """The status, the headers and the body."""
        self.requests.append(path)
        owner, repository, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        name = f"{owner}/{repository}"
        if name not in self.main:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        route, revision, *file = rest or ["revision", "main"]
        commit = self.main[name] if revision == "main" else revision
        if commit not in self.files:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.files[commit]
        if route == "revision":
            return 200, {}, json.dumps({"id": name, "sha": commit}).encode()
        if route == "tree":
            tree = [dict(type="file", path=key, size=len(body), oid=_etag(body)) for key, body in files.items()]
            return 200, {}, json.dumps(tree).encode()
        if name in self.gated:  # As on the real Hub, anyone may list the files.
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        body = files[file[0]]
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_etag(body)}"'}, body


def _etag(body):
    return hashlib.sha1(body).hexdigest()


@contextmanager
def serve_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
