"""`show`, and the columns and forms of a query that depend on other rows."""

import json

import pytest

from tests.fixtures import fixture
from tests.support import MS, chat, frame, record, tokenlane, write_lines
from tokenlane import Aggregator, open_run

PROMPT = "\x1b[2J[bold]start" + " word" * 1000 + " end"


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """`r` fails, and its retry stalls once while two others are open."""
    with Aggregator(tiny, run := tmp_path_factory.mktemp("run"), live="off") as agg:
        agg.request(chat(), id="r", t_ns=0).fail("busy\x07", status=503, t_ns=5 * MS)
        for id, start, end in (("x", 1, 900), ("y", 8, 20), ("z", 6, 10)):
            agg.request(chat(), id=id, t_ns=start * MS).finish(t_ns=end * MS)
        request = agg.request(chat(PROMPT), id="r", t_ns=10 * MS)
        request.feed(frame(content=" a a"), 50 * MS)
        for time in (60, 70, 470, 480):
            request.feed(frame(content=" a"), time * MS)
        request.feed(frame("length"), 480 * MS)
        request.finish(t_ns=480 * MS)
    return run


def test_a_request_is_explained(folder):
    trace = open_run(folder).show("r")
    data, text = trace.to_dict(), " ".join(str(trace).split())
    assert (data["request"]["attempt"], data["request"]["in_flight"]) == (2, 3)
    assert [(it["status"], it["shown"]) for it in data["attempts"]] == [("failed", False), ("ok", True)]
    assert data["stalls"][0] == {"number": 4, "at_ms": 460, "gap_ms": 400, "bytes": 2}
    assert data["reply"] == [{"role": "answer", "text": " a" * 6}]
    assert "= 430.0 ms from the first chunk to the last / 4 tokens those are the 6 of OSL, less 2 in" in text
    assert "OSL 6 tokens, counted by Tokenlane" in text and "HTTP 503: busy\\x07" in text
    assert "\\x1b[2J[bold]start" in text and text.count("word") < 100 and " end " in text


def test_the_command_shows_all_of_the_text_or_another_attempt(folder):
    text = tokenlane("show", folder, "r", "--full").stdout
    assert text.partition("^\n")[2].count("word") == 1000 and "\x1b" not in text and "\x07" not in text
    assert json.loads(tokenlane("show", folder, "r", "--attempt", 1, "--json").stdout)["request"]["status"] == "failed"
    assert "no counted request has the id 'q'" in tokenlane("show", folder, "q", status=2).stderr
    assert "attempt 3" in tokenlane("show", folder, "r", "--attempt", 3, status=2).stderr


def test_text_that_was_not_kept_is_said_to_be_missing(tiny, tmp_path):
    with Aggregator(tiny, tmp_path, keep_text=False) as agg:
        agg.request(chat("secret"), id="r").finish()
    text = str(open_run(tmp_path).show("r"))
    assert "secret" not in text and "did not keep it" in text


FILES = (
    "sglang/chat.jsonl guidellm/benchmarks.json mlperf-tools/events.jsonl aiperf/profile_export.jsonl vllm-rust/sweep"
)


@pytest.mark.parametrize("name", FILES.split())
def test_a_request_of_another_tools_file_is_shown(name):
    run = open_run(fixture(f"runs/{name}"), counts="server")
    for row in run.query("select id from requests limit 3"):
        assert f"Request {row['id']}" in str(run.show(row["id"]))


def test_attempt_and_in_flight_are_columns(folder):
    run = open_run(folder)
    expected = [("r", 1, 1), ("x", 1, 2), ("z", 1, 2), ("y", 1, 3), ("r", 2, 3)]
    for query in ("select id, attempt, in_flight from requests order by start_ns", "from requests order by start_ns"):
        assert [(it["id"], it["attempt"], it["in_flight"]) for it in run.query(query)] == expected
    assert run.report(where="attempt=1").requests.total == 4 and run.report(where="in_flight > 2").requests.total == 2


def test_inputs_on_their_own_clocks_share_no_id_and_no_time(tiny, tmp_path):
    paths = [write_lines(tmp_path / name, [record("a", tags={"attempt": name})]) for name in "ab"]
    run = open_run(*paths, tokenizer=tiny)
    assert run.query("select distinct attempt, in_flight from requests") == [{"attempt": 1, "in_flight": 1}]
    assert run.report(where="attempt=a").requests.total == run.report(where="attempt in ('b')").requests.total == 1


def test_a_querys_warm_up_is_the_reports(folder):
    run = open_run(folder)
    for warmup in (2, "7ms"):
        rows = run.query("select id, in_flight from requests order by start_ns", warmup=warmup)
        assert len(rows) == run.report(warmup=warmup).requests.total < 5 and rows[-1] == {"id": "r", "in_flight": 3}
    counted = tokenlane("query", folder, "select count(*) n from requests", "--warmup", 3, "--format", "jsonl")
    assert json.loads(counted.stdout) == {"n": 2}


def test_a_result_is_available_as_arrow(folder):
    run, query = open_run(folder), "select status, sum(osl) as osl from requests where osl > 0 group by 1"
    assert run.arrow(query).to_pylist() == run.query(query) == [{"status": "ok", "osl": 6}]
    assert str(run.arrow(query).field("osl").type) == "int64" and len(run.arrow()) == 5
