"""What is particular to each tool's file."""

import pytest
from pytest import approx

from tests.aggregator.readers import samples
from tests.aggregator.readers.samples import benchmark, event, guidellm_request, load, mlperf_request, rows, session
from tests.support import codes, frame


def test_mlperf_measures_what_is_issued_while_tracking(tmp_path, tiny):
    warm, kept, late = (mlperf_request(id, 10) for id in ("warm", "kept", "late"))
    stop = event("session.stop_performance_tracking", 20)
    run = load(tmp_path, session([kept[0], stop, *warm[1:], *late, *kept[1:]], before=warm[:1]), tiny)
    assert rows(run, "id, status") == [("kept", "ok")]


def test_mlperf_without_session_events_is_measured_whole(tmp_path, tiny):
    assert rows(load(tmp_path, mlperf_request("a", 0), tiny), "id, osl") == [("a", 5)]


def test_mlperf_failures_and_requests_that_never_end(tmp_path, tiny):
    failed = [
        event("sample.issued", 0, "bad", ["PromptData", "Hi", [1, 2, 3]]),
        event("error.generic", 11, "bad", ["ErrorData", "error", "HTTP 500"]),
        event("sample.complete", 10, "bad"),
    ]
    run = load(tmp_path, session([*failed, *mlperf_request("open", 0)[:2]]), tiny)
    assert rows(run, "status, error, e2e_ms, ttft_ms") == [
        ("failed", "HTTP 500", 10, None),
        ("unfinished", None, 9000, 100),
    ]
    assert run.get("bad").isl == 3 and run.report().complete


def test_mlperf_cut_between_lines_is_incomplete(tmp_path, tiny):
    assert not load(tmp_path, session(mlperf_request("a", 0))[:-2], tiny).report().complete


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"output": [" a a a", " a a"]}, (3, 20, "client")),
        ({"output": [" a a a", " a a"], "every_chunk": False}, (3, 25, "estimate")),
        ({"output": " a a a a a"}, (None, 10, "estimate")),
        ({"output": " a", "reasoning": [" a", " a"]}, (1, 20, "client")),
        ({"output": [" a a"], "every_chunk": False}, (2, None, None)),
    ],
)
def test_mlperf_tpot_uses_what_the_file_has(tmp_path, tiny, reply, expected):
    run = load(tmp_path, mlperf_request("a", 0, **reply), tiny)
    assert rows(run, "first_chunk_tokens, tpot_ms, tpot_source") == [expected]


def test_mlperf_has_no_times_for_calls_that_follow_text(tmp_path, tiny):
    calls = [[{"index": 0, "function": {"name": "one", "arguments": "{}"}}]]
    row = load(tmp_path, mlperf_request("a", 0, calls=calls), tiny).get("a")
    assert (row.tpot_ms, row.tpot_source, row.chunks) == (approx(50 / (row.osl - 1)), "estimate", 5)


def test_mlperf_calls_are_whole_or_in_deltas(tmp_path, tiny):
    whole = [{"id": "x", "function": {"name": "one", "arguments": '{"a": 1}'}}]
    deltas = [
        [{"index": 0, "function": part}] for part in ({"name": "one"}, {"arguments": '{"a"'}, {"arguments": ": 1}"})
    ]
    run = load(tmp_path, mlperf_request("a", 0, [], calls=whole) + mlperf_request("b", 0, [], calls=deltas), tiny)
    assert run.get("a").tool_call_tokens == run.get("b").tool_call_tokens == run.get("b").osl > 0


@pytest.mark.parametrize("make", [samples.aiperf, samples.aiperf_raw])
def test_aiperf_warm_up_errors_and_cancellations(tmp_path, tiny, make):
    error = {"error": {"message": "gone", "code": 499}}
    entries = [
        make(0, benchmark_phase="warmup"),
        make(1) | error,
        make(2, was_cancelled=True) | error | {"status": 499},
    ]
    assert rows(load(tmp_path, entries, tiny), "id, status") == [("r1", "failed"), ("r2", "unfinished")]


