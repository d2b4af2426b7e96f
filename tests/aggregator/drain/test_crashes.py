"""Whatever dies, ended requests are counted, once each."""

import json
import os
import signal
import time

import psutil
import pytest

from aggregator.counting import units
from aggregator.drain import backlog as draining
from aggregator.store import writers
from shards.pool import processes as pool
from tests.aggregator.runs import Sabotage, adds_up, backlog, drain, facts, send_units, undisturbed
from tests.processes import running, script, shards_of, started, until
from tests.support import COMMAND, codes
from tokenlane import Aggregator, open_run


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    return Sabotage(tmp_path, monkeypatch)


def reported(run, **options):
    return open_run(run, **options).report().to_dict()


def as_if_killed(run):
    """Take the close marker away, and return the last segment."""
    (folder,) = (run / "writers").iterdir()
    (folder / "state").write_bytes(writers.state(0, 0, False))
    return max(folder.glob("*.seg"))


def test_a_killed_runner_loses_nothing_older_than_a_second_and_leaves_no_shard(tiny, tmp_path):
    source = f"""
        from tokenlane import Aggregator
        from tests.aggregator.runs import send
        agg = Aggregator({tiny!r}, sys.argv[1], live="shard")
        agg.request({{"prompt": "open"}})
        if not os.fork():  # a child that lives on must not make its parent look alive
            sys.stdin.read()
            os._exit(0)
        for number in range(105):
            send(agg, number)
        print(flush=True)
        time.sleep(300)
    """
    with started(*script(tmp_path, source), tmp_path / "run") as runner:
        runner.stdout.readline()
        time.sleep(1)
        (shard,) = until(lambda: shards_of(runner.pid))
        runner.kill()
        runner.wait()
        until(lambda: not running(shard))
        data = drain(tmp_path / "run", "--follow", status=3)
    assert not data["complete"] and "writer_died" in codes(data) and "torn_record" not in codes(data)
    assert facts(tmp_path / "run") == undisturbed(tiny, range(105))[0]


@pytest.mark.parametrize("cut", [1, 9, 200])
def test_a_torn_last_unit_is_reported_and_skipped(tiny, tmp_path, cut):
    segment = as_if_killed(backlog(tiny, tmp_path, range(30)))
    os.truncate(segment, segment.stat().st_size - cut)
    data = reported(tmp_path)
    assert {"torn_record", "writer_died"} <= set(codes(data)) and data["requests"]["lost"] == 10
    assert facts(tmp_path) == undisturbed(tiny, range(20))[0]


@pytest.mark.parametrize("tail", [b"\xfeTL", bytes(4096)], ids=["part of a header", "zeros of a power cut"])
def test_a_tail_that_is_no_unit_is_reported_and_skipped(tiny, tmp_path, tail):
    with as_if_killed(backlog(tiny, tmp_path, range(30))).open("ab") as segment:
        segment.write(tail)
    assert "torn_record" in codes(reported(tmp_path)) and len(facts(tmp_path)) == 30


def test_a_damaged_header_or_body_costs_only_its_unit(tiny, tmp_path):
    (segment,) = backlog(tiny, tmp_path, range(30)).glob("writers/*/*.seg")
    data = bytearray(segment.read_bytes())
    data[5] ^= 1
    data[-5] ^= 1
    segment.write_bytes(data)
    data = reported(tmp_path)
    lost = data["requests"]["lost"]
    assert not data["complete"] and lost == data["requests"]["unreadable"] == 10
    assert facts(tmp_path) == undisturbed(tiny, range(10, 20))[0]


def test_rows_that_a_power_cut_left_unfinished_are_counted_again(tiny, tmp_path):
    drain(backlog(tiny, tmp_path, range(30)), "--shards", 1)
    before = reported(tmp_path)
    first, second, *_ = sorted(tmp_path.glob("rows/*/*/*.parquet"))
    os.truncate(first, 0)
    os.truncate(second, 100)
    assert reported(tmp_path) == before


def test_a_drain_past_its_deadline_adds_up_and_the_next_finishes(tiny, tmp_path, sabotage):
    run = backlog(tiny, tmp_path / "run", range(60), texts={35: "WAIT"})
    early = drain(run, "--shards", 1, "--timeout", 3, status=3)
    assert adds_up(early) and early["requests"]["total"] == 60 and early["requests"]["uncounted"] > 0
    assert not any(map(psutil.pid_exists, sabotage.waiting()))
    assert reported(run)["complete"] and facts(run) == undisturbed(tiny, range(60), {35: "WAIT"})[0]


