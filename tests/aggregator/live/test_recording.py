"""`Aggregator` in one process: what goes in comes out, once."""

import asyncio
import gc
import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aggregator.counting import units
from aggregator.live import lane
from tests.aggregator.runs import adds_up, facts, send, send_units, stored, undisturbed
from tests.fixtures import fixture
from tests.models import model
from tests.processes import output, shards_of, until
from tests.support import MS, chat, codes, frame, read_lines
from tokenlane import Aggregator, SetupError, open_run


def assert_expected(get):
    for expected in read_lines(fixture("runs/llama-server/expected.jsonl")):
        row = get(expected.pop("id"))
        assert {name: getattr(row, name) for name in expected} == pytest.approx(expected, rel=1e-9)


def test_a_real_capture_gives_its_figures_from_the_file():
    assert_expected(open_run(fixture("runs/llama-server/requests.jsonl"), tokenizer=model("smollm2")).get)


def test_a_real_capture_gives_its_figures_when_its_bytes_are_cut_anywhere():
    rng = random.Random(1)
    with Aggregator(model("smollm2")) as agg:
        for record in read_lines(fixture("runs/llama-server/requests.jsonl")):
            request = agg.request(record["request"], id=record["id"], t_ns=record["start_ns"])
            early = b""
            chunks = [(chunk["t_ns"], chunk["sse"].encode()) for chunk in record["chunks"]]
            for (time, data), (_, following) in zip(chunks, [*chunks[1:], (0, b"")], strict=True):
                # A read may also bring the start of the next frame, which it does not complete.
                data, early = data[len(early) :], following[: rng.randrange(12)]
                data += early
                cuts = sorted(rng.choices(range(len(data) + 1), k=rng.choice([0, 2, 30])))
                for start, stop in zip([0, *cuts], [*cuts, len(data)], strict=True):
                    request.feed(data[start:stop], t_ns=time)
            request.finish(status=record["status"], t_ns=record["end_ns"])
    assert_expected(agg.get)


@pytest.mark.parametrize(
    "options", [{"live": "thread"}, {"live": "shard"}, {"live": "off", "shards": 1}, {"live": "off", "shards": 2}]
)
def test_the_lane_and_any_number_of_shards_give_the_same_rows(tiny, options):
    with Aggregator(tiny, **options) as agg:
        send_units(agg, range(300))
        if options["live"] != "off":
            until(lambda: agg.snapshot()["backlog"] == 0)
        report = agg.drain().to_dict()
    rows, expected = undisturbed(tiny, range(300))
    assert facts(agg.run_dir) == rows
    assert report["complete"] and report["metrics"] == approximately(expected["metrics"])
    assert shards_of() == []


def approximately(metrics):
    return {name: pytest.approx(figures) for name, figures in metrics.items()}


def test_each_way_to_record_a_reply(tiny):
    call = {"index": 0, "function": {"name": "one", "arguments": "{}"}}
    with Aggregator(tiny, live="off") as agg:
        raw, parsed, whole = (agg.request(chat(), id=id, t_ns=0) for id in ("raw", "parsed", "whole"))
        for at, delta in enumerate([{"reasoning": " a b"}, {"content": " a"}, {"tool_calls": [call]}], 1):
            raw.feed(bytearray(frame(**delta)), t_ns=at * MS)
            parsed.chunk(**delta, t_ns=at * MS)
        raw.feed("data: [DONE]\n\n")
        raw.finish(t_ns=4 * MS)
        parsed.finish(usage={"prompt_tokens": 7}, t_ns=4 * MS)
        message = {"reasoning": " a b", "content": " a", "tool_calls": [call]}
        whole.finish(response={"choices": [{"message": message, "finish_reason": "stop"}]}, t_ns=4 * MS)
        with agg.request(b'{"prompt": [1, 2, 3]}', id="completion") as completion:
            completion.feed(b'data: {"choices": [{"text": " a a", "finish_reason": "length"}]}\n\n')
    raw, parsed, whole, completion = map(agg.get, ("raw", "parsed", "whole", "completion"))
    assert raw.reasoning_tokens == 2 and raw.osl == 3 + raw.tool_call_tokens > 3
    assert (raw.isl, raw.osl) == (parsed.isl, parsed.osl) == (whole.isl, whole.osl)
    assert (raw.ttft_ms, raw.tpot_ms) == (parsed.ttft_ms, parsed.tpot_ms) and raw.ttft_ms == 1
    assert (whole.ttft_ms, whole.tpot_ms, whole.e2e_ms, parsed.server_isl) == (None, None, 4, 7)
    assert (completion.isl, completion.osl, completion.finish_reason) == (3, 2, "length")


