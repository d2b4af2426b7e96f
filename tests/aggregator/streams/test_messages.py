import pytest
from anthropic.types import RawContentBlockDelta, RawMessageStreamEvent
from anthropic.types.beta import BetaRawContentBlockDelta, BetaRawMessageStreamEvent

from aggregator.streams import anthropic
from tests.aggregator.streams.events import block, block_delta, message, message_end, messages_stream, published
from tokenlane import TokenCounter

OPENING, A, CLOSING = messages_stream(" a")
CALL = {"type": "tool_use", "id": "t", "name": "f", "input": {}}


def test_every_published_event_is_known():
    assert published(RawMessageStreamEvent).keys() | published(BetaRawMessageStreamEvent).keys() == anthropic._EVENTS


@pytest.mark.parametrize("kind", published(RawContentBlockDelta) | published(BetaRawContentBlockDelta))
def test_every_published_delta_is_known(row_of, kind):
    delta = b'data: {"type": "content_block_delta", "index": 0, "delta": {"type": "%b"}}\n\n'
    assert row_of((100, A), (110, delta % kind.encode()), (120, CLOSING)).osl == 1
    assert row_of((100, A), (110, delta % b"song_delta"), (120, CLOSING)).osl is None


def test_the_opening_proves_no_token_and_the_cache_is_part_of_the_prompt(row_of):
    row = row_of(*zip((5, 100, 110, 120, 500), messages_stream(" a", " a", " a"), strict=True))
    assert (row.status, row.osl, row.ttft_ms, row.tpot_ms, row.finish_reason) == ("ok", 3, 100, 10, "end_turn")
    assert (row.server_isl, row.cached_tokens, row.server_osl) == (20, 10, 3)


def test_later_usage_replaces_only_what_it_repeats(row_of):
    end = message_end(input_tokens=14, output_tokens=9, output_tokens_details={"thinking_tokens": 8})
    row = row_of((5, OPENING), (100, A), (110, end))
    assert (row.server_isl, row.server_osl, row.server_reasoning_tokens) == (30, 9, 8)


def test_thinking_counts_and_its_signature_does_not(row_of):
    row = row_of(
        (
            5,
            OPENING
            + block(0, type="redacted_thinking", data="xyz")
            + block(1, type="thinking", thinking="", signature=""),
        ),
        (100, block_delta(1, type="thinking_delta", thinking=" a")),
        (110, block_delta(1, type="thinking_delta", thinking=" a")),
        (115, block_delta(1, type="signature_delta", signature="c2lnbmVk")),
        (120, A),
        (200, CLOSING),
    )
    assert (row.osl, row.reasoning_tokens, row.chunks, row.ttft_ms, row.first_answer_ms) == (3, 2, 3, 100, 120)


def test_a_call_counts_the_same_streamed_or_not(row_of, tiny):
    parts = [block_delta(1, type="input_json_delta", partial_json=text) for text in ("", '{"a"', ": 1}")]
    streamed = row_of(*enumerate([OPENING, block(1, **CALL), *parts, message_end("tool_use", output_tokens=9)], 99))
    whole = row_of(response=message(CALL | {"input": {"a": 1}}, stop_reason="tool_use"))
    [tokens] = TokenCounter(tiny).count(['<call>f {"a": 1}</call>'])
    assert (streamed.osl, whole.osl, streamed.ttft_ms, streamed.chunks) == (tokens, tokens, 100, 3)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (
            b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}\n\n',
            "Busy",
        ),
        (b'data: {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}\n\n', "Busy"),
        (b"", "the stream stopped"),
    ],
)
def test_a_broken_stream_fails_and_has_no_server_osl(row_of, ending, cause):
    row = row_of((5, OPENING), (100, A), (110, ending))
    assert (row.status, row.server_osl) == ("failed", None)
    assert cause in row.error


def test_a_message_that_was_not_streamed(row_of):
    thinking = {"type": "thinking", "thinking": " a", "signature": "s"}
    row = row_of(response=message(thinking, {"type": "text", "text": " a a"}, stop_reason="max_tokens"))
    assert (row.osl, row.reasoning_tokens, row.server_isl, row.ttft_ms) == (3, 1, 20, None)
    assert row.finish_reason == "max_tokens"


def test_the_clients_usage_object_may_be_passed_by_hand(row_of):
    assert row_of((100, A), usage=message().usage, finish_reason="end_turn").server_isl == 20
