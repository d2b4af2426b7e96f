"""Streams made up after public bug reports. Each key names its report, as a repository on GitHub and a number."""

import json

import pytest
from pytest import approx

from tests.support import chat, frame

DONE = b"data: [DONE]\n\n"
WORDS = [" one", " two", " three", " Hi", " world", " two", " one", " Hi", " three", " a"]
TEXT = "".join(WORDS)
PIECES = ['{"path":', ' "one",', ' "text":', ' "two three"}']
ARGUMENTS = "".join(PIECES)


def sse(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def said(*words):
    return [frame(content=word) for word in words or WORDS]


def call(arguments, name=None):
    return frame(tool_calls=[{"index": 0, "id": name and "c1", "function": {"name": name, "arguments": arguments}}])


def called(*frames):
    return [call("", "write"), *frames, frame("tool_calls") + DONE]


def messages(first, last):
    texts = [{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": it}} for it in WORDS]
    start = {"type": "message_start", "message": {"content": [], "usage": first | {"output_tokens": 0}}}
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last | {"output_tokens": 10}}
    return [sse(start) + sse(texts[0]), *map(sse, texts[1:]), sse(end) + sse({"type": "message_stop"})]


STOP = frame("stop") + DONE
PLAIN, CALL = [*said(), STOP], called(*map(call, PIECES))
USAGE = {"prompt_tokens": 9, "completion_tokens": 10}
THOUGHTS = [frame(content=[{"type": "reasoning", "summary": [{"type": "summary_text", "text": it}]}]) for it in WORDS]
# A stream, and a sound one that must give the same row.
ALIKE = {
    "earendil-works/pi 7441": ([*said(), sse({"choices": [], "usage": USAGE})], PLAIN),
    "ollama/ollama 4357": ([*(frame("", content=word) for word in WORDS), STOP], PLAIN),
    "abundantbeing/hermes-browser-extension 11": (
        [*said(), sse({"choices": [{"index": 0, "message": {"content": TEXT}, "finish_reason": "stop"}]})],
        PLAIN,
    ),
    "infiniflow/ragflow 15443": ([*said(*WORDS, TEXT), STOP], PLAIN),
    "linagora/openrag 462": ([*said(*WORDS[:9]), frame("stop", content=WORDS[9]), STOP], PLAIN),
    "NousResearch/hermes-agent 35718": (called(*(call("".join(PIECES[: n + 1])) for n in range(4))), CALL),
    "elizaOS/eliza 16973": (called(*map(call, PIECES), call(ARGUMENTS)), CALL),
    "mcowger/plexus 722": (called(*(call(piece, "write") for piece in PIECES)), CALL),
}
NOT_READ = {
    "earendil-works/pi 7062": [*THOUGHTS[:5], *PLAIN[5:]],
    "reka-ai/reka-sdk-python 8": [sse({"responses": [{"chunk": {"content": TEXT[:n]}}]}) for n in (4, 8, 14)],
    "microsoft/sample-app-aoai-chatGPT 368": [
        *(sse({"choices": [{"index": 0, "messages": [{"delta": {"content": word}}]}]}) for word in WORDS),
        DONE,
    ],
}
# The usage of a Messages stream's first event and of its last, and the prompt's tokens.
CACHED = {
    "jeremychone/rust-genai 258": ({"input_tokens": 3602}, {"cache_read_input_tokens": 3604}, 3604),
    "maximhq/bifrost 5355": ({"input_tokens": 8834}, {"input_tokens": 18, "cache_read_input_tokens": 8831}, 8849),
}


@pytest.fixture
def row(row_of):
    return lambda frames: row_of(*((100 + 10 * n, data) for n, data in enumerate(frames)), body=chat(stream=True))


@pytest.mark.parametrize("report", ALIKE)
def test_it_is_counted_as_a_sound_stream_is(row, report):
    odd, sound = map(row, ALIKE[report])
    for name in ("status", "osl", "osl_source", "reasoning_tokens", "ttft_ms", "tpot_ms"):
        assert getattr(odd, name) == getattr(sound, name), (name, odd.caveats, odd.problem, odd.error)


@pytest.mark.parametrize("report", NOT_READ)
def test_it_is_uncounted_with_a_reason(row, report):
    found = row(NOT_READ[report])
    assert (found.status, found.osl, bool(found.problem)) == ("ok", None, True)


@pytest.mark.parametrize("report", CACHED)
def test_cached_tokens_count_once(row, report):
    first, last, prompt = CACHED[report]
    found = row(messages(first, last))
    assert (found.server_isl, found.cached_tokens) == (approx(prompt, abs=2), last["cache_read_input_tokens"])


def test_a_word_that_is_said_over_and_over_is_no_copy(row):
    assert row([*said(*[" a"] * 4, " a" * 4), STOP]).osl == 8


def test_reasoning_text_is_read(row):
    found = row([*[frame(reasoning_text=" a")] * 20, *said(*[" a"] * 5), STOP])
    assert (found.osl, found.reasoning_tokens, found.osl_source) == (25, 20, "client")
