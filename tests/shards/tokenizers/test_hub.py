"""Hub ids, against a Hub on the loopback address."""

import contextlib
import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import errors

from tests.models import ROOT, model
from tests.shards import ggufs
from tests.shards.mistral_files import mistral_file

COMMIT = "c0" * 20
SCRIPT = """
import sys, tokenlane
try:
    print(tokenlane.TokenCounter(sys.argv[1], revision=sys.argv[2] or None).count(["Hi a"]))
except tokenlane.SetupError as error:
    print(error)
"""
CHAT = SCRIPT.replace('"Hi a"', '{"messages": [{"role": "user", "content": "Hi"}]}')
OTHER_TOOL = """
import sys, huggingface_hub
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns="tokenizer*"))
"""
AS_VLLM = """
import sys
from shards.tokenizers.loading import Loading
from tests.shards.folders import bound
binding = bound(sys.argv[1], Loading(auto_tokenizer=True, mistral_beside_weights=True))
print(binding.family, binding.model_type)
"""


class Hub(BaseHTTPRequestHandler):
    """Serves its files as org/open, and their listing alone as org/gated.

    `failures` has the statuses to answer with first, by method and the last part of the path.
    """

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.paths.append(path)
        if statuses := self.server.failures.get((self.command, path.rpartition("/")[2])):
            self.answer(statuses.pop())
        elif "/org/open" not in path and "/org/gated" not in path:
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
        elif path.endswith(".gguf"):
            self.stream(files[path.partition(f"{COMMIT}/")[2]])
        else:
            self.answer(200, files[path.rpartition("/")[2]])

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{oid(body)}"', "X-Repo-Commit": COMMIT, "X-Error-Code": code}
        for name, value in (headers | {"Retry-After": 0}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def stream(self, head):
        """Send a range of a 40 GB file, or all of it until the client hangs up."""
        asked = self.server.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), int(asked[2]) + 1) if asked else (0, 40 << 30)
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for offset in range(start, stop, 1 << 16):
                size = min(1 << 16, stop - offset)
                self.wfile.write(head[offset : offset + size].ljust(size, b"\0"))
                self.server.sent += size

    def log_message(self, *arguments):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.sent, server.takes_ranges, server.failures = [], 0, True, {}
        server.files = {path.name: path.read_bytes() for path in Path(model("tiny")).iterdir()}
        server.files["model.safetensors"] = b"w"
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

    def run(name, port, revision="", script=SCRIPT, **settings):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", script, name, revision]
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


@pytest.mark.parametrize("revision", ["", COMMIT])
def test_a_tokenizer_that_came_in_part_is_an_error_until_it_is_whole(load, hub, revision):
    hub.files["chat_template.jinja"] = b"{{ messages[0].content }} a a"
    hub.failures["GET", "chat_template.jinja"] = [403]
    assert re.search("chat_template.jinja.*HTTP 403", load("org/open", hub.server_port, revision, CHAT))
    assert "cannot load" in load("org/open", hub.server_port, revision, CHAT, HF_HUB_OFFLINE="1")
    assert load("org/open", hub.server_port, revision, CHAT) == "[3]"
    assert load("org/open", hub.server_port, revision, CHAT, HF_HUB_OFFLINE="1") == "[3]"


def test_a_file_that_has_left_the_cache_is_missed_offline(load, hub, dead_port, tmp_path):
    hub.files["chat_template.jinja"] = b"{{ messages[0].content }} a a"
    assert load("org/open", hub.server_port, script=CHAT) == "[3]"
    next(tmp_path.rglob("chat_template.jinja")).unlink()
    assert "cannot load" in load("org/open", dead_port, script=CHAT)


@pytest.mark.parametrize(("other", "expected"), [("README.md", "[9]"), ("chat_template.jinja", "cannot load")])
def test_another_tools_download_works_offline_if_it_has_the_whole_tokenizer(load, hub, dead_port, other, expected):
    if other != "README.md" and not hasattr(errors, "IncompleteSnapshotError"):
        pytest.skip("this release of the Hub's client keeps no listing, so nothing shows that a file is absent")
    hub.files[other] = b"{{ messages[0].content }} a a"
    load("org/open", hub.server_port, script=OTHER_TOOL)
    assert load("org/open", dead_port, script=CHAT).startswith(expected)


