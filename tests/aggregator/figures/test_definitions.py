"""Each definition's figures, worked out by hand, and every way of asking for one."""

import json

import pytest

from aggregator.counting.recounts import RECOUNTS
from aggregator.figures.definitions import DEFINITIONS, recounted
from aggregator.model.codes import Code
from tests.support import MS, chat, frame, record, report, tokenlane, write_lines
from tokenlane import Aggregator, SetupError, TokenCounter, open_run

BODY = {"messages": [{"role": "system", "content": "x a"}, {"role": "user", "content": "b c"}]}
USAGE = {"prompt_tokens": 50, "completion_tokens": 11}
# Three tokens of reasoning at 100 ms, two of content at 200 and four at 400; the end at 500.
CHUNKS = [(100, {"reasoning": " a a a"}), (200, {"content": " a a"}), (400, {"content": " a a a a"})]
METRICS = ("isl", "osl", "ttft_ms", "tpot_ms", "e2e_ms")


def means(data):
    return tuple(data["metrics"][name]["mean"] for name in METRICS)


@pytest.fixture(scope="module")
def expected(tiny):
    (templated,) = TokenCounter(tiny).count([BODY])
    return {
        "default": (templated, 9, 100, 300 / 6, 500),
        "mlperf": (templated, 6, 100, 400 / 6, 500),  # this template renders no reasoning
        "aiperf": (4, 9, 100, 300 / 8, 400),
        "vllm": (50, 11, 100, 300 / 10, 400),
        "guidellm": (50, 11, 100, 400 / 11, 500),
        "inference-perf": (50, 6, 200, 200 / 5, 500),
        "evalscope": (50, 11, 100, 400 / 10, 500),
        "genai-bench": (50, 11, 100, 400 / 10, 500),
    }


def recorded(tiny, run, **options):
    with Aggregator(tiny, run, live="off", **options) as aggregator:
        request = aggregator.request(BODY, t_ns=0)
        for ms, chunk in CHUNKS:
            request.chunk(**chunk, t_ns=ms * MS)
        request.finish(usage=USAGE, t_ns=500 * MS)
    return aggregator


def opened(folder, tiny, records, **options):
    return open_run(write_lines(folder / "requests.jsonl", records), tokenizer=tiny, **options)


def test_each_definition_that_recounts_has_its_function():
    assert set(recounted("all")) == set(RECOUNTS)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_definition_named_at_the_start_needs_no_text(tmp_path, tiny, expected, name):
    aggregator = recorded(tiny, tmp_path, definition=name, keep_text=False)
    assert means(aggregator.drain().to_dict()) == pytest.approx(expected[name])
    assert means(open_run(tmp_path).report(definition=name).to_dict()) == pytest.approx(expected[name])


def test_a_definition_named_later_leaves_the_run_as_it_is(tmp_path, tiny, expected):
    recorded(tiny, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    run = open_run(tmp_path)
    for name in DEFINITIONS:
        assert means(run.report(definition=name).to_dict()) == pytest.approx(expected[name]), name
    assert run.query("select aiperf_isl, mlperf_osl from requests") == [{"aiperf_isl": None, "mlperf_osl": None}]
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_drain_counts_the_runs_own_backlog_too(tmp_path, tiny, expected):
    recorded(tiny, tmp_path, drain_on_exit=False)
    done = tokenlane("drain", tmp_path, "--definition", "mlperf", "--json", "--shards", 1)
    assert means(json.loads(done.stdout)) == pytest.approx(expected["mlperf"])
    assert open_run(tmp_path).query("select osl from requests") == [{"osl": 9}]


def test_out_recounts_a_run_that_lacks_the_definition(tmp_path, tiny, expected):
    recorded(tiny, tmp_path / "a")
    assert means(report(tmp_path / "a", "--definition", "aiperf", "--out", tmp_path / "b")) == expected["aiperf"]


def test_without_text_a_recount_is_refused(tmp_path, tiny, expected):
    recorded(tiny, tmp_path, definition="aiperf", keep_text=False)
    for name in ("mlperf", "all"):
        with pytest.raises(SetupError, match=r"keep_text=False.*allows default, aiperf, vllm"):
            open_run(tmp_path).report(definition=name)


def test_a_writer_cannot_join_with_counts_that_the_run_lacks(tmp_path, tiny):
    recorded(tiny, tmp_path)
    with pytest.raises(SetupError, match="started without the definition mlperf"):
        Aggregator(tiny, tmp_path, definition="mlperf")


def test_server_counts_come_before_any_definition(tmp_path, tiny):
    recorded(tiny, tmp_path, definition="all")
    run = open_run(tmp_path)
    for name in DEFINITIONS:
        assert means(run.report(definition=name, counts="server").to_dict())[:2] == (50, 11), name


def test_usage_first_falls_back_on_the_clients_counts(tmp_path, tiny):
    run = opened(tmp_path, tiny, [record("a")])
    assert means(run.report(definition="vllm").to_dict()) == means(run.report().to_dict())


@pytest.mark.parametrize("name", ["vllm", "aiperf", "inference-perf", "evalscope"])
def test_a_reply_of_one_chunk_has_no_tpot(tmp_path, tiny, name):
    whole = record("a", chunks=[{"t_ns": 100 * MS, "content": " a a a"}], usage=USAGE)
    metrics = opened(tmp_path, tiny, [whole], definition=name, shards=0).report().metrics
    assert (metrics.ttft_ms.mean, metrics.tpot_ms.count) == (100, 0)


def test_aiperf_counts_every_text_of_a_messages_body(tmp_path, tiny):
    body = {
        "system": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}],
        "tools": [{"name": "x", "input_schema": {"a": 1}}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "x", "input": {"b": 2}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "a b"}]}]},
        ],
    }
    row = opened(tmp_path, tiny, [record("a", request=body)], definition="aiperf", shards=0).get("a")
    assert [row.aiperf_isl] == TokenCounter(tiny).count(['one two x {"a":1} x {"b":2} a b'])


