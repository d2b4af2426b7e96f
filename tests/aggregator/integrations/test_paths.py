"""Every adapter records the generations of every API."""

import json

import requests

from tests.aggregator.integrations.drivers import DRIVERS
from tests.support import chat
from tokenlane import instrument, label


def sse(*frames, end="\n\n"):
    return [f"data: {json.dumps(frame)}{end}".encode() for frame in frames]


def lines(*frames):
    return [f"{json.dumps(frame)}\n".encode() for frame in frames]


def gemini(text, **more):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **more}]}


def sglang(tokens, reason=None):
    return {"text": " a" * tokens, "meta_info": {"completion_tokens": tokens, "finish_reason": reason}}


def ids(token, reason=None):
    return {"choices": [{"index": 0, "token_ids": [token], "finish_reason": reason}]}


def ollama(text, done=False):
    return {"message": {"role": "assistant", "content": text}, "done": done}


CONTENTS, MODEL = {"contents": [{"parts": [{"text": "Hi"}]}]}, "/v1beta/models/m"
USAGE = {"usageMetadata": {"promptTokenCount": 1, "candidatesTokenCount": 2}}
FIRST, LAST = gemini(" a"), gemini(" a", finishReason="STOP") | USAGE
# A request, and a reply of two tokens. No stream has the [DONE] that may follow its last frame.
APIS = {
    f"{MODEL}:streamGenerateContent?alt=sse": (CONTENTS, sse(FIRST, LAST, end="\r\n\r\n")),
    f"{MODEL}:streamGenerateContent": (
        CONTENTS,
        [f"[{json.dumps(FIRST)}".encode(), f",\r\n{json.dumps(LAST)}]".encode()],
    ),
    f"{MODEL}:generateContent": (CONTENTS, gemini(" a a", finishReason="STOP") | USAGE),
    "/api/chat": (chat(), lines(ollama(" a"), ollama(" a"), ollama("", True))),
    "/api/generate": ({"prompt": "Hi"}, lines(*({"response": text, "done": not text} for text in (" a", " a", "")))),
    "/generate": ({"text": "Hi", "stream": True}, sse(sglang(1), sglang(2, {"type": "length"}))),
    "/inference/v1/generate": ({"token_ids": [1, 2], "stream": True}, sse(ids(5), ids(6, "length"))),
    "/v1/embeddings": ({"input": "Hi"}, {"object": "list", "data": [{"object": "embedding", "embedding": [0.5]}]}),
}
STREAMS = {path: api for path, api in APIS.items() if isinstance(api[1], list)}


def test_each_client_records_each_api_though_it_hangs_up_at_the_last_frame(server, agg, rows):
    for name, drive in DRIVERS.items():
        for path, (body, server.reply) in APIS.items():
            # The aiohttp driver reads by lines, and a JSON array does not end with one.
            if name != "aiohttp" or not path.endswith("streamGenerateContent"):
                with label(f"{name} {path}"):
                    until = server.reply[-1] if path in STREAMS else None
                    drive(lambda client: instrument(client, agg), server.url + path, body, until)
    found = rows("id, status, isl > 0, osl")
    assert found == [(id, "ok", True, None if "embeddings" in id else 2) for id, *_ in found]
    assert len(found) == len(server.bodies)


def test_a_caller_that_drops_a_stream_has_finished_only_at_its_last_frame(server, agg, rows):
    with instrument(requests.Session(), agg) as session:
        for path, (body, pieces) in STREAMS.items():
            for server.reply in (pieces, pieces[:-1]):
                with label(path):
                    reads = session.post(server.url + path, json=body, stream=True).iter_content(None)
                assert [next(reads) for _ in server.reply] == server.reply
                del reads
    found = rows("id, status = 'ok', coalesce(error_code, 'client_gave_up')")
    assert found == [(path, ok, "client_gave_up") for path in STREAMS for ok in (True, False)]