@pytest.mark.parametrize(
    ("sent", "shards"), [(signal.SIGINT, 2), (signal.SIGTERM, 1), (signal.SIGINT, 0), (signal.SIGKILL, 2)]
)
def test_a_signal_stops_a_drain_and_leaves_no_process(tiny, tmp_path, sabotage, sent, shards):
    run = backlog(tiny, tmp_path / "run", range(60), texts={35: "WAIT"})
    with started(*COMMAND, "drain", run, "--json", "--shards", shards, start_new_session=True) as process:
        until(sabotage.waiting)
        children = shards_of(process.pid)
        os.killpg(process.pid, sent)  # as a terminal sends it
        out, err = process.communicate(timeout=60)
    assert len(children) == shards and "Traceback" not in err
    until(lambda: not any(map(running, children)))
    if sent != signal.SIGKILL:
        data = json.loads(out)
        assert process.returncode == 3 and adds_up(data) and data["requests"]["total"] == 60
    sabotage.go()
    assert reported(run)["complete"] and facts(run) == undisturbed(tiny, range(60), {35: "WAIT"})[0]


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_shard_is_replaced_and_its_unit_retried(tiny, tmp_path, sabotage, monkeypatch, sent):
    monkeypatch.setattr(pool, "STALL_S", 2.0)
    struck = []

    def strike(_):
        if not struck and (pids := sabotage.waiting()):
            struck.append(psutil.Process(pids.pop()))
            struck[0].send_signal(sent)
            sabotage.go()

    run = backlog(tiny, tmp_path / "run", range(40), texts={15: "WAIT"})
    open_run(run, shards=1)._sources.count(watch=strike)
    assert not running(struck[0]) and shards_of() == []
    assert facts(run) == undisturbed(tiny, range(40), {15: "WAIT"})[0]


def assert_only_marked(tiny, run, data, number, cause):
    rows, (expected, _) = facts(run), undisturbed(tiny, range(8))
    marked, _ = rows.pop(number), expected.pop(number)
    assert rows == expected
    assert (marked["id"], marked["isl"], marked["ttft_ms"]) == (f"r{number}", None, 20) and cause in marked["problem"]
    assert not data["complete"] and data["requests"]["uncounted"] == 1
    assert any(f"r{number}" in warning["message"] for warning in data["warnings"])


def test_a_request_that_kills_its_drain_and_then_its_shards_is_found_and_marked(tiny, tmp_path, sabotage):
    run = backlog(tiny, tmp_path / "run", range(8), unit=4, texts={5: "CRASH"})
    with started(*COMMAND, "drain", run) as first:  # a small job, so it counts in its own process
        assert first.wait(120) == -signal.SIGSEGV
    assert_only_marked(tiny, run, drain(run, status=3), 5, "Segmentation fault")


def test_a_request_that_raises_in_the_lane_is_found_and_marked(tiny, monkeypatch):
    from shards.counter import TokenCounter

    count = TokenCounter.count
    monkeypatch.setattr(
        TokenCounter, "count", lambda self, items: count(self, items) * (1 // ("BAD" not in str(items)))
    )
    with Aggregator(tiny) as agg:
        send_units(agg, range(8), texts={3: "BAD"})
        until(lambda: agg.snapshot()["backlog"] == 0)
    assert_only_marked(tiny, agg.run_dir, agg.drain().to_dict(), 3, "ZeroDivisionError")


def test_a_record_that_cannot_even_be_read_is_marked_by_its_number(tiny, tmp_path, monkeypatch):
    rows = units.UnitCounter.rows

    def fails_on_the_third(self, piece, *others):
        if piece.start <= 2 - piece.unit.first < piece.stop and not piece.unread:
            raise MemoryError
        return rows(self, piece, *others)

    monkeypatch.setattr(units.UnitCounter, "rows", fails_on_the_third)
    data = reported(backlog(tiny, tmp_path, range(8)))
    assert (data["requests"]["total"], data["requests"]["unreadable"]) == (7, 1)
    assert any("record 3" in warning["message"] for warning in data["warnings"])


def test_the_unit_of_a_drain_that_is_stopped_is_counted_by_another(tiny, tmp_path, sabotage, monkeypatch):
    monkeypatch.setattr(draining, "_CLAIM_PATIENCE_S", 0.2)
    run = backlog(tiny, tmp_path / "run", range(40), texts={15: "WAIT"})
    with started(*COMMAND, "drain", run) as stopped:
        until(sabotage.waiting)
        stopped.send_signal(signal.SIGSTOP)
        assert reported(run)["complete"]
        sabotage.go()
        stopped.send_signal(signal.SIGCONT)
        assert stopped.wait(120) == 0
    assert facts(run) == undisturbed(tiny, range(40), {15: "WAIT"})[0]