def test_aiperf_reply_that_was_not_streamed(tmp_path, tiny):
    responses = [{"perf_ns": 9, "text": '{"choices": [{"message": {"content": " a a"}}]}'}]
    run = load(tmp_path, [samples.aiperf_raw(0) | {"responses": responses}], tiny)
    assert rows(run, "status, osl, ttft_ms, e2e_ms") == [("ok", 2, None, 150)]


def test_aiperf_figures_are_marked_as_the_files_or_the_servers(tmp_path):
    with_usage = samples.aiperf(1)
    with_usage["metrics"]["usage_prompt_tokens"] = {"value": 30, "unit": "tokens"}
    run = load(tmp_path, [samples.aiperf(0), with_usage])
    assert rows(run, "isl, isl_source, osl_source") == [(1, "file", "file"), (30, "server", "file")]
    assert {"no_prompt_text", "no_reply_text"} <= set(codes(run.report().to_dict()))


def test_guidellm_keeps_what_overlaps_each_window(tmp_path, tiny):
    first = benchmark([guidellm_request(n) for n in range(4)], window=(1.12, 2.05), rate=1.0)
    run = load(tmp_path, [samples.guidellm(first, benchmark([guidellm_request(5)]))], tiny)
    assert rows(run, "id, tags['run'], tags['rate']") == [("r1", "1", "1.0"), ("r2", "1", "1.0"), ("r5", "2", "2.0")]
    data = run.report(definition="guidellm").to_dict()
    assert (data["metrics"]["ttft_ms"]["count"], data["metrics"]["tpot_ms"]["count"]) == (2, 3)
    assert "several_load_levels" in codes(data)


def test_guidellm_never_counts_a_length_that_was_only_asked_for(tmp_path, tiny):
    lists = {"incomplete": [guidellm_request(1, output=None)], "errored": [guidellm_request(2, output=" a")]}
    dropped = guidellm_request(0, request_args=None, output=None)
    run = load(tmp_path, [samples.guidellm(benchmark([dropped], **lists))], tiny)
    expected = [("ok", 6, "server", 6), ("unfinished", 5, "file", None), ("failed", 1, "client", None)]
    assert rows(run, "status, osl, osl_source, server_osl") == expected


def test_guidellm_sample_is_incomplete(tmp_path, tiny):
    about = {"config": {"sample_size": 1}, "metrics": {"request_totals": {"total": 9}}}
    result = load(tmp_path, [samples.guidellm(benchmark([guidellm_request(0)]) | about)], tiny).report()
    assert not result.complete and "keeps 1 of its 9" in str(result)


def test_inference_perf_reasoning_is_counted_though_it_has_no_time(tmp_path, tiny):
    run = load(tmp_path, [samples.inference_perf(0, before=frame(reasoning_content=" a a"))], tiny)
    assert rows(run, "osl, ttft_ms, tpot_ms, tpot_source") == [(7, 100, 10, "estimate")]
    assert "untimed_output" in codes(run.report().to_dict())
    assert run.report(definition="inference-perf").to_dict()["metrics"]["osl"]["total"] == 5


@pytest.mark.parametrize(
    ("dropped", "expected"),
    [
        ({"response"}, (5, "client", 100)),
        ({"response_chunks"}, (5, "client", 100)),
        ({"response", "response_chunks", "request"}, (6, "server", 100)),
        ({"info"}, (5, "client", None)),
    ],
)
def test_inference_perf_fields_can_be_switched_off(tmp_path, tiny, dropped, expected):
    entry = samples.inference_perf(0)
    for part in (entry["info"]["response_metrics"], entry):
        for key in dropped:
            part.pop(key, None)
    run = load(tmp_path, [entry], tiny)
    assert rows(run, "osl, osl_source, ttft_ms") == [expected] and run.report().complete


