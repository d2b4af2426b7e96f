"""OpenAI chat and completions, from raw bytes to a row. " a" is one token."""

import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.chat.chat_completion_chunk import ChoiceDelta

from aggregator.streams.openai import Delta
from tests.models import model
from tests.support import MS, chat, frame
from tokenlane import Aggregator, TokenCounter

DONE = b"data: [DONE]\n\n"
STOP = frame("stop") + DONE
A = frame(content=" a")


def sse(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def call(index=None, name=None, arguments=None, id=None):
    return [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]


def test_a_role_is_not_output(row_of):
    assert row_of((5, frame(role="assistant", content="")), (300, frame(content="Hi")), (301, STOP)).ttft_ms == 300


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_sets_ttft(row_of, field):
    row = row_of((100, frame(**{field: " a"})), (2000, A), (2000, STOP))
    assert (row.ttft_ms, row.first_answer_ms, row.osl, row.reasoning_tokens) == (100, 2000, 2, 1)


def test_reasoning_alone_counts_though_the_template_ignores_it(row_of):
    row = row_of(*[(100 + n, frame(reasoning=" a")) for n in range(20)], (200, STOP))
    assert (row.osl, row.first_answer_ms) == (20, None)


def test_one_delta_may_have_reasoning_under_both_names_and_content(row_of):
    row = row_of((100, frame(reasoning=" a a", reasoning_content=" a a", content=" a")), (200, STOP))
    assert (row.osl, row.reasoning_tokens) == (3, 2)


@pytest.mark.parametrize(
    "fragments",
    [
        [call(0, "f", "{"), call(1, "g", '{"b"'), call(0, None, '"a": 1}'), call(1, None, ": 2}")],
        [call(0, "f", "{", "x"), call(1, "g", '{"b"', "y"), call(0, "f", '"a": 1}', "x"), call(1, "g", ": 2}", "y")],
        [call(0, "f", "{", "x"), call(0, None, '"a": 1}'), call(0, "g", '{"b"', "y"), call(0, None, ": 2}")],
        [call(None, "f", "{"), call(None, None, '"a": 1}'), call(None, "g", '{"b"'), call(None, None, ": 2}")],
    ],
    ids=["interleaved", "names repeated", "one index", "no index"],
)
def test_tool_calls_are_merged_and_set_the_pace(row_of, tiny, fragments):
    row = row_of(*[(100 * n, frame(tool_calls=it)) for n, it in enumerate(fragments, 1)], (900, STOP))
    *calls, first = TokenCounter(tiny).count(['<call>f {"a": 1}</call>', '<call>g {"b": 2}</call>', "f{"])
    assert (row.osl, row.tool_call_tokens, row.osl_source, row.ttft_ms) == (sum(calls), sum(calls), "estimate", 100)
    assert row.tpot_ms == pytest.approx(300 / (sum(calls) - first))


def test_tpot_leaves_out_the_whole_first_chunk(row_of):
    assert row_of((100, frame(content=" a" * 20)), (300, frame(content=" a" * 20)), (300, STOP)).tpot_ms == 10


@pytest.mark.parametrize("choices", [[], [{"index": 0, "delta": {"content": ""}}]])
@pytest.mark.parametrize("opening", [None, {"completion_tokens": 0}])
def test_closing_usage_is_not_output(row_of, choices, opening):
    usage = sse({"choices": choices, "usage": {"prompt_tokens": 9, "completion_tokens": 3}})
    row = row_of(
        (5, frame(usage=opening)), (100, A), (110, A), (120, A), (500, usage), (500, DONE), body=chat(max_tokens=100)
    )
    assert (row.tpot_ms, row.osl, row.server_osl, row.max_tokens) == (10, 3, 3, 100)


@pytest.mark.parametrize(
    "proof",
    [
        frame(content="", usage={"completion_tokens": 1}),
        sse({"choices": [{"delta": {}, "token_ids": [7]}]}),
        sse({"choices": [{"delta": {"content": ""}, "logprobs": {"content": [{"token": "", "logprob": -1}]}}]}),
    ],
)
def test_a_token_without_text_sets_ttft(row_of, proof):
    rest = frame(content=" a" * 19, usage={"completion_tokens": 20})
    assert row_of((100, proof), (290, rest), (290, STOP)).ttft_ms == 100


@pytest.mark.parametrize("counts", ["client", "server"])
def test_hidden_reasoning_takes_no_part_in_tpot(tiny, counts):
    with Aggregator(tiny, live="off", shards=0, counts=counts) as agg:
        request = agg.request(chat(), id=1, t_ns=0)
        for n in range(10):
            request.feed(A, t_ns=(100 + 10 * n) * MS)
        usage = {"prompt_tokens": 9, "completion_tokens": 510, "completion_tokens_details": {"reasoning_tokens": 500}}
        request.feed(frame("stop", usage), t_ns=200 * MS)
        request.finish(t_ns=200 * MS)
        assert agg.drain().to_dict()["metrics"]["tpot_ms"]["mean"] == pytest.approx(10)
        assert agg.get(1).server_reasoning_tokens == 500


def test_a_tokenizer_that_adds_bos_adds_none_to_the_output():
    with Aggregator(model("small-nfc"), live="off", shards=0) as agg:
        with agg.request(chat(), id=1) as request:
            for data in [A] * 10 + [STOP]:
                request.feed(data)
        assert agg.get(1).osl == 10


def test_four_token_chunks_keep_their_times_and_sizes(row_of):
    row = row_of(*[(40 * n, frame(content=" a" * 4)) for n in range(1, 51)], (2000, STOP))
    assert (row.osl, row.chunks, row.output_bytes, row.tpot_ms) == (200, 50, 400, 10)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (sse({"error": {"message": "out of memory", "code": 500}}) + DONE, "out of memory"),
        (sse({"error": "out of memory"}), "out of memory"),
        (sse({"object": "error", "message": "out of memory"}) + DONE, "out of memory"),
        (b"event: error\ndata: out of memory\n\n", "out of memory"),
        (b'error: {"message": "out of memory"}\n\n', "out of memory"),
        (frame("error"), "finish reason is 'error'"),
        (b"", "neither a finish reason nor [DONE]"),
        (A[:30], "neither a finish reason nor [DONE]"),
    ],
)
def test_a_broken_stream_fails_with_its_cause(row_of, ending, cause):
    row = row_of((100, A), (110, ending))
    assert (row.status, row.osl) == ("failed", 1)
    assert cause in row.error