def test_a_count_that_only_the_default_lacks_is_no_problem(tmp_path, tiny):
    run = opened(tmp_path, tiny, [record("a", request=chat(chat_template="{{ raise_exception('no') }}"), usage=USAGE)])
    complete = {name: run.report(definition=name).complete for name in ("default", "mlperf", "aiperf", "vllm")}
    assert complete == {"default": False, "mlperf": False, "aiperf": True, "vllm": True}


def test_under_mlperf_only_an_error_fails_and_it_stays_in_isl(tmp_path, tiny):
    stops = record("stops", chunks=[{"t_ns": MS, "sse": frame(content=" a").decode()}])
    run = opened(tmp_path, tiny, [stops, record("error", error="gone"), record("empty", tokens=0)])
    assert run.report().to_dict()["requests"]["failed"] == 2
    data = run.report(definition="mlperf").to_dict()
    assert data["complete"] and (data["requests"]["failed"], data["requests"]["uncounted"]) == (1, 0)
    assert [data["metrics"][name]["count"] for name in ("isl", "e2e_ms", "osl", "tpot_ms")] == [3, 3, 1, 0]


def test_tool_calls_under_mlperf_and_aiperf(tmp_path, tiny):
    call = {"index": 0, "function": {"name": "one", "arguments": '{"a":1}'}}
    chunks = [{"t_ns": 10 * MS, "content": "Hi"}, {"t_ns": 20 * MS, "tool_calls": [call]}]
    tools = [{"type": "function", "function": {"name": "one", "description": "two", "parameters": {"a": 1}}}]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "x"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    run = opened(
        tmp_path, tiny, [record("a", chunks=chunks, request={"messages": messages, "tools": tools})], definition="all"
    )
    rendered = '<call>one {"a": 1}</call>'
    texts = [f"Hi{rendered}", rendered, 'x b one {"a":1} one two {"a":1}', 'Hione{"a":1}']
    row = run.get("a")
    assert [row.mlperf_osl, row.mlperf_later_tokens, row.aiperf_isl, row.aiperf_osl] == TokenCounter(tiny).count(texts)


@pytest.mark.parametrize(("name", "median"), [("default", 25), ("mlperf", 20), ("guidellm", 20)])
def test_percentiles(tmp_path, tiny, name, median):
    run = opened(tmp_path, tiny, [record(str(ms), ttft_ms=ms) for ms in (10, 20, 30, 40)], definition=name)
    assert run.report().to_dict()["metrics"]["ttft_ms"]["p50"] == median


@pytest.mark.parametrize(("tokenized", "counts"), [(True, "client"), (True, "server"), (False, "server")])
def test_the_wait_between_two_choices_is_no_part_of_tpot(tmp_path, tiny, tokenized, counts):
    chunks = [
        {"t_ns": (start + 7 * n) * MS, "sse": frame("stop" if n == 20 else None, index=index, content=" a").decode()}
        for index, start in enumerate((50, 400))
        for n in range(21)
    ]
    usage = {"prompt_tokens": 9, "completion_tokens": 42}
    file = write_lines(tmp_path / "in.jsonl", [record("a", chunks=chunks, usage=usage, end_ns=600 * MS)])
    found = {"file": report(file, "--counts", counts, *(("-t", tiny) if tokenized else ()))}
    with Aggregator(tiny if tokenized else None, live="off", counts=counts) as aggregator:
        request = aggregator.request(chat(n=2), t_ns=0)
        for chunk in chunks:
            request.feed(chunk["sse"], t_ns=chunk["t_ns"])
        request.finish(usage=usage, t_ns=600 * MS)
        found |= {"drain": aggregator.drain().to_dict(), "snapshot": aggregator.snapshot()}
    for name, data in found.items():
        assert [data["metrics"][metric]["mean"] for metric in ("osl", "tpot_ms")] == pytest.approx([42, 7]), name


def test_a_failure_is_judged_by_its_code_and_not_by_its_words(tiny):
    with Aggregator(tiny, live="off", definition="mlperf") as aggregator:
        aggregator.request(chat(), id="gone").fail("the stream stopped: peer went away")
        aggregator.request(chat(), id="same words").fail(Code.STREAM_CUT.message)
        aggregator.request(chat(), id="busy").fail("busy", status=503)
        streams = {"refused": b'data: {"error": "the stream stopped"}\n\n', "cut": b"", "whole": frame("stop")}
        for id, ending in streams.items():
            with aggregator.request(chat(), id=id) as request:
                request.feed(frame(content=" a") + ending)
        requests = aggregator.drain().requests
    assert (requests.ok, requests.failed) == (2, 4)
    run = open_run(aggregator.run_dir)
    assert run.report(definition="default").requests.failed == 5
    assert {row["id"]: row["error_code"] for row in run.query("select id, error_code from requests")} == {
        "gone": "client_error",
        "same words": "client_error",
        "busy": "http_error",
        "refused": "server_error",
        "cut": "stream_cut",
        "whole": None,
    }
