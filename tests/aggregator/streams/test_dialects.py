"""The corners of Gemini's, Ollama's, SGLang's and the other dialects that the simulated server does not reach."""

import json

import pytest
from pytest import approx

from tests.support import chat, frame, is_whole


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def candidate(*parts, **fields):
    return {"candidates": [{"content": {"parts": list(parts)}, **fields}]}


GEMINI = {"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"maxOutputTokens": 9}}
ENDED = candidate({"text": " b"}, finishReason="STOP") | {"usageMetadata": {"promptTokenCount": 4}}


def test_gemini_without_sse_streams_one_json_array(row_of):
    first, last = json.dumps(candidate({"text": " a"}), indent=2).encode(), json.dumps(ENDED, indent=2).encode()
    row = row_of((100, b"[" + first), (105, b"\n,\r\n" + last[:9]), (110, last[9:]), (500, b"\n]"), body=GEMINI)
    assert (row.status, row.isl, row.osl, row.ttft_ms, row.tpot_ms, row.max_tokens) == ("ok", 4, 2, 100, 10, 9)


def test_a_whole_gemini_response_has_no_chunk_times(row_of):
    row = row_of((100, json.dumps(ENDED, indent=1).encode()), body=GEMINI)
    assert (row.status, row.osl, row.ttft_ms) == ("ok", 1, None)


@pytest.mark.parametrize(
    ("value", "status", "osl"),
    [
        ({"promptFeedback": {"blockReason": "SAFETY"}}, "failed", 0),
        (candidate({"text": " a"}, finishReason="SAFETY"), "ok", 1),
        (candidate({"text": " a"}, finishReason="MALFORMED_FUNCTION_CALL"), "failed", 1),
        (candidate({"text": " a"}), "failed", 1),
        (candidate({"hologram": {}}, finishReason="STOP"), "ok", None),
    ],
)
def test_how_a_gemini_stream_ends(row_of, value, status, osl):
    row = row_of((100, event(value)), body=GEMINI)
    assert (row.status, row.osl) == (status, osl)


def line(**fields):
    return json.dumps({"done": False, **fields}).encode() + b"\n"


def test_ollama_puts_a_prompt_through_the_template_unless_it_is_raw(row_of):
    reads = (100, line(response=" a")), (110, line(response=" b")), (120, line(response="", done=True))
    templated, raw = (row_of(*reads, body={"prompt": "Hi", "raw": raw}) for raw in (False, True))
    assert (templated.isl, raw.isl) == (row_of((1, frame("stop", content=" a"))).isl, 1)
    assert (raw.osl, raw.tpot_ms) == (2, 10)


def test_an_ollama_stream_is_whole_from_its_last_line(row_of):
    lines = [line(response=" a")] * 6 + [line(response="", done=True)]
    assert [is_whole(b"".join(lines[:n])) for n in range(1, 8)] == [False] * 6 + [True]
    assert row_of((1, lines[0]), (2, b'{"error": "out of memory"}\n')).error == "out of memory"


def step(text, tokens, reason=None, **fields):
    return event({"text": text, "meta_info": {"completion_tokens": tokens, "finish_reason": reason}, **fields})


@pytest.mark.parametrize(
    "texts", [[" a", " a", " a", " a"], [" a", " b", " c", " a"], [" a", " a a", " a a a", " a a a a"]]
)
def test_sglang_may_send_all_the_text_or_only_what_is_new(row_of, texts):
    reads = [(100 + 10 * n, step(text, n + 1, {"type": "length"} if n == 3 else None)) for n, text in enumerate(texts)]
    row = row_of(*reads, body={"input_ids": [1, 2, 3]})
    assert (row.isl, row.osl, row.tpot_ms) == (3, 4, 10)


def test_sglang_answers_a_batch_with_a_list(row_of):
    one = {"text": " a b", "meta_info": {"prompt_tokens": 1, "completion_tokens": 2, "finish_reason": {"type": "stop"}}}
    row = row_of((100, json.dumps([one, one]).encode()), body={"text": ["Hi", "Hi"]})
    assert (row.isl, row.server_isl, row.osl, row.server_osl, row.choices, row.ttft_ms) == (2, 2, 4, 4, 2, None)


def test_ids_are_the_count_only_if_all_the_text_came_with_them(row_of):
    def with_ids(text, ids):
        return event({"choices": [{"text": text, "token_ids": ids}]})

    assert row_of((1, with_ids(" a", [1, 2])), (2, with_ids(" b", [3])), finish_reason="stop").osl == 3
    assert row_of((1, with_ids(" a", [1, 2, 3])), (2, with_ids(" b", None)), finish_reason="stop").osl == 2


@pytest.mark.parametrize(
    ("pieces", "first_answer"),
    [
        (["<th", "ink> a a</th", "ink>", "\n\n", " b"], 5),
        ([" a a", "</think>\n b"], 2),
        (["<think>", " a a"], None),
    ],
)
def test_reasoning_between_tags(row_of, pieces, first_answer):
    row = row_of(*((n, frame(content=piece)) for n, piece in enumerate(pieces, 1)), finish_reason="stop")
    assert (row.reasoning_tokens, row.ttft_ms, row.first_answer_ms) == (2, 1, first_answer)


def test_an_answer_may_speak_of_the_tags(row_of):
    row = row_of((1, frame("stop", content="Write <think> and </think>.")))
    assert (row.reasoning_tokens, row.first_answer_ms) == (0, 1)


def test_reasoning_details_that_repeat_the_reasoning_count_once(row_of):
    assert row_of((1, frame("stop", reasoning=" a", reasoning_details=[{"text": " a"}]))).osl == 1


def test_an_echo_in_a_chunk_of_its_own_is_not_the_first_token(row_of):
    reads = [(ms, event({"choices": [{"text": text}]})) for ms, text in [(5, "Hi"), (100, " a"), (110, " b")]]
    row = row_of(*reads, body={"prompt": "Hi", "echo": True}, finish_reason="length")
    assert (row.osl, row.ttft_ms, row.tpot_ms) == (2, 100, 10)
    assert row_of(*reads, body={"prompt": [7], "echo": True}, finish_reason="length").osl is None


def test_empty_chunks_that_may_be_tokens_make_an_estimate(row_of):
    reads = [(10 * n, frame(content=text)) for n, text in enumerate([" a", "", "", "", " b", " c"], 1)]
    row = row_of(*reads, body=chat(ignore_eos=True), finish_reason="length")
    assert (row.tpot_ms, row.tpot_source) == (approx(10), "estimate")


@pytest.mark.parametrize("data", [b"\x00\x00\x01\x10binary", b"<html>Welcome</html>", b"data: Hello\n\n", b'{"a": 1}'])
def test_what_cannot_be_read_is_not_the_servers_failure(row_of, data):
    row = row_of((1, data))
    assert (row.status, row.osl) == ("ok", None) and "in no API" in row.problem and "begins" in row.note


def test_a_whole_response_with_no_choice_failed(row_of):
    assert row_of((1, b'{"choices": []}')).error_code == "no_choice"
