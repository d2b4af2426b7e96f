import pytest

from tests.aggregator.report.records import audited, closed_loop, message, usage
from tests.support import MS, chat, codes, record


def test_a_healthy_run_raises_nothing(report_of):
    records = closed_loop(4, 25, request=chat(max_tokens=12), finish_reason="stop")
    records = [line | {"scheduled_ns": line["start_ns"] - 2 * MS} for line in records]
    assert report_of([*records, record("bad", status=503)])["warnings"] == []


def test_a_percentile_needs_a_request_beyond_it(run_of):
    run = run_of([record(str(n), tags={"half": n < 50}) for n in range(100)])
    assert codes(run.report().to_dict()) == codes(run.report(percentiles=[0, 50, 100]).to_dict()) == []
    said = message(run.report(percentiles="0.5,50,99.9").to_dict(), "few_requests")
    assert said.startswith("too few requests for a stable p0.5, p99.9: only 100 requests") and "at least 1,000" in said
    assert "stable p99: as few as 50 requests in false, true" in message(
        run.report(by="half").to_dict(), "few_requests"
    )


def test_replies_far_short_of_the_length_asked_for(run_of):
    report = run_of([record(n, tokens=40, request=chat(max_tokens=500), finish_reason="stop") for n in "abc"]).report()
    data = report.to_dict()
    assert (data["metrics"]["requested_osl"]["mean"], data["metrics"]["osl"]["mean"]) == (500, 40)
    assert data["finish_reasons"] == {"stop": 3}
    assert "500 requested, 40 returned (finish reasons: stop 3)" in message(data, "short_replies")
    assert "Requested OSL" in str(report)


def test_max_tokens_is_never_a_count(run_of):
    lines = [record("a", tokens=3, request=chat(max_tokens=100), usage=usage(9, 3))]
    assert run_of(lines, counts="server").report().to_dict()["metrics"]["osl"]["total"] == 3


def test_hidden_reasoning_is_neither_a_short_reply_nor_a_large_chunk(run_of):
    line = audited(0, osl=10, more_out=490, hidden=490)
    line["request"]["max_tokens"] = 500
    for options in ({}, {"counts": "server", "tokenizer": None}):
        assert not {"short_replies", "large_chunks"} & {*codes(run_of([line], **options).report().to_dict())}


def test_chunks_of_many_tokens(report_of):
    chunks = [{"t_ns": 40 * n * MS, "content": " a" * 4} for n in range(1, 4)]
    assert "4.0 tokens" in message(report_of([record("a", chunks=chunks)]), "large_chunks")


def test_estimates_and_stand_ins_are_named(run_of):
    call = {"index": 0, "function": {"name": "f", "arguments": "{}"}}
    image = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}
    lines = [record("a", chunks=[{"t_ns": MS, "tool_calls": [call]}]), record("b", request=image, usage=usage(900, 5))]
    data = run_of(lines).report().to_dict()
    assert "OSL is an estimate for 1 request: the server rewrites tool calls" in message(data, "estimates")
    assert "ISL is the server's count for 1 request:" in message(data, "server_counts")
    data = run_of(lines[1:], tokenizer=None, counts="server").report().to_dict()
    assert "TPOT is an estimate for 1 request" in message(data, "estimates") and "server_counts" not in codes(data)


def test_a_runner_that_fell_behind_shows_latency_from_the_schedule(run_of):
    late = run_of([record(str(n), 300 * n, scheduled_ns=100 * n * MS) for n in range(11)]).report()
    data = late.to_dict()
    assert "10 of 11 requests" in message(data, "behind_schedule")
    means = [
        data["metrics"][name]["mean"] for name in ("send_delay_ms", "ttft_ms", "scheduled_ttft_ms", "scheduled_e2e_ms")
    ]
    assert means == pytest.approx([1000, 100, 1100, 1140])
    assert "Sched. TTFT" in str(late)
    assert "Sched." not in str(run_of([record("a", 5, scheduled_ns=4 * MS)]).report())


def test_a_missing_finish_reason_is_suspect_only_beside_others(report_of):
    assert "no_finish_reason" not in codes(report_of([record("a"), record("b")]))
    assert "1 request (b)" in message(report_of([record("a", finish_reason="stop"), record("b")]), "no_finish_reason")
