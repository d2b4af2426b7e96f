"""`drain --follow`, progress and Prometheus."""

import json
import math
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from aggregator.integrations.prometheus import Collector, serve
from aggregator.store import journal
from tests.support import COMMAND, MS, chat, tokenlane
from tokenlane import Aggregator, SetupError

# Stands in for long work: the command, with no wait before it shows progress, and a refresh after each unit.
IMPATIENT = """
import time
from aggregator.cli import main, progress
from aggregator.counting import units
progress.QUIET_S = progress.LINE_EVERY_S = 0
land = units.store_rows
units.store_rows = lambda *arguments: (land(*arguments), time.sleep(0.6))
main()
"""


def send(agg, count, **finish):
    for n in range(count):
        request = agg.request(chat(), t_ns=n * MS)
        for token in range(3):
            request.chunk(" a", t_ns=(n + 100 + 10 * token) * MS)
        request.finish(t_ns=(n + 120) * MS, **finish)


class Screen:
    """What a command writes to standard error, which is a terminal or a pipe."""

    def __init__(self, process, descriptor):
        self.process, self._descriptor, self.raw = process, descriptor, b""

    def wait_for(self, pattern):
        deadline = time.monotonic() + 120
        while not (found := re.search(pattern, re.sub(r"\x1b\[[\d;?]*\w", "", self.raw.decode(errors="replace")))):
            assert time.monotonic() < deadline and self._read(), self.raw[-2000:]
        return found

    def _read(self):
        with suppress(OSError):  # how a terminal ends
            if not select.select([self._descriptor], [], [], 1)[0]:
                return True
            self.raw += (more := os.read(self._descriptor, 1 << 16))
            return bool(more)

    def result(self):
        while self._read():
            pass
        return self.process.wait(120), json.loads(self.output.read_text())


@pytest.fixture
def started(tmp_path):
    @contextmanager
    def start(command, terminal):
        ours, theirs = pty.openpty() if terminal else os.pipe()
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}
        with (tmp_path / "out").open("w") as output:
            process = subprocess.Popen([*map(str, command), "--json"], stdout=output, stderr=theirs, env=environment)
        os.close(theirs)
        screen = Screen(process, ours)
        screen.output = tmp_path / "out"
        try:
            yield screen
        finally:
            process.kill()
            process.wait()
            os.close(ours)

    return start


@pytest.fixture
def runner(tiny, tmp_path):
    with Aggregator(tiny, tmp_path / "run", live="off", drain_on_exit=False) as agg:
        yield agg


def test_a_terminal_shows_figures_and_warnings_while_the_run_goes_on(started, runner, tmp_path):
    with started([*COMMAND, "drain", runner.run_dir, "--follow", "--html", tmp_path / "page"], True) as screen:
        screen.wait_for(r"Writers +1 open")
        send(runner, 30, usage={"prompt_tokens": 9000, "completion_tokens": 700})
        for shown in ("warning: count_mismatch", r"TPOT \(ms\) +30 +10.00", "Requests +30 ok", "Backlog +0"):
            screen.wait_for(shown)
        runner.close()
        status, data = screen.result()
    assert (status, data["requests"]["ok"]) == (0, 30)
    assert screen.raw.rfind(b"\x1b[?25h") > screen.raw.rfind(b"\x1b[?25l"), "the cursor stays hidden"
    assert "count_mismatch" in (tmp_path / "page").read_text()


def test_a_log_gets_plain_lines_and_ctrl_c_gets_a_report(started, runner):
    with started([sys.executable, "-c", IMPATIENT, "drain", runner.run_dir, "--follow"], False) as screen:
        send(runner, 5)
        screen.wait_for(r"counted 5 \(5 ok\); mean TTFT 100.0 ms, TPOT 10.00 ms; .* backlog 0\n")
        screen.process.send_signal(signal.SIGTERM)
        status, data = screen.result()
    assert (status, data["requests"]["ok"]) == (3, 5)
    lines = screen.raw.splitlines()
    assert b"\x1b" not in screen.raw and len(lines) == len(set(lines))


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_progress_and_time_left(started, runner, terminal):
    send(runner, total := 3 * journal.UNIT_RECORDS)
    runner.close()
    with started([sys.executable, "-c", IMPATIENT, "report", runner.run_dir, "--shards", 0], terminal) as screen:
        screen.wait_for(rf"counted [1-9][\d,]* of {total:,}, \d:\d\d:\d\d left")
        assert screen.result()[0] == 0
    assert (b"\x1b" in screen.raw) == terminal


def scrape(url):
    text = build_opener(ProxyHandler({})).open(url, timeout=60).read().decode()
    families = list(text_string_to_metric_families(text))
    assert all(family.name.startswith("tokenlane_") and family.documentation for family in families)
    return {(s.name.removeprefix("tokenlane_"), *s.labels.values()): s.value for f in families for s in f.samples}


def test_prometheus_gets_an_aggregator_s_snapshot_in_base_units(runner):
    with serve(runner, 0) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert math.isnan(scrape(server.url)["time_to_first_token_seconds", "0.5"])
        send(runner, 4)
        runner.request(chat(), t_ns=0).fail("no", t_ns=MS)
        runner.request(chat())
        assert scrape(server.url)["backlog_requests",] == 5
        isl = runner.drain().to_dict()["metrics"]["isl"]["total"]
        found = scrape(server.url)
    expected = {
        ("requests_total", "ok"): 4,
        ("requests_total", "failed"): 1,
        ("input_tokens_total",): isl,
        ("output_tokens_total",): 12,
        ("open_requests",): 1,
        ("backlog_requests",): 0,
        ("time_to_first_token_seconds", "0.99"): 0.1,
        ("time_per_output_token_seconds_sum",): 0.04,
        ("request_duration_seconds_count",): 4,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    with pytest.raises(OSError):
        scrape(server.url)


def test_the_collector_joins_a_runner_s_own_registry(runner):
    (registry := CollectorRegistry(auto_describe=True)).register(Collector(runner))
    runner.request(chat())
    assert registry.get_sample_value("tokenlane_open_requests") == 1


def test_a_following_drain_serves_on_loopback_only(started, runner):
    with started([*COMMAND, "drain", runner.run_dir, "--follow", "--prometheus", 0], False) as screen:
        url = screen.wait_for(r"serving (\S+)\n")[1]
        sockets = psutil.Process(screen.process.pid).net_connections()
        assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
        send(runner, 30, usage={"prompt_tokens": 9000, "completion_tokens": 700})
        deadline = time.monotonic() + 120
        while (found := scrape(url))["requests_total", "ok"] < 30:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert found["warning", "count_mismatch"] == 1
        runner.close()
        assert screen.result()[0] == 0


def test_a_bad_address_is_named(runner):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="in use"):
        serve(runner, taken.getsockname()[1])
    with pytest.raises(SetupError, match="bad port"):
        serve(runner, 70000)
    assert "HOST:PORT" in tokenlane("drain", runner.run_dir, "--prometheus", "web", status=2).stderr


def test_without_the_extra_one_line_names_it(runner):
    script = "import sys; sys.modules['prometheus_client'] = None; from aggregator.cli import main; main()"
    command = [sys.executable, "-c", script, "drain", runner.run_dir, "--prometheus", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and "'.[prometheus]'" in line
