"""Locust patches the standard library, so it runs in processes of its own."""

import json
import subprocess
import sys

import pytest

from tests.aggregator.integrations.server import free_port
from tests.support import tokenlane
from tokenlane import open_run

LOCUSTFILE = """
import locust
from tokenlane import Aggregator
from tokenlane import instrument, label

class Chat(locust.{user}):
    @locust.task
    def chat(self):
        self.client.get("/v1/models")
        for how in ("ok", "gzip", "busy", "drop", "stall"):
            body = dict(model=how, stream=True, messages=[dict(role="user", content="Hi")])
            with label(how):
                self.client.post("/v1/chat/completions", json=body, name=how)

instrument(Chat, Aggregator({tiny!r}, run_dir="run"))
"""
# The run ends once every user is waiting on its last request, so that no clock decides what was sent.
STOPPER = """
import gevent, pathlib

@locust.events.init.add_listener
def _(environment, **_):
    def stop():
        while not pathlib.Path("stalled").exists():
            gevent.sleep(0.05)
        environment.runner.quit()

    if not isinstance(environment.runner, locust.runners.WorkerRunner):
        gevent.spawn(stop)
"""


@pytest.mark.parametrize(("user", "processes"), [("FastHttpUser", 0), ("HttpUser", 2)])
def test_locust(server, tiny, tmp_path, user, processes):
    def note_stalls():
        if sum(body["model"] == "stall" for body in server.bodies) == 2:
            (tmp_path / "stalled").touch()

    server.sent = note_stalls
    (tmp_path / "locustfile.py").write_text(LOCUSTFILE.format(user=user, tiny=tiny) + STOPPER)
    options = ["--headless", "-u", "2", "-r", "2", "-H", server.url, "--json", "--exit-code-on-error", "0"]
    if processes:
        options += ["--processes", str(processes), "--master-bind-host", "127.0.0.1"]
        options += ["--master-bind-port", port := str(free_port()), "--master-port", port]
    done = subprocess.run(
        [sys.executable, "-m", "locust", *options], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    if not processes:  # a master may quit before its workers' last figures reach it
        failures = {entry["name"]: entry["num_failures"] for entry in json.loads(done.stdout)}
        assert failures == {"/v1/models": 0, "ok": 0, "gzip": 0, "busy": 2, "drop": 2}

    assert json.loads(tokenlane("drain", tmp_path / "run", "--json").stdout)["complete"]
    found = open_run(tmp_path / "run").query("select id, status, count(*) as n from requests group by all")
    expected = {"ok": "ok", "gzip": "ok", "busy": "failed", "drop": "failed", "stall": "unfinished"}
    assert {row["id"]: (row["status"], row["n"]) for row in found} == {id: (it, 2) for id, it in expected.items()}