@pytest.mark.parametrize("body", [b'{"error": {"message": "busy"}}', b'{"detail": "busy"}', b"busy\n"])
def test_an_http_error_keeps_the_servers_words(row_of, body):
    row = row_of((10, body), status=503)
    assert (row.status, row.error) == ("failed", "HTTP 503: busy")


@pytest.mark.parametrize(
    "respell",
    [
        lambda data: data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.replace(b"data: ", b"data:"),
        lambda data: b": keep-alive\n\n" + data.replace(b"\n\n", b"\n: note\nid: 4\n\n\n"),
        lambda data: data.replace(b"[{", b"[\ndata: {"),
        lambda data: b"event: ping\ndata: ping\n\ndata:\n\n" + data,
    ],
    ids=["clean", "CRLF", "CR", "no space", "comments", "two lines", "pings"],
)
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_spelling_and_cuts_change_nothing(row_of, tiny, respell, size):
    texts = ["café", " 世界", "!"]
    frames = [b'data: {"choices": [{"delta": {"content": "%b"}}]}\n\n' % text.encode() for text in texts]
    timed = zip((100, 110, 120, 130), map(respell, [*frames, STOP]), strict=True)
    row = row_of(*[(ms, data[at : at + size]) for ms, data in timed for at in range(0, len(data), size)])
    osl, first = TokenCounter(tiny).count(["".join(texts), texts[0]])
    assert (row.status, row.osl, row.ttft_ms, row.tpot_ms) == ("ok", osl, 100, pytest.approx(20 / (osl - first)))


def test_a_byte_order_mark_and_a_missing_last_blank_line(row_of):
    row = row_of((100, b"\xef\xbb\xbf" + A), (110, A), (120, frame("stop").rstrip()))
    assert (row.status, row.osl) == ("ok", 2)


def test_a_frame_takes_the_time_of_the_read_that_completes_it(row_of):
    assert row_of((50, A[:-1]), (100, A[-1:]), (110, STOP)).ttft_ms == 100


def test_two_escaped_surrogates_are_one_character(row_of, tiny):
    row = row_of((100, frame(content="\ud83d")), (110, frame(content="\ude00")), (120, STOP))
    assert [row.osl] == TokenCounter(tiny).count(["😀"])


def test_choices_are_joined_alone(row_of):
    row = row_of(
        (100, frame(content="H")),
        (105, frame(content=" a", index=1)),
        (110, frame(content="i a")),
        (135, frame(content=" a", index=1)),
        (140, frame("stop") + frame("stop", index=1)),
    )
    assert (row.choices, row.osl, row.tpot_ms) == (2, 4, 20)


