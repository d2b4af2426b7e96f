"""A real Dask scheduler and workers, on loopback."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.aggregator.runs import Sabotage, adds_up, backlog, drain, facts, undisturbed
from tests.processes import started, until
from tests.support import COMMAND
from tokenlane import SetupError, open_run

pytest.importorskip("distributed")


class Dask:
    def __init__(self, stack, folder):
        self._stack, self._folder, self.workers = stack, folder, {}
        path = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", 0, "--scheduler-file", path)
        until(lambda: path.exists() and path.read_text().rstrip().endswith("}"))
        self.address = json.loads(path.read_text())["address"]

    def _start(self, kind, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{kind}", *arguments, "--host", "127.0.0.1"]
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        dashboard = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return self._stack.enter_context(started(*command, *dashboard, cwd=self._folder, **quiet))

    def add_worker(self):
        worker = self._start("worker", self.address, "--nthreads", 1, "--no-nanny", "--local-directory", self._folder)
        self.workers[worker.pid] = worker


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    return Sabotage(tmp_path, monkeypatch)


@pytest.fixture
def dask(tmp_path, sabotage):
    with ExitStack() as stack:
        yield Dask(stack, tmp_path)


def test_two_workers_finish_though_one_is_killed_midway(tiny, tmp_path, sabotage, dask):
    texts = dict.fromkeys(range(100, 200), "WAIT")
    run = backlog(tiny, tmp_path / "run", range(200), texts=texts)
    dask.add_worker()
    dask.add_worker()
    with started(*COMMAND, "drain", run, "--dask", dask.address, "--json") as process:
        until(lambda: len(sabotage.waiting()) == 2)
        assert sabotage.waiting() == dask.workers.keys() and 0 < len(facts(run)) < 200
        dask.workers.popitem()[1].kill()
        sabotage.go()
        out, err = process.communicate(timeout=120)
    assert process.returncode == 0 and json.loads(out)["complete"], err
    assert facts(run) == undisturbed(tiny, range(200), texts)[0]


def test_without_workers_a_deadline_holds_and_a_dead_scheduler_is_told(tiny, tmp_path, dask):
    run = backlog(tiny, tmp_path / "run", range(20))
    early = drain(run, "--dask", dask.address, "--timeout", 2, status=3)
    assert adds_up(early) and early["requests"]["pending"] == 20
    impatient = "from aggregator import cli; from aggregator.drain import cluster; cluster._CONNECT_S = 4; cli.main()"
    with started(sys.executable, "-c", impatient, "drain", run, "--dask", dask.address) as process:
        assert "no workers" in process.stderr.readline()
        dask.scheduler.kill()
        _, err = process.communicate(timeout=120)
    assert process.returncode == 2 and "drain again" in err and "Traceback" not in err, err


def test_a_wrong_address_is_one_line(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("aggregator.drain.cluster._CONNECT_S", 0.5)
    run = backlog(tiny, tmp_path, range(5))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{deaf.getsockname()[1]}", "tpc://127.0.0.1:0", "127.0.0.1:port"):
            with pytest.raises(SetupError, match="no Dask scheduler answers"):
                open_run(run, dask=address).report()


def test_a_worker_that_does_not_see_the_run_says_so(tiny, tmp_path):
    from aggregator.drain import cluster

    job = open_run(backlog(tiny, tmp_path, range(5)))._sources.sources[0].folder.job
    with pytest.raises(SetupError, match="mount the run"):
        cluster._call("aggregator.counting.units:UnitCounter.run", job, None)