def test_the_body_and_the_deltas_are_captured_at_once(tiny):
    with Aggregator(tiny, live="off") as agg:
        for id in ("changed", "kept"):
            body, calls, buffer = chat(), [], bytearray(frame(content=" a", finish_reason="stop"))
            request = agg.request(body, id=id)
            request.chunk(" a", tool_calls=calls)
            request.feed(memoryview(buffer))
            if id == "changed":
                body["messages"].append({"role": "user", "content": "later"})
                calls.append({"function": {"name": "later"}})
                buffer[:] = bytes(len(buffer))
            request.finish()
    assert (agg.get("changed").isl, agg.get("changed").osl) == (agg.get("kept").isl, 2)


def test_a_request_ends_once_and_with_its_block(tiny):
    with Aggregator(tiny, live="off") as agg:
        twice = agg.request(chat(), id="twice")
        twice.finish()
        twice.chunk("late")
        twice.fail("late")
        for error in (ConnectionResetError("gone"), asyncio.CancelledError()):
            with pytest.raises(type(error)), agg.request(chat(), id=type(error).__name__):
                raise error
        agg.request(chat(), id="open", t_ns=0).chunk(" a", t_ns=5 * MS)
        during = agg.drain().to_dict()
        assert (during["requests"]["total"], during["complete"], agg.snapshot()["open"]) == (3, True, 1)
        assert "open_requests" in codes(during)
    assert (agg.get("twice").status, agg.get("twice").osl) == ("ok", 0)
    assert agg.get("ConnectionResetError").error == "ConnectionResetError: gone"
    assert agg.get("CancelledError").status == "unfinished"
    assert (agg.get("open").status, agg.get("open").osl, agg.get("open").e2e_ms) == ("unfinished", 1, 5)
    assert agg.drain().to_dict()["requests"]["total"] == 4
    with pytest.raises(RuntimeError, match="closed"):
        agg.request(chat())
    with pytest.raises(KeyError, match="absent"):
        agg.get("absent")


def test_nothing_that_a_server_sends_raises_or_costs_another_request(tiny):
    huge = 10**30
    replies = [
        lambda request: request.feed(random.Random(0).randbytes(5000)),
        lambda request: request.feed(b"data: " + b"[" * 100_000 + b"\n\n"),
        lambda request: request.feed(b'data: {"choices": 3}\n\ndata: null\n\ndata: [DONE]\n\n'),
        lambda request: request.feed(frame("stop", {"prompt_tokens": huge, "completion_tokens": -huge}, huge)),
        lambda request: request.feed(frame("\ud800", content="\ud800")),
        lambda request: request.feed(None),
        lambda request: request.chunk("\udc00", reasoning="\ud800"),
        lambda request: request.chunk(huge, tool_calls="text"),
        lambda request: request.chunk(object()),
        lambda request: request.chunk(type("Text", (str,), {})("a")),
        lambda request: request.finish(usage={"completion_tokens": float("nan")}, finish_reason={"a": 1}),
        lambda request: request.finish(usage=object(), response=b"\xff"),
        lambda request: request.finish(response="<html>", status="teapot"),
        lambda request: request.finish(status=huge),
        lambda request: request.fail(OSError("\ud800\0"), status=-1),
    ]
    with Aggregator(tiny) as agg:
        for number, reply in enumerate(replies):
            with agg.request(chat(), id="hostile") as request:
                reply(request)
            send(agg, number)
        agg.request(b"{not JSON", id="hostile").finish()
        agg.request({"messages": {1, object()}}, id="hostile").finish()
    data = agg.drain().to_dict()
    assert data["requests"]["total"] + data["requests"]["unreadable"] == 2 * len(replies) + 2
    assert not data["complete"] and json.dumps(data, allow_nan=False)
    assert [row for row in facts(agg.run_dir) if row["id"] != "hostile"] == undisturbed(tiny, range(len(replies)))[0]