def test_frames_in_one_read_are_one_chunk(row_of):
    assert row_of((100, A * 5), (200, A * 5), (200, STOP)).tpot_ms == 20


def test_a_cancelled_request_counts_in_throughput(tiny):
    with Aggregator(tiny, live="off", shards=0) as agg:
        request = agg.request(chat(), t_ns=0)
        request.feed(A * 10 + A[:20], t_ns=500 * MS)
        request.cancel(t_ns=1000 * MS)
        report = agg.drain().to_dict()
    assert (report["requests"]["unfinished"], report["throughput"]["output_tokens_per_s"]) == (1, 10)


def test_completions_frames_are_read_whatever_the_request(row_of):
    texts = [sse({"choices": [{"text": " a", "finish_reason": reason}]}) for reason in (None, None, "length")]
    row = row_of(*zip((100, 110, 120), texts, strict=True))
    assert (row.status, row.osl, row.tpot_ms, row.finish_reason) == ("ok", 3, 10, "length")


@pytest.mark.parametrize("odd", [b"data: {not json\n\n", b"data: t json}\n\n", sse([1]), frame(content=7)])
def test_a_frame_that_cannot_be_read_leaves_no_short_count(row_of, odd):
    row = row_of((100, A), (110, odd), (120, STOP))
    assert (row.status, row.osl) == ("ok", None)
    assert "a frame cannot be read" in row.problem


def test_an_event_of_the_servers_own_costs_nothing(row_of):
    row = row_of((100, A), (110, sse({"queue": {"depth": 3}})), (120, STOP))
    assert (row.status, row.osl, row.problem) == ("ok", 1, None)


def test_audio_is_the_servers_to_count(row_of):
    row = row_of((100, frame(audio={"data": "AAAA"})), (200, frame("stop", {"completion_tokens": 40})))
    assert (row.ttft_ms, row.osl, row.osl_source) == (100, 40, "server")


def test_every_published_field_of_a_delta_is_read():
    assert ChoiceDelta.model_fields.keys() - set(Delta.__struct_fields__) == set()


def test_a_reply_that_was_not_streamed(row_of):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": " a a"}}
    whole = ChatCompletion(id="1", created=1, model="m", object="chat.completion", choices=[choice])
    data = whole.model_dump_json(indent=1).encode()
    for row in (row_of(response=whole), row_of((20, data[:9]), (50, data[9:]))):
        assert (row.status, row.osl, row.ttft_ms, row.tpot_ms, row.e2e_ms) == ("ok", 2, None, None, 50)


def test_usage_whose_counts_are_strings(row_of):
    row = row_of((1, A), (2, frame("stop", {"prompt_tokens": "12", "completion_tokens": "2"})))
    assert (row.server_isl, row.server_osl) == (12, 2)


def test_text_beside_a_delta_is_not_counted_again(row_of):
    copied = [sse({"choices": [{"text": " a", "delta": {field: " a"}}]}) for field in ("reasoning", "content")]
    row = row_of(*enumerate([*copied, STOP]))
    assert (row.osl, row.reasoning_tokens) == (2, 1)


@pytest.mark.parametrize("body", [{"prompt": " a a"}, {"input": " a a"}])
def test_a_null_field_of_another_api_is_absent(row_of, body):
    with_nulls = dict.fromkeys(("messages", "prompt", "input")) | body
    assert row_of((1, STOP), body=with_nulls).isl == row_of((1, STOP), body=body).isl > 0


def test_a_message_that_closes_a_stream_is_not_counted_again(row_of):
    again = sse({"choices": [{"message": {"content": " a a"}, "finish_reason": "stop"}]})
    row = row_of((10, A), (20, A), (90, again))
    assert (row.status, row.osl, row.tpot_ms) == ("ok", 2, 10)


def test_a_ping_that_holds_the_date(row_of):
    ping = b"event: ping\r\ndata: 2025-01-01 10:00:00.123456\r\n\r\n"
    assert row_of((10, A), (15, ping), (20, A + STOP)).osl == 2


def test_an_error_body_that_breaks_off_a_stream_gives_the_cause(row_of):
    row = row_of((10, A), (20, json.dumps({"error": {"message": "out of memory"}}, indent=2).encode()))
    assert (row.status, row.error, row.osl) == ("failed", "out of memory", 1)