def test_a_rate_limit_is_waited_out_unless_the_cache_has_the_tokenizer(load, hub):
    hub.failures = {("GET", "open"): [429, 429], ("HEAD", "tokenizer.json"): [429], ("GET", "tokenizer.json"): [429]}
    assert load("org/open", hub.server_port) == "[2]"
    assert not any(hub.failures.values())
    hub.failures = {("GET", "open"): [429, 429]}
    assert load("org/open", hub.server_port) == "[2]"
    assert hub.failures == {("GET", "open"): [429]}


def fetched(hub):
    return {path.partition(f"/resolve/{COMMIT}/")[2] for path in hub.paths} - {""}


def test_only_the_vocabulary_that_is_loaded_is_fetched(load, hub):
    hub.files["tokenizer.model.v3"] = mistral_file("v3").read_bytes()
    hub.files |= {"config.json": b'{"model_type": "mistral"}', "model.gguf": b""}
    assert load("org/open", hub.server_port) == "[2]"
    assert fetched(hub) == {"tokenizer.json", "tokenizer_config.json", "config.json"}


def test_a_server_chooses_mistrals_file_by_the_listing(load, hub, dead_port):
    hub.files["tokenizer.model.v3"] = mistral_file("v3").read_bytes()
    hub.files |= {"config.json": b'{"model_type": "mistral"}', "consolidated.safetensors": b"w"}
    for port in (hub.server_port, dead_port):
        assert load("org/open", port, script=AS_VLLM) == "sentencepiece mistral"
    assert "consolidated.safetensors" not in fetched(hub)


def test_a_repository_with_no_tokenizer_json(load, hub, dead_port):
    hub.files = {"tokenizer.model.v3": mistral_file("v3").read_bytes(), "consolidated.safetensors": b"w"}
    assert [load("org/open", port) for port in (hub.server_port, dead_port)] == ["[2]", "[2]"]


@pytest.fixture
def quantized(hub, tmp_path):
    """A repository of GGUF files, whose metadata takes more than one request."""
    head = ggufs.tiny(tmp_path / "head.gguf", **{"general.description": "x" * (5 << 20)}).read_bytes()
    names = ["m-F16.gguf", "m-Q4_K_M.gguf", "Q8/m-Q8_0-00001-of-00002.gguf", "Q8/m-Q8_0-00002-of-00002.gguf"]
    hub.files = dict.fromkeys([*names, "mmproj-F16.gguf"], head)
    return hub


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_only_the_head_of_one_gguf_file_is_read(load, quantized, takes_ranges):
    quantized.takes_ranges = takes_ranges
    quantized.failures["GET", "m-Q4_K_M.gguf"] = [429]  # which is waited out
    assert load("org/open", quantized.server_port) == "[2]"
    assert fetched(quantized) == {"m-Q4_K_M.gguf"}
    assert quantized.sent < (9 if takes_ranges else 64) << 20


def test_the_head_of_a_gguf_file_is_read_only_once(load, quantized, dead_port):
    load("org/open", quantized.server_port)
    quantized.paths.clear()
    assert [load("org/open", port) for port in (quantized.server_port, dead_port)] == ["[2]", "[2]"]
    assert load("org/open", dead_port, COMMIT, HF_HUB_OFFLINE="1") == "[2]"
    assert fetched(quantized) == set()


@pytest.mark.parametrize("name", ["org/open:q8_0", "org/open/Q8/m-Q8_0-00002-of-00002.gguf"])
def test_a_gguf_file_by_its_quantization_or_its_path(load, quantized, name):
    assert load(name, quantized.server_port) == "[2]"
    assert fetched(quantized) == {"Q8/m-Q8_0-00001-of-00002.gguf"}


def test_a_gguf_file_that_cannot_be_had_names_the_cause(load, quantized, tmp_path):
    assert "no GGUF model 'Q2_K'; it has " in load("org/open:Q2_K", quantized.server_port)
    assert "gated; accept its terms" in load("org/gated", quantized.server_port)
    quantized.files["other-Q4_K_M.gguf"] = b""
    assert "several models" in load("org/open", quantized.server_port, HF_HUB_CACHE=str(tmp_path / "new"))
