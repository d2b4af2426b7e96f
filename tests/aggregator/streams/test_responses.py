import pytest
from openai.types.responses import ResponseStreamEvent

from aggregator.streams.responses import DELTAS
from tests.aggregator.streams.events import output_message, published, response, responses_event, responses_stream
from tokenlane import TokenCounter

OPENING, A, _, CLOSING = responses_stream(" a", " a")
CALL = {"type": "function_call", "id": "item0", "call_id": "c0", "name": "f", "arguments": '{"a": 1}'}
# The last words of events that only repeat a delta, announce a step, or end the stream.
KNOWN = {"added", "done", "created", "queued", "in_progress", "completed", "incomplete", "failed", "error"}
KNOWN |= {"searching", "interpreting", "generating", "compacting", "partial_image"}


def test_every_published_event_is_known():
    kinds = published(ResponseStreamEvent)
    assert {kind for kind, event in kinds.items() if "delta" in event.model_fields} <= DELTAS.keys()
    assert {kind for kind in kinds.keys() - DELTAS.keys() if kind.rpartition(".")[2] not in KNOWN} == set()


def test_text_counts_once(row_of):
    row = row_of(*zip((5, 100, 110, 120, 500), responses_stream(" a", " a", " a"), strict=True))
    assert (row.status, row.osl, row.ttft_ms, row.tpot_ms, row.finish_reason) == ("ok", 3, 100, 10, "completed")
    assert (row.server_isl, row.server_osl, row.cached_tokens) == (20, 3, 16)


def test_text_that_no_delta_brought_counts(row_of):
    row = row_of((5, OPENING), (100, CLOSING))
    assert (row.osl, row.ttft_ms) == (2, 100)


def test_reasoning_counts_and_a_refusal_is_content(row_of):
    thought = responses_event("response.reasoning_text.delta", delta=" a")
    item = {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": " a a"}]}
    row = row_of(
        (100, thought),
        (110, thought),
        (115, responses_event("response.output_item.done", item=item)),
        (120, responses_event("response.refusal.delta", delta=" a")),
        (200, CLOSING),
    )
    assert (row.osl, row.reasoning_tokens, row.ttft_ms, row.first_answer_ms, row.tpot_ms) == (3, 2, 100, 120, 10)


def test_a_summary_sets_ttft_but_is_none_of_the_tokens(row_of):
    summary = responses_event("response.reasoning_summary_text.delta", delta="I think.")
    end = responses_event("response.completed", response=response(output_tokens=502, reasoning_tokens=500))
    row = row_of((100, summary), (200, summary), (2000, A), (2010, A), (2020, end))
    assert (row.ttft_ms, row.first_answer_ms, row.osl, row.tpot_ms) == (100, 2000, 2, 10)
    assert (row.reasoning_tokens, row.server_reasoning_tokens) == (0, 500)


@pytest.mark.parametrize("with_deltas", [True, False])
def test_calls_are_merged_and_count_once(row_of, tiny, with_deltas):
    items = [CALL, CALL | {"id": "item1", "call_id": "c1", "name": "g"}]
    added, done = (
        [responses_event(kind, output_index=n, item=item | change) for n, item in enumerate(items)]
        for kind, change in (("response.output_item.added", {"arguments": ""}), ("response.output_item.done", {}))
    )
    deltas = [
        responses_event("response.function_call_arguments.delta", output_index=n, item_id=f"item{n}", delta=text)
        for text in ('{"a"', ": 1}")
        for n in (0, 1)
    ]
    frames = [*added, *deltas * with_deltas, *done, responses_event("response.completed", response=response(*items))]
    row = row_of(*enumerate(frames, 100))
    tokens = sum(TokenCounter(tiny).count(['<call>f {"a": 1}</call>', '<call>g {"a": 1}</call>']))
    assert (row.osl, row.tool_call_tokens, row.ttft_ms, row.osl_source) == (tokens, tokens, 100, "estimate")


def test_a_call_that_the_server_runs_makes_the_count_an_estimate(row_of):
    item = {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search", "query": "q"}}
    row = row_of((50, responses_event("response.output_item.done", item=item)), (100, A), (200, CLOSING))
    assert (row.osl - row.tool_call_tokens, row.osl_source) == (1, "estimate")


def test_an_incomplete_response_is_a_result(row_of):
    cut = response(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
    row = row_of((100, A), (110, responses_event("response.incomplete", response=cut)))
    assert (row.status, row.osl, row.finish_reason) == ("ok", 1, "max_output_tokens")


FAILED = response(status="failed", error={"code": "server_error", "message": "out of memory"})


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (responses_event("response.failed", response=FAILED), "out of memory"),
        (responses_event("error", message="out of memory"), "out of memory"),
        (responses_event("error", message="out of memory").partition(b"\n")[2], "out of memory"),
        (responses_event("response.output_text.done", text=" a"), "the stream stopped"),
    ],
)
def test_a_broken_stream_fails(row_of, ending, cause):
    row = row_of((100, A), (110, ending))
    assert row.status == "failed"
    assert cause in row.error


def test_an_unknown_step_passes_and_an_unknown_delta_leaves_no_short_count(row_of):
    assert row_of((100, A), (105, b'data: {"type": "response.nap.began"}\n\n'), (110, CLOSING)).osl == 1
    row = row_of((100, A), (105, b'data: {"type": "response.song.delta", "delta": "la"}\n\n'), (110, CLOSING))
    assert row.osl is None
    assert "response.song.delta" in row.problem


def test_a_response_that_was_not_streamed(row_of):
    row = row_of(response=response(output_message(" a a"), CALL))
    assert (row.status, row.osl - row.tool_call_tokens, row.server_osl, row.ttft_ms) == ("ok", 2, 3, None)
    assert row.tool_call_tokens > 0
    assert row_of(response=FAILED).error == "out of memory"
    assert "still queued" in row_of(response=response(status="queued")).problem
