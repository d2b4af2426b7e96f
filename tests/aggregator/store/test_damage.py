"""Small damage to a run on disk, and runs that are long or have many writers."""

import gzip
import json
import random
import resource
import shutil
from pathlib import Path

import pytest

from aggregator.model.record import Record
from aggregator.store import journal, record_bytes, roster
from aggregator.store.about import About
from aggregator.store.appender import Appender
from aggregator.store.rows import to_join
from tests.aggregator.runs import backlog, contents, send, send_units
from tests.support import codes, record, tokenlane
from tokenlane import Aggregator, SetupError, open_run

STORED = Path(__file__).parents[1] / "stored"
FIGURES = ("requests", "metrics", "throughput", "slices", "errors", "finish_reasons", "warnings")


def restore(run, files):
    shutil.rmtree(run)
    for name, data in files.items():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_bytes(data)


@pytest.mark.parametrize("kind", ["half counted", "no text", "format 1"])
def test_a_flipped_bit_gives_the_right_report_or_says_why_not(tiny, tmp_path, kind):
    run, rng, options = tmp_path / "run", random.Random(0), {"shards": 0}
    if kind == "format 1":
        shutil.copytree(STORED / "format-1/run", run)
        options["tokenizer"] = STORED / "format-1/tokenizer"
    else:
        with Aggregator(tiny, run, live="off", keep_text=kind != "no text") as agg:
            send_units(agg, range(12), 6)
        backlog(tiny, run, range(12, 24), 4, dict.fromkeys(range(24), " one" * 1100))
    files, outcomes = contents(run), set()
    right = open_run(run, **options).report().to_dict()
    for name, data in files.items():
        if kind == "format 1" and name.suffix not in (".seg", ".parquet"):
            continue  # its other files have no checksum
        places = [*rng.sample(range(len(data)), min(len(data), 7)), *range(len(data))[4:5], *range(len(data))[-7:-6]]
        for at in places * (4 if kind == "format 1" else 1):
            at = (at + rng.randrange(99) * (kind == "format 1")) % len(data)
            restore(run, files | {name: data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]})
            try:
                found = open_run(run, **options).report().to_dict()
            except SetupError as error:
                assert "\n" not in str(error) and name.name == "run.json", (name, at)
                continue
            outcomes.add(found["complete"])
            if kind == "format 1":  # only rows that are counted again have it
                found["metrics"]["reusable_tokens"] = right["metrics"]["reusable_tokens"]
            if found["complete"]:
                assert {key: found[key] for key in FIGURES} == {key: right[key] for key in FIGURES}, (name, at)
            else:
                assert {"torn_record", "unreadable", "writer_damaged"} & set(codes(found)), (name, at)
                assert name.suffix != ".parquet" or kind == "no text", (name, at)
    assert outcomes == {True, False}


def test_strays_are_passed_over_and_an_empty_description_is_restored(tiny, tmp_path):
    right = open_run(backlog(tiny, tmp_path, range(20))).report().to_dict()
    for name in ("writers/notes.txt", "writers/@eaDir/x", "rows/0/Thumbs.db", "roster/.DS_Store"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    [description] = tmp_path.glob("writers/*/writer.json")
    description.write_text("")
    assert open_run(tmp_path).report().to_dict() == right
    shutil.rmtree(tmp_path / "roster")
    data = open_run(tmp_path).report().to_dict()
    assert data["metrics"] == right["metrics"] and "writer_damaged" in codes(data) and not data["complete"]


@pytest.mark.parametrize("counted", [True, False])
def test_a_missing_writer_is_noticed(tiny, tmp_path, counted):
    for start in (0, 10):
        backlog(tiny, tmp_path, range(start, start + 10))
    if counted:
        open_run(tmp_path).report()
    shutil.rmtree(min(tmp_path.glob("writers/*")))
    result = open_run(tmp_path).report()
    assert not result.complete and "folder is missing" in str(result) and result.requests.total == 10 + 10 * counted


def test_a_week_at_one_request_a_second_keeps_few_files_and_rewrites_each_row_seldom():
    """Sizes are about those of real files: 9 KB, and 100 bytes for each short reply."""
    week, sizes, rewritten, most = 7 * 86_400, {}, 0, 0
    for second in range(week):
        sizes[second, second + 1] = 9_100
        if len(sizes) >= 32 and (run := to_join(sizes.items())):
            for span in run:
                del sizes[span]
            sizes[run[0][0], run[-1][1]] = 9_000 + 100 * (count := run[-1][1] - run[0][0])
            sizes, rewritten = dict(sorted(sizes.items())), rewritten + count
        most = max(most, len(sizes))
    assert most < 60 and rewritten < 40 * week


@pytest.mark.parametrize("keep_text", [True, False])
def test_many_tiny_units_make_few_files_and_are_counted_in_few_steps(tiny, tmp_path, keep_text):
    backlog(tiny, tmp_path, [], keep_text=keep_text)
    appender = Appender(tmp_path / "writers", roster.here(None, About()), not keep_text)
    appender.publish("0" * 32)
    for second in range(20_000):
        (batch := journal.Batch()).add(
            *record_bytes.encode(Record(request=b'{"prompt":"Hi"}', parts=[], start_ns=second, end_ns=second))
        )
        appender.append(batch)
    appender.close(False)
    assert len(list(tmp_path.rglob("*.seg"))) <= 66
    assert open_run(tmp_path, shards=0).report().metrics.isl.total == 20_000
    assert len(list(tmp_path.rglob("*.parquet"))) <= 32 and keep_text == bool(list(tmp_path.rglob("*.seg")))


def limited(kind, value):
    return lambda: resource.setrlimit(kind, (value, value))


def test_a_query_needs_few_descriptors(tiny, tmp_path):
    for number in range(100):
        with Aggregator(tiny, tmp_path, live="off") as agg:
            send(agg, number)
    keywords = {"preexec_fn": limited(resource.RLIMIT_NOFILE, 64)}
    done = tokenlane("query", tmp_path, "select count(distinct id) n from requests", "--format", "jsonl", **keywords)
    assert json.loads(done.stdout) == {"n": 100}


def test_a_huge_line_in_a_small_gzip_file_costs_only_itself(tiny, tmp_path):
    first, last = (gzip.compress(json.dumps(record(id)).encode() + b"\n") for id in "ab")
    huge = gzip.compress(b'{"id": "') + gzip.compress(b"a" * 12_000_000) * 100 + gzip.compress(b'"}\n')
    (path := tmp_path / "in.jsonl.gz").write_bytes(first + huge + last)
    keywords = {"preexec_fn": limited(resource.RLIMIT_AS, 3 << 30), "status": 3}
    data = json.loads(tokenlane("report", path, "-t", tiny, "--json", **keywords).stdout)
    assert (data["requests"]["ok"], data["requests"]["unreadable"]) == (2, 1) and "line 2: it is longer" in str(data)


def test_a_bad_page_costs_only_the_turns_that_it_holds(tiny, tmp_path):
    run, chance, messages = tmp_path / "run", random.Random(0), []
    with Aggregator(tiny, run, live="off", drain_on_exit=False) as agg:
        for _ in range(16):
            messages.append({"role": "user", "content": chance.randbytes(5000).hex()})
            agg.request({"messages": messages}).finish()
            agg._recorder.flush()
    files = contents(run)
    [segment] = [name for name in files if name.suffix == ".seg"]
    for start in range(0, 12 * 4096, 4096):
        data = files[segment]
        restore(run, files | {segment: data[:start] + bytes(4096) + data[start + 4096 :]})
        assert open_run(run, shards=0).report().requests.ok >= 14, start
