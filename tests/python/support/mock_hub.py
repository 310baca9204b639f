"""A Hugging Face Hub on loopback that serves one repository from a folder."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants, hf_api

NAME = "team/model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.requests, self.waits = {}, [], []
        self.authorizations = set()
        # From a request's path to the status and error code that it fails with, or None.
        self.failure = lambda path: None

    def publish(self, folder):
        self.main = f"{len(self.commits) + 1:040x}"
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[self.main] = {str(p.relative_to(folder)): p.read_bytes() for p in files}

    def answer(self, path):
        self.requests.append(path)
        if failure := self.failure(path):
            return failure[0], {"X-Error-Code": failure[1]}, b""
        if f"/{NAME}/" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        action, revision, *file = path.partition(f"/{NAME}/")[2].split("/", 2)
        commit = self.main if revision == "main" else revision
        files = self.commits[commit]
        if action == "tree":
            entries = [{"type": "file", "path": f, "size": len(files[f]), "oid": f} for f in files]
            return 200, {}, json.dumps(entries).encode()
        if (content := files.get(file[0])) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.authorizations.add(self.headers["Authorization"])
        status, headers, body = self.server.answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """Points huggingface_hub at a new mock, with an empty cache and no token."""
    with MockHub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # The client's pauses between attempts are recorded, and not taken.
        clock = SimpleNamespace(sleep=hub.waits.append)
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        huggingface_hub.close_session()
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        try:
            yield hub
        finally:
            huggingface_hub.close_session()
            hub.shutdown()
            thread.join()
