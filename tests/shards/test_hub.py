"""Hub ids, against a Hub on the loopback address."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.models import ROOT, model

COMMIT = "c0" * 20
SCRIPT = """
import sys, shards
try:
    print(shards.TokenCounter(sys.argv[1], revision=sys.argv[2] or None).count(["Hi a"]))
except shards.SetupError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    """Serves the tiny tokenizer as org/open, and its listing alone as org/gated."""

    def do_GET(self):
        files = {path.name: path.read_bytes() for path in Path(model("tiny")).iterdir()} | {"model.safetensors": b"w"}
        path = self.path.partition("?")[0]
        self.server.paths.append(path)
        if "/org/open" not in path and "/org/gated" not in path:
            self.answer(401, code="RepoNotFound")
        elif path.endswith("/revision/v9"):
            self.answer(404, code="RevisionNotFound")
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": oid(data)} for name, data in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.answer(200, json.dumps({"id": "org/open", "sha": COMMIT, "siblings": siblings}).encode())
        elif "/org/gated" in path:
            self.answer(403, code="GatedRepo")
        else:
            self.answer(200, files[path.rpartition("/")[2]])

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{oid(body)}"', "X-Repo-Commit": COMMIT, "X-Error-Code": code}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def dead_port():
    """A port that is ours, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def silent_port():
    """A port that takes every connection and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as held:
        yield held.getsockname()[1]


@pytest.fixture
def load(tmp_path):
    """The Hub's client reads its settings on import, so each load is a new process."""

    def run(name, port, revision="", **settings):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", SCRIPT, name, revision]
        done = subprocess.run(
            command, env=environment | settings, cwd=ROOT, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        (line,) = done.stdout.splitlines()
        return line

    return run


def test_a_model_is_fetched_without_its_weights_and_then_works_offline(load, hub, dead_port, silent_port):
    assert load("org/open", hub.server_port) == "[2]"
    assert not any("safetensors" in path for path in hub.paths)
    assert load("org/open", dead_port) == "[2]"
    assert load("org/open", dead_port, HF_HUB_OFFLINE="1") == "[2]"
    assert load("org/open", silent_port, COMMIT) == "[2]"
    assert load("org/open", silent_port, HF_HUB_ETAG_TIMEOUT="1") == "[2]"


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("org/gated", "", "gated; accept its terms"),
        ("org/absent", "", "has not found it"),
        ("org/open", "v9", "no revision 'v9'"),
        ("a/b/c", "", "not a folder, a file"),
    ],
)
def test_a_model_that_cannot_be_had_names_the_cause(load, hub, name, revision, cause):
    assert cause in load(name, hub.server_port, revision)


@pytest.mark.parametrize("settings", [{}, {"HF_HUB_OFFLINE": "1"}])
def test_no_network_names_the_cause(load, dead_port, settings):
    assert "the Hub cannot be reached" in load("org/open", dead_port, **settings)


def test_a_network_that_never_answers_names_the_cause(load, silent_port):
    assert "cannot be reached (ReadTimeout" in load("org/open", silent_port, HF_HUB_ETAG_TIMEOUT="1")