def test_a_template_that_raises_costs_only_its_request(tiny):
    with Aggregator(tiny) as agg:
        agg.request(chat(chat_template="{{ raise_exception('no such role') }}"), id="bad").finish()
        send(agg, 1)
        data = agg.drain().to_dict()
    assert (data["complete"], data["requests"]["uncounted"], data["metrics"]["isl"]["count"]) == (False, 1, 1)
    assert any("bad" in warning["message"] and "no such role" in warning["message"] for warning in data["warnings"])


def test_headers_are_never_stored(tiny, tmp_path):
    secret = {"Authorization": "Bearer sk-secret"}
    with Aggregator(tiny, tmp_path) as agg:
        agg.request(chat("marker", headers=secret, extra_headers=secret, api_key="sk-secret")).finish()
        agg.request(chat(extra_body={"headers": secret})).finish()
    kept = b"".join(stored(tmp_path))
    assert b"marker" in kept and b"sk-secret" not in kept


def test_threads_record_and_drain_at_once(tiny):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with Aggregator(tiny) as agg, ThreadPoolExecutor(8) as threads:
            reports = []
            for number in range(1500):
                threads.submit(send, agg, number)
                reports += [threads.submit(agg.drain) for _ in range(number % 400 == 0)]
            contested = agg.request(chat(), id="contested", t_ns=10**12)
            list(threads.map(lambda _: contested.chunk(" a", t_ns=10**12), range(100)))
            list(threads.map(lambda _: contested.finish(t_ns=10**12), range(8)))
    finally:
        sys.setswitchinterval(interval)
    *rows, last = facts(agg.run_dir)
    assert rows == undisturbed(tiny, range(1500))[0] and last["osl"] == 100
    assert all(adds_up(report.result().to_dict()) for report in reports)


def test_an_event_loop_runs_on_while_it_drains(tiny, monkeypatch):
    counting, ticked, rows = threading.Event(), threading.Event(), units.UnitCounter.rows

    def held_until_the_loop_ticks(*arguments):
        counting.set()
        assert ticked.wait(60)
        return rows(*arguments)

    async def client(agg):
        with agg.request(chat()) as request:
            for _ in range(3):
                await asyncio.sleep(0)
                request.chunk(" a")

    async def main(agg):
        await asyncio.gather(*(client(agg) for _ in range(200)))
        report = asyncio.create_task(agg.adrain())
        while not counting.is_set():
            await asyncio.sleep(0.001)
        ticked.set()
        return await report

    monkeypatch.setattr(units.UnitCounter, "rows", held_until_the_loop_ticks)
    with Aggregator(tiny, live="off") as agg:
        assert asyncio.run(main(agg)).to_dict()["metrics"]["osl"]["total"] == 600


def test_the_snapshot_follows_the_lane_and_the_drain_counts_nothing_again(tiny, monkeypatch):
    counted, rows = [], units.UnitCounter.rows

    def noting(self, piece, *others):
        table = rows(self, piece, *others)
        counted.extend([threading.current_thread().name] * len(table))
        return table

    monkeypatch.setattr(units.UnitCounter, "rows", noting)
    with Aggregator(tiny) as agg:
        send_units(agg, range(400), unit=5)  # enough files to be compacted
        until(lambda: agg.snapshot()["backlog"] == 0)
        live, final = agg.snapshot(), agg.drain().to_dict()
    assert counted == ["tokenlane-lane"] * 400
    assert (live["ended"], live["counted"], live["open"], live["live"]) == (400, 400, 0, "thread")
    assert live["metrics"]["osl"]["total"] == final["metrics"]["osl"]["total"]
    assert live["requests"]["failed"] == final["requests"]["failed"] > 0


def test_the_lane_sleeps_off_what_it_uses_beyond_its_budget(monkeypatch):
    class Clock:
        wall = cpu = 0.0
        perf_counter, thread_time = (lambda self: self.wall), (lambda self: self.cpu)

        def sleep(self, seconds):
            self.wall += seconds + 1e-6

    monkeypatch.setattr(lane, "time", clock := Clock())
    monkeypatch.setattr(lane, "unpatched", clock)
    pace = lane.Throttle(0.25, lambda: False, threads=2)
    for _ in range(1000):
        clock.wall, clock.cpu = clock.wall + 0.001, clock.cpu + 0.001
        pace()
    assert 2 * clock.cpu / clock.wall == pytest.approx(0.25, rel=0.01)


