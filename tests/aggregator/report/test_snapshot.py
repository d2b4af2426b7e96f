import random
import time

import pytest

from tests.aggregator.report.records import audited, message, usage
from tests.fixtures import fixture
from tests.models import model
from tests.support import codes, read_lines
from tokenlane import Aggregator


def replay(agg, *lines):
    for line in lines:
        request = agg.request(line["request"], id=line["id"], t_ns=line["start_ns"])
        for chunk in line["chunks"]:
            if "sse" in chunk:
                request.feed(chunk["sse"].encode(), t_ns=chunk["t_ns"])
            else:
                request.chunk(chunk.get("content"), reasoning=chunk.get("reasoning"), t_ns=chunk["t_ns"])
        request.finish(usage=line.get("usage"), finish_reason=line.get("finish_reason"), t_ns=line["end_ns"])


def said(caplog):
    return [entry.message for entry in caplog.records if "count_mismatch" in entry.message]


def test_the_lane_raises_the_wrong_tokenizer_while_the_test_runs(tiny, caplog):
    with Aggregator(tiny) as agg:
        replay(agg, audited("big", isl=7140, more_in=35921 - 7140))
        deadline = time.monotonic() + 120
        while not agg.snapshot()["warnings"] and time.monotonic() < deadline:
            time.sleep(0.02)
        assert "big (7,140 against 35,921)" in message(agg.snapshot(), "count_mismatch")
        replay(agg, *(audited(n, more_in=40 + n) for n in range(9)))
    assert len(said(caplog)) == 1


@pytest.mark.parametrize(("name", "first_alarm"), [("smollm2", None), ("qwen3", 1)])
def test_the_real_capture_request_by_request(name, first_alarm, caplog):
    alarms = []
    with Aggregator(model(name), live="off", shards=0) as agg:
        for count, line in enumerate(read_lines(fixture("runs/llama-server/requests.jsonl")), 1):
            replay(agg, line)
            agg.drain()
            alarms += [count] * len(agg.snapshot()["warnings"])
    assert alarms == (list(range(first_alarm, 21)) if first_alarm else [])
    assert len(said(caplog)) == bool(first_alarm)


def test_a_replys_offset_is_given_time_to_show_and_a_late_mismatch_stays(tiny, caplog):
    with Aggregator(tiny, live="off", shards=0) as agg:
        for n in range(4):
            replay(agg, audited(n, osl=10 + n, more_out=5))
            agg.drain()
        assert said(caplog) == []
        for more, expected in ((0, []), (25, ["count_mismatch"]), (0, ["count_mismatch"])):
            replay(agg, *(audited(n, 10 + n, osl=2, more_in=more) for n in range(600)))
            agg.drain()
            assert codes(agg.snapshot()) == expected


@pytest.mark.parametrize(("counts", "tokenized"), [("client", True), ("server", True), ("server", False)])
def test_running_figures_are_the_reports(tiny, counts, tokenized):
    chance = random.Random(5)
    with Aggregator(tiny if tokenized else None, live="off", shards=0, counts=counts, percentiles=[0, 100]) as agg:
        for n in range(60):
            osl, hidden = chance.randrange(8), chance.choice([None, 0, 30])
            line = audited(n, osl=osl, start_ms=chance.randrange(999), tpot_ms=chance.randrange(1, 9))
            for chunk in line["chunks"][: chance.randrange(3)]:
                chunk[chance.choice(["content", "reasoning"])] = " a a"
            line["usage"] = chance.choice([None, *[usage(n, osl + (hidden or 0) + chance.randrange(4), hidden)] * 5])
            replay(agg, line)
        data, live = agg.drain().to_dict(), agg.snapshot()
    assert live["requests"].items() <= data["requests"].items()
    assert live["throughput"].items() <= data["throughput"].items()
    for name, summary in live["metrics"].items():
        assert summary == pytest.approx(data["metrics"][name] | {"precision": 0.005}, rel=0.005)
        assert summary["mean"] == pytest.approx(data["metrics"][name]["mean"])
