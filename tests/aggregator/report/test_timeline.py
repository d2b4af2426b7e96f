import random

import pytest

from tests.aggregator.report.records import closed_loop, message
from tests.support import MS, record


def test_four_token_chunks_every_40_ms_are_100_tokens_a_second(report_of):
    chunks = [{"t_ns": 40 * n * MS, "content": " a" * 4} for n in range(1, 126)]
    data = report_of([record("a", chunks=chunks, end_ns=5000 * MS)])
    assert [(part["start_s"], part["output_tokens_per_s"], part["concurrency"]) for part in data["slices"]] == [
        (second, 100, 1) for second in range(5)
    ]
    assert sum(part["output_tokens"] for part in data["slices"]) == data["metrics"]["osl"]["total"] == 500


@pytest.mark.parametrize("seed", range(5))
def test_slices_agree_with_a_plain_loop(run_of, seed):
    chance, lines = random.Random(seed), []
    origin = chance.choice([0, -(10**9), 1_700_000_000 * 10**9])
    for n in range(60):
        start = origin + chance.randrange(4000) * MS
        times = sorted(start + ms * MS for ms in chance.sample(range(1, 2000), chance.randrange(6)))
        chunks = [{"t_ns": time, "content": chance.choice([" a", " a a a", " é", "世界"])} for time in times]
        ending = chance.choice([{}, {}, {}, {"cancelled": True}, {"error": "x"}])
        lines.append(record(str(n), start_ns=start, end_ns=start + 2000 * MS, chunks=chunks, **ending))
    run = run_of(lines)
    data = run.report(slice=chance.choice(["130ms", 0.5, "2s"])).to_dict()
    first = min(line["start_ns"] for line in lines)
    for part in data["slices"]:
        since = first + round(part["start_s"] * 1e9)
        until = since + round(part["duration_s"] * 1e9)
        tokens = busy = ok = failed = 0
        for line in lines:
            row, sizes = (
                run.get(line["id"]),
                {chunk["t_ns"]: len(chunk["content"].encode()) for chunk in line["chunks"]},
            )
            if row.status != "failed":
                tokens += sum(row.osl * size / sum(sizes.values()) for at, size in sizes.items() if since < at <= until)
            busy += max(0, min(until, row.end_ns) - max(since, row.start_ns))
            ok += row.status == "ok" and since < row.end_ns <= until
            failed += row.status == "failed" and since < row.end_ns <= until
        found = part["output_tokens"], part["concurrency"], part["requests_per_s"] * part["duration_s"], part["failed"]
        assert found == pytest.approx((tokens, busy / (until - since), ok, failed))
    for name in ("duration_s", "requests_per_s", "input_tokens_per_s", "output_tokens_per_s", "concurrency"):
        overall = data["throughput"][name]
        total = sum(part[name] * (1 if name == "duration_s" else part["duration_s"]) for part in data["slices"])
        assert total == pytest.approx(overall * (1 if name == "duration_s" else data["throughput"]["duration_s"]))


def test_a_reply_that_was_not_streamed_is_spread_evenly(report_of):
    whole = {"response": {"choices": [{"message": {"content": " a" * 30}}]}, "chunks": []}
    data = report_of([record("a", end_ns=3000 * MS, **whole), record("b", 5000, 1000, tokens=1)])
    assert [part["output_tokens"] for part in data["slices"]] == pytest.approx([10, 10, 10, 0, 0, 1])


def test_steady_state_leaves_out_the_ramp_and_the_straggler(run_of):
    ramp = [line for users in range(1, 8) for line in closed_loop(users, 1, 1000 * (users - 1))]
    straggler = record("late", 26_000, tpot_ms=20_000, tokens=10)
    report = run_of([*ramp, *closed_loop(8, 20, 7000), straggler]).report()
    data = report.to_dict()
    steady = data["steady_state"]
    assert data["throughput"]["output_tokens_per_s"] < 10
    assert (steady["output_tokens_per_s"], steady["requests_per_s"], steady["concurrency"]) == pytest.approx(
        (80, 8, 8), rel=0.01
    )
    assert steady["start_s"] == 7 and steady["duration_s"] >= 19
    assert "Steady state    8.00 requests/s" in str(report)


def test_steady_state_of_one_user_leaves_out_a_straggler(report_of):
    data = report_of([*closed_loop(1, 20), record("late", 20_000, tpot_ms=9000)])
    assert data["steady_state"]["output_tokens_per_s"] == pytest.approx(10)


def test_steady_state_finds_the_rate_of_random_arrivals(report_of):
    chance, now, lines = random.Random(4), 0, []
    for n in range(1000):
        now += chance.expovariate(1 / 20)
        lines.append(record(str(n), now, 500, 1000, 5))
    data = report_of(lines)
    assert data["steady_state"]["requests_per_s"] == pytest.approx(1000 / now * 1000, rel=0.05)
    assert data["throughput"]["requests_per_s"] < 0.9 * data["steady_state"]["requests_per_s"]


def test_too_few_requests_have_no_steady_state(report_of):
    assert report_of(closed_loop(1, 4))["steady_state"] is None
    instant = report_of([record(str(n), tokens=0) for n in range(9)])
    assert (instant["steady_state"], instant["slices"], instant["throughput"]["requests_per_s"]) == (None, [], None)


def test_a_long_window_has_a_bounded_number_of_slices(run_of):
    run = run_of([record("a"), record("b", 86_400_000)])
    assert [part["duration_s"] for part in run.report().to_dict()["slices"]][:85] == [1000] * 85
    data = run.report(slice="1ms").to_dict()
    assert len(data["slices"]) <= 10_000 and "slices are 10 s wide" in message(data, "slices_widened")
    assert sum(part["output_tokens"] for part in data["slices"]) == pytest.approx(10)