def test_recording_does_not_wait_for_a_lane_that_is_stuck(tiny, monkeypatch):
    stuck, free, rows = threading.Event(), threading.Event(), units.UnitCounter.rows
    monkeypatch.setattr(units.UnitCounter, "rows", lambda *given: stuck.set() or (free.wait(120) and rows(*given)))
    with Aggregator(tiny) as agg:
        send(agg, 0)
        assert stuck.wait(60)
        send_units(agg, range(1, 100))
        assert agg.snapshot()["backlog"] == 100
        free.set()
    assert facts(agg.run_dir) == undisturbed(tiny, range(100))[0]


def test_if_the_lane_dies_the_drain_does_its_work(tiny, monkeypatch, caplog):
    def fatal(*_):
        raise SystemExit("the end")

    with Aggregator(tiny) as agg:
        with monkeypatch.context() as patch:
            patch.setattr(units.UnitCounter, "rows", fatal)
            send(agg, 0)
            until(lambda: agg.snapshot()["live"] == "off")
        send_units(agg, range(1, 50))
        assert agg.drain().complete
    assert "the live lane has stopped" in caplog.text
    assert facts(agg.run_dir) == undisturbed(tiny, range(50))[0]


def test_the_lane_replaces_its_shard(tiny):
    with Aggregator(tiny, live="shard") as agg:
        for start in (0, 20):
            until(shards_of)[0].kill()
            send_units(agg, range(start, start + 20))
            until(lambda: agg.snapshot()["backlog"] == 0)
    assert facts(agg.run_dir) == undisturbed(tiny, range(40))[0]


def test_a_passed_deadline_gives_numbers_that_add_up_and_the_next_drain_finishes(tiny):
    with Aggregator(tiny, live="off") as agg:
        send_units(agg, range(40))
        agg.drain()
        send_units(agg, range(40, 105))
        early, late = agg.drain(timeout=0).to_dict(), agg.drain().to_dict()
    assert not early["complete"] and adds_up(early) and "backlog" in codes(early)
    assert early["requests"]["total"] == 105 and early["requests"]["uncounted"] > 0
    assert late["complete"] and late["requests"] == undisturbed(tiny, range(105))[1]["requests"]


def test_a_runner_drains_only_what_it_wrote(tiny, tmp_path):
    with (
        Aggregator(tiny, tmp_path, live="off", drain_on_exit=False) as other,
        Aggregator(tiny, tmp_path, live="off") as agg,
    ):
        send_units(other, range(10))
        send_units(agg, range(10, 15))
        report = agg.drain()
    assert report.complete and report.to_dict()["requests"]["total"] == len(facts(tmp_path)) == 5


def test_ctrl_c_leaves_a_whole_journal_and_does_not_drain(tiny, tmp_path):
    with pytest.raises(KeyboardInterrupt), Aggregator(tiny, tmp_path, live="off") as agg:
        send(agg, 1)
        raise KeyboardInterrupt
    assert facts(tmp_path) == []
    assert open_run(tmp_path).report().complete and len(facts(tmp_path)) == 1


def test_a_run_without_a_directory_lasts_as_long_as_its_aggregator(tiny):
    with Aggregator(tiny) as agg:
        send(agg, 1)
    folder = agg.run_dir
    assert agg.get("r1").status == "ok" and folder.exists()
    del agg
    gc.collect()
    assert not folder.exists()


def test_mistakes_fail_at_the_start_in_one_line(tiny, tmp_path):
    (tmp_path / "file").touch()
    for arguments, options, hint in [
        ((tmp_path / "absent",), {}, "absent"),
        ((), {}, "tokenizer"),
        ((tiny,), {"shard": 2}, "did you mean 'shards'"),
        ((tiny,), {"live": "on"}, "thread"),
        ((tiny,), {"cpus": "0-9999"}, "CPU"),
        ((tiny, tmp_path / "file"), {}, "choose another"),
    ]:
        with pytest.raises(SetupError, match=hint) as caught:
            Aggregator(*arguments, **options)
        assert "\n" not in str(caught.value)


def test_importing_loads_no_heavy_library():
    loaded = output(sys.executable, "-c", "import sys, aggregator; print(*sys.modules)").split()
    assert {"numpy", "pyarrow", "duckdb", "tokenizers", "fastokens", "rich", "typer", "jinja2"}.isdisjoint(loaded)
