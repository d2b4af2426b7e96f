"""Against a real server, ISL is its `prompt_tokens`, and each difference in OSL is accounted for."""

import asyncio
import json
import runpy

import anthropic
import httpx
import openai
import pytest

from tests.models import ROOT, model
from tokenlane import Aggregator, instrument, label

# llama.cpp's server sometimes drops a connection that is used again.
FRESH = {"Connection": "close"}
USER = {"role": "user", "content": "What is the capital of France?"}


@pytest.fixture
def agg(url):
    with Aggregator(model("smollm2")) as agg:
        yield agg


def check(url, row, pieces, limit):
    """`pieces` are the texts that the caller got. Each is a token, or the tokens that it took to end a character."""

    def count(text):
        return len(httpx.post(url + "/tokenize", json={"content": text}).json()["tokens"])

    text = "".join(pieces)
    sent = sum(1 if piece.isascii() else count(piece) for piece in pieces)
    # The Responses endpoint says "completed" of a reply that it cut, too.
    stopped = row.finish_reason in ("stop", "end_turn") or (row.finish_reason == "completed" and sent < limit)
    # The server counts the token that ended the reply, and a model may spell a text in more tokens than it encodes to.
    respelled, unsent = sent - count(text), row.server_osl - sent - stopped
    print(f"{row.id}: ISL {row.isl}, server {row.server_isl}; OSL {row.osl}, server {row.server_osl}", end=" ")
    print(f"({stopped:d} end of sequence, {respelled} respelled, {unsent} unsent)")
    assert (row.status, row.isl, row.isl_source) == ("ok", row.server_isl, "client")
    assert (row.osl, row.osl_source) == (count(text), "client")
    # Only the limit can cut a character short, and a character has at most four bytes.
    assert 0 <= unsent <= (0 if stopped or text.isascii() else 3)
    assert 0 < row.ttft_ms < row.e2e_ms
    assert row.chunks <= len(pieces)
    assert row.chunks == 1 or 0 < row.tpot_ms < row.e2e_ms


def test_the_example_runner(url, agg):
    runner = runpy.run_path(str(ROOT / "docs/examples/runner.py"))
    replies = asyncio.run(runner["run"](agg, url, "smollm2", 4))
    report = agg.drain().to_dict()
    assert (report["complete"], report["requests"]["total"], report["requests"]["ok"]) == (True, 8, 8)
    for id, reply in sorted(replies.items()):
        frames = [json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]
        texts = [choice["delta"].get("content") for frame in frames for choice in frame["choices"]]
        assert agg.get(id).isl == frames[-1]["usage"]["prompt_tokens"]
        check(url, agg.get(id), list(filter(None, texts)), 32)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(url, agg):
    client = instrument(openai.OpenAI(base_url=url + "/v1", api_key="none", default_headers=FRESH), agg)
    with client, label("completions"):
        chunks = client.completions.create(
            model="smollm2", prompt="1, 2, 3,", max_tokens=12, temperature=0, stream=True
        )
        pieces = [choice.text for chunk in chunks for choice in chunk.choices if choice.text]
    check(url, agg.get("completions"), pieces, 12)


def test_responses(url, agg):
    client = instrument(openai.OpenAI(base_url=url + "/v1", api_key="none", default_headers=FRESH), agg)
    parts = [{"type": "input_text", "text": text} for text in ("Name a color.", "One word.")]
    items = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}]
    body = {"model": "smollm2", "instructions": "Be brief.", "input": items, "max_output_tokens": 24, "temperature": 0}
    with client:
        with label("responses"):
            events = list(client.responses.create(**body, stream=True))
        with label("whole"):
            client.responses.create(**body)
    check(url, agg.get("responses"), [it.delta for it in events if it.type == "response.output_text.delta"], 24)
    check_whole(agg.get("whole"))


def test_messages(url, agg):
    client = instrument(anthropic.Anthropic(base_url=url, api_key="none", default_headers=FRESH), agg)
    call = {"type": "tool_use", "id": "a", "name": "find", "input": {"city": "Paris"}}
    body = {
        "model": "smollm2",
        "max_tokens": 24,
        "extra_body": {"temperature": 0},
        "system": [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}],
        "messages": [
            USER,
            {"role": "assistant", "content": [{"type": "text", "text": "One moment."}, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Paris"}]},
        ],
    }
    with client:
        with label("whole"):
            client.messages.create(**body)
        with label("messages"), client.messages.stream(**body) as stream:
            pieces = list(filter(None, stream.text_stream))
    check(url, agg.get("messages"), pieces, 24)
    check_whole(agg.get("whole"))
    assert agg.get("messages").cached_tokens > 0  # so its `input_tokens` alone was not the prompt


def check_whole(row):
    assert (row.status, row.isl, row.isl_source, row.ttft_ms) == ("ok", row.server_isl, "client", None)
    assert row.server_osl - row.osl in (0, 1)
