"""How the proxy's command starts and ends."""

import json
import os
import pty
import re
import resource
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from aggregator.integrations.proxy import sockets
from tests.aggregator.integrations.server import free_port
from tests.aggregator.integrations.test_proxy import BODY, PATH, proxy
from tests.processes import running, started
from tests.support import COMMAND
from tokenlane import open_run


def send(url, count):
    with httpx.Client(trust_env=False, headers={"Connection": "close"}) as client:
        for _ in range(count):
            assert client.post(url + PATH, content=BODY).status_code == 200


def url_in(text):
    return re.search(r"listening on (\S+)", text)[1]


@contextmanager
def alone(server, tiny, folder, *flags, before=(), **keywords):
    """Run a proxy in its own process group, and check that it leaves no temporary run."""
    (temporary := folder / "tmp").mkdir()
    command = [*before, *COMMAND, "proxy", server.url, "--listen", 0, "-t", tiny, *flags]
    environment = os.environ | {"TMPDIR": str(temporary), "TERM": "xterm"}
    with started(*command, cwd=folder, env=environment, start_new_session=True, **keywords) as process:
        yield process
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("flags", [(), ("--out", "run", "--workers", 2)], ids=["no run", "a run of two workers"])
def test_sighup_stops_and_reports(server, tiny, tmp_path, flags):
    with alone(server, tiny, tmp_path, "--json", *flags) as process:
        send(url_in(process.stderr.readline()), 20)
        children = psutil.Process(process.pid).children()
        for _ in range(2):  # one from the terminal, and one from its shell
            os.killpg(process.pid, signal.SIGHUP)
        out, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    assert json.loads(out)["requests"]["ok"] == 20 and not any(map(running, children))


@pytest.mark.parametrize("kind", ["terminal", "pipe"])
def test_a_report_whose_reader_has_gone_is_saved(server, tiny, tmp_path, kind):
    ours, theirs = pty.openpty() if kind == "terminal" else os.pipe()
    with alone(server, tiny, tmp_path, "--html", "page.html", stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with open(ours, errors="replace") as screen:
            url = url_in(screen.readline())
            send(url, 20)
        send(url, 80)  # the live view writes on meanwhile
        os.killpg(process.pid, signal.SIGHUP)
        assert process.wait(60) == 0
    assert "100 ok" in (tmp_path / f"tokenlane-proxy-{process.pid}.txt").read_text()
    assert (tmp_path / "page.html").stat().st_size


def test_under_nohup_it_goes_on(server, tiny, tmp_path):
    with alone(server, tiny, tmp_path, "--json", before=["nohup"], stdin=subprocess.DEVNULL) as process:
        send(url := url_in(process.stderr.readline()), 50)
        command = psutil.Process(process.pid)
        for each in (command, *command.children()):
            with suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGHUP)
        send(url, 50)
        process.terminate()
        assert json.loads(process.communicate(timeout=60)[0])["requests"]["ok"] == 100


def test_a_worker_that_gets_sighup_loses_nothing(server, tiny, tmp_path):
    with proxy(server.url, tiny, tmp_path) as it:
        [worker] = psutil.Process(it.process.pid).children()
        send(it.url, 20)
        worker.send_signal(signal.SIGHUP)
        report = json.loads(it.process.communicate(timeout=60)[0])
    assert report["complete"] and report["requests"]["ok"] == 20


@pytest.mark.parametrize("fate", ["moved", "replaced"])
def test_a_run_that_is_moved_or_removed_is_an_error(server, tiny, tmp_path, fate):
    run, moved = tmp_path / "run", tmp_path / "moved"
    with proxy(server.url, tiny, run) as it:
        send(it.url, 20)
        it.process.send_signal(signal.SIGSTOP)  # so that it adds no rows to a folder that is being removed
        run.rename(moved)
        if fate == "replaced":
            shutil.copytree(moved, run, ignore=shutil.ignore_patterns("writers", "roster", "rows"))
            shutil.rmtree(moved, ignore_errors=True)
        it.process.send_signal(signal.SIGCONT)
        assert any("was moved or removed" in line for line in it.process.stderr)
        send(it.url, 20)
        it.process.terminate()
        out, errors = it.process.communicate(timeout=60)
    assert (it.process.returncode, out) == (2, "") and "there is no report" in errors
    if fate == "moved":
        report = open_run(moved).report()
        assert report.requests.ok == 40 or not report.complete


def test_the_proxy_is_not_its_own_upstream_under_another_name(tiny):
    port = free_port()
    flags = "-t", tiny, "--listen", f"127.0.0.1:{port}"
    with started(*COMMAND, "proxy", f"http://127.1:{port}", *flags) as process:
        assert "own address" in process.stderr.readline()
        assert process.wait(60) == 2


def test_a_listener_on_every_address_is_reached_through_any_of_them():
    with socket.socket() as listener:
        listener.bind(("0.0.0.0", 0))  # it never listens
        port = listener.getsockname()[1]
        assert sockets.reaches("127.0.0.1", port, listener)
        assert not sockets.reaches("127.0.0.1", port - 1, listener)


def test_the_descriptor_limit_is_raised_where_there_is_no_hard_one(monkeypatch):
    """Linux allows no such limit, so this plays macOS."""
    limits = [256, resource.RLIM_INFINITY]

    def setrlimit(_, wanted):
        if not 0 <= wanted[0] <= 10_240:
            raise ValueError("current limit exceeds maximum limit")
        limits[:] = wanted

    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", setrlimit)
    sockets.raise_descriptor_limit()
    assert 8192 < limits[0] <= 10_240 and limits[1] == resource.RLIM_INFINITY
