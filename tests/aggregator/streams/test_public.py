"""Streams that others recorded from hosted APIs, against what each vendor's own SDK reads from the same bytes."""

import gzip
import json
from collections import Counter

import anthropic
import httpx
import httpx2
import ollama
import openai
from google import genai

from aggregator.readers import records
from aggregator.streams.parse import parse
from tests.models import shared

HI = [{"role": "user", "content": "Hi"}]
BASE = "http://127.0.0.1:1"  # never reached: each client is given a transport that replays the stream


def transport(data, library=httpx):
    return library.MockTransport(
        lambda _: library.Response(200, content=data, headers={"content-type": "text/event-stream"})
    )


def keywords(data):
    return {
        "api_key": "none",
        "base_url": BASE,
        "max_retries": 0,
        "http_client": httpx2.Client(transport=transport(data, httpx2)),
    }


# Each returns the answer's text, the prompt's tokens, and the output's with reasoning.


def chat(data):
    text, usage = "", None
    for chunk in openai.OpenAI(**keywords(data)).chat.completions.create(model="m", messages=HI, stream=True):
        usage = chunk.usage.model_dump() if chunk.usage else (getattr(chunk, "x_groq", None) or {}).get("usage", usage)
        for choice in chunk.choices or ():
            content = (choice.delta and choice.delta.content) or getattr(choice, "text", None) or ""
            text += content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    return text, usage and usage["prompt_tokens"], usage and usage["total_tokens"] - usage["prompt_tokens"]


def responses(data):
    text, usage = "", None
    for event in openai.OpenAI(**keywords(data)).responses.create(model="m", input="Hi", stream=True):
        text += event.delta if event.type == "response.output_text.delta" else ""
        usage = event.response.usage if event.type in ("response.completed", "response.incomplete") else usage
    return text, (usage and usage.input_tokens) or None, (usage and usage.total_tokens - usage.input_tokens) or None


def messages(data):
    with anthropic.Anthropic(**keywords(data)).beta.messages.stream(model="m", max_tokens=1, messages=HI) as stream:
        message = stream.get_final_message()
    usage = message.usage
    prompt = usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return "".join(block.text for block in message.content if block.type == "text"), prompt, usage.output_tokens


def gemini(data):
    client = genai.Client(
        api_key="none", http_options={"base_url": BASE, "client_args": {"transport": transport(data)}}
    )
    chunks = list(client.models.generate_content_stream(model="m", contents="Hi"))
    usage = chunks[-1].usage_metadata
    output = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
    return "".join(chunk.text or "" for chunk in chunks), usage.prompt_token_count, output


def by_ollama(data):
    client = ollama.Client(BASE, transport=transport(data))
    if b'"message"' in data:
        texts = [(part := chunk).message.content for chunk in client.chat("m", HI, stream=True)]
    else:
        texts = [(part := chunk).response for chunk in client.generate("m", "Hi", stream=True)]
    return "".join(texts), part.prompt_eval_count, part.eval_count


SDKS = {"chat": chat, "responses": responses, "messages": messages, "gemini": gemini, "ollama": by_ollama}


def test_each_stream_is_read_as_its_sdk_reads_it_or_is_uncounted_with_a_reason():
    verdicts, wrong = Counter(), []
    with gzip.open(shared("public/streams.jsonl.gz")) as file:
        for seq, line in enumerate(file):
            record = records.decode(line, seq)
            reply, data = parse(record, record.request), b"".join(record.parts)
            if reply.problem:
                assert not reply.error, record.id
                verdicts["unknown API" if reply.foreign else reply.problem.partition(",")[0]] += 1
                continue
            if b"event:" not in data and reply.api == "messages":  # kept without the names that the SDK goes by
                events = [part.removeprefix(b"data: ").strip() for part in record.parts]
                data = b"".join(b"event: %s\ndata: %s\n\n" % (json.loads(it)["type"].encode(), it) for it in events)
            try:
                theirs = SDKS[reply.api](data)
            except (openai.APIError, anthropic.APIError) as error:
                assert reply.error and reply.error[:40] in error.message, record.id
                verdicts["failed"] += 1
                continue
            text = "".join(piece for _, piece in sorted(pieces(reply), key=lambda pair: pair[0]))
            if (text, reply.usage.input, reply.usage.output, reply.error, reply.problem) != (*theirs, None, None):
                wrong.append(
                    (record.id, text[:40], reply.usage, reply.error, reply.problem, theirs[0][:40], theirs[1:])
                )
            verdicts[reply.api] += 1
    assert wrong == []
    # Cohere, watsonx, OpenAI's Assistants and one application's own events are the APIs that are not read.
    assert verdicts == {
        "chat": 134,
        "responses": 58,
        "messages": 31,
        "gemini": 28,
        "ollama": 5,
        "failed": 4,
        "unknown API": 25,
        "the stream holds several replies": 2,
    }


def pieces(reply):
    return [
        pair
        for choice in reply.choices.values()
        for pair in zip(choice.content.times, choice.content.pieces(), strict=True)
    ]
