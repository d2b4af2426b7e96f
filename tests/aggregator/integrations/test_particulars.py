"""What only some clients do: retries, hooks, middleware, dropped responses."""

import asyncio
import gc
import gzip
import json
import socket
import subprocess
import sys

import aiohttp
import anthropic
import httpx
import openai
import pytest
import requests

from aggregator.integrations.inflate import Inflater
from tests.aggregator.integrations.server import CHAT, WHOLE
from tests.support import chat
from tokenlane import SetupError, instrument, label

PATH = "/v1/chat/completions"


def test_openai(server, agg, rows):
    with instrument(openai.OpenAI(base_url=server.url + "/v1", api_key="k"), agg) as client:
        with label("retried"):
            chunks = list(client.chat.completions.create(**chat(model="busy once", stream=True)))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " a a a"
        assert client.with_options(timeout=60).chat.completions.create(**chat(model="ok")).usage.prompt_tokens == 777
        with client.responses.stream(model="ok", input="Hi") as stream:
            assert stream.get_final_response().output_text == " a a a"
        client.models.list()
        with pytest.raises(openai.InternalServerError):
            client.with_options(max_retries=0).chat.completions.create(**chat(model="busy"))
        with client.chat.completions.create(**chat(model="stall", stream=True)) as stream:
            next(stream)
    assert agg.get("retried").status == "ok"
    assert [status for (status,) in rows("status")] == ["failed", "ok", "ok", "ok", "failed", "unfinished"]


def test_async_openai_labels_each_task(server, agg, rows):
    async def one(client, id):
        with label(id):
            return [
                chunk
                async for chunk in await client.chat.completions.create(**chat(" a" * id, model="ok", stream=True))
            ]

    async def main():
        async with instrument(openai.AsyncOpenAI(base_url=server.url + "/v1", api_key="k"), agg) as client:
            await asyncio.gather(*(one(client, id) for id in range(1, 5)))

    asyncio.run(main())
    assert len(set(found := rows("status, osl, isl - id::int"))) == 1
    assert [row[:2] for row in found] == [("ok", 3)] * 4


def test_anthropic(server, agg, rows):
    client = instrument(anthropic.Anthropic(base_url=server.url, api_key="k"), agg)
    with client, client.messages.stream(**chat(model="ok", max_tokens=9, system="Hi")) as stream:
        assert stream.get_final_text() == " a a a"
    assert rows("status, osl, server_isl") == [("ok", 3, 20)]


def test_a_hook_that_reads_the_reply_loses_no_time(server, agg, rows, fed):
    server.sent = lambda: fed.acquire(timeout=20)
    with instrument(httpx.Client(event_hooks={"response": [httpx.Response.read]}), agg) as client:
        client.post(server.url + PATH, json=chat(stream=True))
    with instrument(requests.Session(), agg) as session:
        session.post(server.url + PATH, json=chat(stream=True), hooks={"response": lambda it, **_: it.content and None})
    assert rows("status, chunks") == [("ok", 3)] * 2


def test_callers_that_read_compressed_bytes(server, agg, rows):
    async def main():
        session = instrument(aiohttp.ClientSession(auto_decompress=False), agg)
        async with session, session.post(url, json=body) as response:
            return await response.read()

    url, body = server.url + PATH, chat(model="gzip", stream=True)
    with instrument(httpx.Client(), agg) as client, client.stream("POST", url, json=body) as response:
        received = [b"".join(response.iter_raw()), asyncio.run(main())]
    with instrument(requests.Session(), agg) as session:
        received.append(session.post(url, json=body, stream=True).raw.read())
    assert set(map(gzip.decompress, received)) == {b"".join(CHAT)}
    assert rows("status, osl") == [("ok", 3)] * 3


def test_layers_and_members_of_compression():
    data, inflater = gzip.compress(gzip.compress(b"one") + gzip.compress(b"two")), Inflater("gzip, identity, GZIP")
    assert b"".join(inflater.inflate(bytes([byte])) for byte in data) == b"onetwo"


@pytest.mark.parametrize("library", ["zstandard", "backports.zstd"])
def test_zstandard_of_several_frames_cut_anywhere(library, monkeypatch):
    zstd = pytest.importorskip(library)
    for other in {"compression.zstd", "backports.zstd"} - {library}:
        monkeypatch.delitem(sys.modules, other, raising=False)
    data, inflater = zstd.compress(b"one") + zstd.compress(b"two"), Inflater("zstd")
    assert b"".join(inflater.inflate(bytes([byte])) for byte in data) == b"onetwo"


def test_a_connection_that_is_used_again_stamps_each_reply(server, agg, rows):
    with instrument(httpx.Client(), agg) as client:
        for _ in range(2):
            client.post(server.url + PATH, json=chat(stream=True))
    assert rows("status, osl, start_ns < first_ns, last_ns <= end_ns") == [("ok", 3, True, True)] * 2


def test_a_transport_that_hands_over_whole_replies(agg, rows):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=WHOLE))
    instrument(httpx.Client(transport=transport), agg).post("http://127.0.0.1" + PATH, json=chat())
    assert rows("status, osl") == [("ok", 3)]


def test_a_streamed_body_is_left_alone_and_the_server_counts_it(server, agg, rows):
    with instrument(httpx.Client(), agg) as client:
        client.post(server.url + PATH, content=iter([json.dumps(chat()).encode()]))
    assert rows("isl, isl_source") == [(777, "server")]


def test_a_dropped_response_ends_its_request(server, agg, rows):
    with instrument(requests.Session(), agg) as session:
        next(session.post(server.url + PATH, json=chat(model="stall", stream=True), stream=True).iter_lines())
        session.post(server.url + PATH, json=chat(model="stall", stream=True), stream=True)
        gc.collect()
        assert rows("status") == [("unfinished",)] * 2


def test_aiohttp_keeps_middleware_and_stamps_without_a_reader(server, agg, rows):
    async def retry(request, handler):
        response = await handler(request)
        return await handler(request) if response.status == 503 else response

    async def main():
        async with instrument(aiohttp.ClientSession(server.url, raise_for_status=True), agg) as session:
            async with session.post(PATH, json=chat(model="busy once", stream=True), middlewares=[retry]) as response:
                await response.content.wait_eof()
            with pytest.raises(aiohttp.ClientResponseError):
                await session.post(PATH, json=chat(model="busy"))

    asyncio.run(main())
    assert rows("status, http_status") == [("failed", 503), ("ok", 200), ("failed", 503)]


def test_an_error_keeps_no_key(server, agg, rows):
    with instrument(httpx.Client(), agg) as client, pytest.raises(httpx.LocalProtocolError, match="sk-secret"):
        client.post(server.url + PATH, json=chat(), headers={"Authorization": "Bearer sk-secret\n"})
    with socket.socket() as deaf, pytest.raises(requests.ConnectionError, match="sk-secret"):
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}{PATH}?key=sk-secret"
        instrument(requests.Session(), agg).post(url, json=chat())
    assert rows("status, contains(error, 'secret')") == [("failed", False)] * 2


def test_mistakes_are_named(agg):
    with pytest.raises(SetupError, match="cannot instrument the class Client; pass"):
        instrument(httpx.Client, agg)
    with pytest.raises(SetupError, match="a client and then an Aggregator"):
        instrument(agg, httpx.Client())


def test_importing_loads_no_client_library():
    code = "import sys, aggregator.integrations; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"httpx", "httpx2", "openai", "aiohttp", "requests", "gevent", "locust", "pyarrow"}.isdisjoint(loaded)
