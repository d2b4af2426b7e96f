"""A disk that is full or slow, and runs that keep no text."""

import json
import os
import threading

import pytest

from aggregator.live import recorder
from aggregator.store.appender import Appender
from tests.aggregator.runs import adds_up, backlog, facts, mounted, send, send_units, stored, undisturbed
from tests.processes import output, script, until
from tests.support import chat, codes, frame, record, report, write_lines
from tokenlane import Aggregator, SetupError, open_run

FILLING = """
    import json, random, resource
    from tokenlane import Aggregator, open_run
    from tests.aggregator.runs import send_units
    tokenizer, run = sys.argv[1:]
    with Aggregator(tokenizer, run) as agg:
        send_units(agg, range(20))
        {fill}
        send_units(agg, range(20, 120), texts={{n: random.Random(n).randbytes(2000).hex() for n in range(120)}})
        full, live = agg.drain().to_dict(), agg.snapshot()
        {clear}
        send_units(agg, range(120, 140))
    print(json.dumps([full, live, open_run(run).report().to_dict(), open_run(run).get("r139").status]))
"""


def assert_dropped_and_went_on(printed):
    full, live, final, last = json.loads(printed)
    dropped = final["requests"]["dropped"]
    assert 0 < dropped == full["requests"]["dropped"] == live["dropped"] and last == "ok"
    assert (full["requests"]["total"], final["requests"]["total"]) == (120 - dropped, 140 - dropped)
    assert adds_up(full) and not final["complete"] and final["requests"]["uncounted"] == 0
    assert "dropped" in codes(final) and "torn_record" not in codes(final)


def test_at_a_file_size_limit_the_runner_goes_on(tiny, tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))".format
    source = FILLING.format(fill=limit(3000), clear=limit(-1))
    assert_dropped_and_went_on(output(*script(tmp_path, source), tiny, tmp_path / "run"))


def test_on_a_full_disk_the_runner_goes_on(tiny, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    fill = "f = open(run + '/ballast', 'wb', 0); f.write(bytes(os.statvfs(run).f_bavail * 4096 - 100_000)); f.close()"
    command = script(tmp_path, FILLING.format(fill=fill, clear="os.unlink(run + '/ballast')"))
    assert_dropped_and_went_on(output(*mounted('mount -t tmpfs -o size=2m none "$0"', disk, *command, tiny, disk)))


def test_on_a_disk_that_hangs_memory_is_bounded_and_deadlines_hold(tiny, monkeypatch):
    free, append = threading.Event(), Appender.append
    monkeypatch.setattr(Appender, "append", lambda *given: free.wait(120) and append(*given))
    monkeypatch.setattr(recorder, "QUEUE_BYTES", 20_000)
    with Aggregator(tiny, live="off") as agg:
        for number in range(200):
            send(agg, number)
        stuck = agg.drain(timeout=0).to_dict()
        free.set()
    kept = len(facts(agg.run_dir))
    assert 0 < kept < 100 and adds_up(stuck) and not stuck["complete"]
    for data in (stuck, open_run(agg.run_dir).report().to_dict()):
        assert (data["requests"]["total"], data["requests"]["dropped"]) == (kept, 200 - kept)


def has_text(run):
    return any(b"secret" in data for data in stored(run))


def test_without_keep_text_the_lane_deletes_what_it_has_counted(tiny, tmp_path):
    texts = dict.fromkeys(range(50), "secret prompt")
    with Aggregator(tiny, tmp_path, keep_text=False) as agg:
        send_units(agg, range(50), texts=texts)
        until(lambda: not list(tmp_path.rglob("*.seg")))
        request = agg.request(chat(), id="last", t_ns=10**12)
        request.feed(frame("stop", content="secret reply", reasoning="secret thought"), t_ns=10**12 + 1)
        request.finish(t_ns=10**12 + 2)
    assert not has_text(tmp_path) and open_run(tmp_path).report().complete
    assert facts(tmp_path)[:-1] == undisturbed(tiny, range(50), texts)[0]
    with pytest.raises(SetupError, match="keep_text"):
        open_run(tmp_path, tokenizer=tiny, recount=True)


def test_without_keep_text_no_row_quotes_a_reply_that_cannot_be_read(tiny, tmp_path):
    with Aggregator(tiny, tmp_path, keep_text=False) as agg:
        with agg.request(chat()) as request:
            request.feed(b'data: {"secret reply\n\n' + frame("stop"))
        agg.request(chat()).finish(response=b"secret reply")
    rows = open_run(tmp_path).query("from requests")
    assert len(rows) == 2 and all(row["problem"] for row in rows) and "secret" not in str(rows)


@pytest.mark.parametrize("left", [-9, 60])
def test_without_keep_text_a_torn_segment_loses_its_text_and_is_still_reported(tiny, tmp_path, left):
    backlog(tiny, tmp_path, range(30), texts=dict.fromkeys(range(30), "secret"), keep_text=False)
    segment = max(tmp_path.rglob("*.seg"))
    os.truncate(segment, left % segment.stat().st_size)
    assert has_text(tmp_path)
    for _ in range(2):
        data = open_run(tmp_path).report().to_dict()
        assert "torn_record" in codes(data) and data["requests"]["total"] + data["requests"]["lost"] == 30
    assert not has_text(tmp_path)


def test_without_keep_text_an_imported_file_is_counted_before_it_is_deleted(tiny, tmp_path):
    lines = write_lines(
        tmp_path / "in.jsonl", [record(n, request=chat("secret"), tokens=1) for n in map(str, range(5000))]
    )
    data = report(lines, "-t", tiny, "--out", tmp_path / "run", env=os.environ | {"TOKENLANE_KEEP_TEXT": "false"})
    assert data["metrics"]["osl"]["total"] == 5000 and not has_text(tmp_path / "run")
