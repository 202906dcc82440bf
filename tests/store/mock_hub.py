"""A model hub on loopback. Like a mirror, it serves files and no API."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repository, revision) -> commit
        self.files = {}  # commit -> name -> content
        self.tokens = {}  # gated repository -> the token that opens it
        self.failing = {}  # file name -> status
        self.names_errors = True  # a mirror drops the header that tells one 404 from another
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, files, revision="main"):
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[repository, revision] = self.commits[repository, commit] = commit
        self.files[commit] = files
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()

    @property
    def downloads(self):
        return sorted(path.rpartition("/")[2] for method, path in self.requests if method == "GET")


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        route = re.fullmatch("/(.+)/resolve/([^/]+)/(.+)", self.path)
        repository, revision, name = route.groups() if route else ("", "", "")
        commit = hub.commits.get((repository, revision))
        if (repository, "main") not in hub.commits:
            return self.refuse(401, "RepoNotFound")
        if repository in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[repository]}":
            return self.refuse(401, "GatedRepo")
        if commit is None:
            return self.refuse(404, "RevisionNotFound")
        if name in hub.failing:
            return self.refuse(hub.failing[name], "Failing")
        if name not in hub.files[commit]:
            return self.refuse(404, "EntryNotFound")
        content = hub.files[commit][name]
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)

    do_GET = do_HEAD

    def refuse(self, status, code):
        self.answer(status, {"X-Error-Code": code} if self.server.names_errors else {})

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        """Tests read stderr."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client reads its variables at import, so its constants are set in their place."""
    server = MockHub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()
    yield server
    server.stop()
    huggingface_hub.close_session()