def test_a_files_figure_does_not_hide_a_prompt_that_cannot_be_counted(tmp_path, tiny):
    run = load(tmp_path, [samples.inference_perf(0) | {"request": '{"messages": []}'}], tiny)
    assert rows(run, "isl") == [(None,)] and not run.report().complete


def test_vllm_failure_may_have_no_message(tmp_path):
    run = load(tmp_path, [samples.vllm(output_lens=[6, 0, 0], errors=["", "", "Bad Gateway"])])
    assert rows(run, "status, osl, osl_source") == [("ok", 6, "server"), *[("failed", None, None)] * 2]


def test_vllm_text_without_its_reasoning_is_not_recounted(tmp_path, tiny):
    arrays = {"output_lens": [41] * 2, "itls": [[0.01] * 40] * 2, "generated_texts": [" a", ""]}
    run = load(tmp_path, [samples.vllm(2, **arrays)], tiny)
    assert rows(run, "osl, osl_source, tpot_ms") == [(41, "server", approx(10))] * 2
    assert "partial_reply_text" in codes(run.report().to_dict())


def test_appended_runs_are_tagged_and_a_summary_among_them_is_named(tmp_path):
    entries = [
        {"total_output_tokens_retokenized": 5},
        samples.sglang(1),
        samples.sglang(1, request_rate=4.0, duration=1.5),
    ]
    run = load(tmp_path, entries)
    assert rows(run, "tags['run'], tags['request_rate'], start_ns") == [("1", "inf", None), ("2", "4.0", None)]
    result = run.report()
    assert not result.complete and "--output-details" in str(result)
    assert {level["throughput"]["duration_s"] for level in result.to_dict()["levels"]} == {2.5, 1.5}


@pytest.mark.parametrize("arrays", [{"ttfts": [0.1, float("nan"), 0.1]}, {"itls": [[], "x", []]}, {"errors": ["", ""]}])
def test_a_bad_slot_costs_only_itself(tmp_path, arrays):
    data = load(tmp_path, [samples.vllm(**arrays)]).report().to_dict()
    assert not data["complete"] and data["requests"]["ok"] == 2


def test_mlperf_sorted_by_time_has_each_error_after_its_completion(tmp_path, tiny):
    events = [event("sample.issued", 0, id, ["PromptData", "Hi"]) for id in "ab"]
    events += [event("sample.complete", 10, id) for id in "ab"]
    run = load(tmp_path, session([*events, event("error.generic", 11, "a", ["ErrorData", "error", "gone"])]), tiny)
    assert rows(run, "id, status, error, osl") == [("a", "failed", "gone", 0), ("b", "ok", None, None)]


def test_inference_perf_is_known_without_its_nulls(tmp_path, tiny):
    entry = {key: value for key, value in samples.inference_perf(0).items() if value is not None}
    assert rows(load(tmp_path, [entry], tiny), "status, osl") == [("ok", 5)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_inference_perf_stream_that_stops_inside_a_frame(tmp_path, tiny, line_end):
    entry = samples.inference_perf(0) | {"error": {"error_type": "TimeoutError", "error_msg": ""}}
    entry["response"] = entry["response"][:-40].replace("\n", line_end)
    assert rows(load(tmp_path, [entry], tiny), "error, osl, tpot_ms") == [("TimeoutError", 5, 10)]


def test_inference_perf_without_the_response_warns_of_what_is_lost(tmp_path, tiny):
    run = load(tmp_path, [samples.inference_perf(0), samples.inference_perf(1) | {"response": None}], tiny)
    assert "only the content chunks of 1 request," in " ".join(str(run.report()).split())


def test_a_duration_in_a_string(tmp_path):
    assert load(tmp_path, [samples.sglang(duration="2.5")]).report().to_dict()["throughput"]["duration_s"] == 2.5
