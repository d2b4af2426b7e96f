"""A retry that a client makes below its own entry point is a request like any other."""

import asyncio
import socket

import httpx
import httpx2
import pytest
import requests
from geventhttpclient.useragent import UserAgent
from urllib3 import Retry

from tests.aggregator.integrations.server import CHAT
from tests.support import chat
from tokenlane import instrument, label

PATH = "/v1/chat/completions"


def retrying(agg, kind=Retry, **rules):
    session = instrument(requests.Session(), agg)
    retry = kind(total=2, status_forcelist=[503], allowed_methods=None, **rules)
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    return session


@pytest.fixture
def deaf(server):
    """The URL of a port that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}{PATH}"


def test_urllib3_retries_a_status_and_its_wait_is_in_no_request(server, agg, rows):
    open_while_waiting = []

    class Waiting(Retry):
        def sleep(self, response=None):
            open_while_waiting.append(agg.snapshot()["open"])

    with retrying(agg, Waiting) as session, label("r"):
        assert session.post(server.url + PATH, json=chat(model="busy once", stream=True)).content == b"".join(CHAT)
    assert rows("id, status, http_status, contains(error, 'busy')") == [
        ("r", "failed", 503, True),
        ("r", "ok", 200, None),
    ]
    assert open_while_waiting == [0] and agg.get("r").osl == 3


@pytest.mark.parametrize(("how", "raised"), [("busy", "too many 503"), ("hang up", "RemoteDisconnected")])
def test_urllib3_gives_up(server, agg, rows, how, raised):
    with retrying(agg) as session, pytest.raises(requests.RequestException, match=f"^HTTPConnectionPool.*{raised}"):
        session.post(server.url + PATH, json=chat(model=how))
    assert rows("status") == [("failed",)] * len(server.bodies) == [("failed",)] * 3


def test_urllib3_hands_over_its_last_failure(server, agg, rows):
    with retrying(agg, raise_on_status=False) as session:
        assert session.post(server.url + PATH, json=chat(model="busy")).json() == {"error": {"message": "busy"}}
        session.get(server.url + "/v1/models")
    assert rows("status, http_status") == [("failed", 503)] * 3


def test_urllib3_retries_after_a_redirect(server, agg, rows):
    with retrying(agg, raise_on_status=False) as session:
        session.post(server.url + "/moved" + PATH, json=chat(model="busy"))
    assert rows("status, http_status") == [("failed", 503)] * 3


def test_connections_that_are_tried_again(deaf, agg, rows):
    with retrying(agg) as session, label("requests"), pytest.raises(requests.ConnectionError):
        session.post(deaf, json=chat())
    client = instrument(httpx.Client(transport=httpx.HTTPTransport(retries=1)), agg)
    with client, label("httpx"), pytest.raises(httpx.ConnectError):
        client.post(deaf, json=chat())
    assert rows("id, status") == [("requests", "failed")] * 3 + [("httpx", "failed")] * 2


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_an_httpx_transport_that_retries(server, agg, rows, library):
    class Twice(library.HTTPTransport):
        def handle_request(self, request):
            super().handle_request(request).close()
            return super().handle_request(request)

    class AsyncTwice(library.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            await (await super().handle_async_request(request)).aclose()
            return await super().handle_async_request(request)

    async def main():
        async with instrument(library.AsyncClient(transport=AsyncTwice()), agg) as client:
            await client.post(url, json=body)

    url, body, seen = server.url + PATH, chat(model="busy once", stream=True), []
    with instrument(library.Client(transport=Twice()), agg) as client:
        client.post(url, json=body, extensions={"trace": lambda event, _: seen.append(event)})
    server.bodies.clear()
    asyncio.run(main())
    assert rows("status, http_status") == [("failed", 503), ("ok", 200)] * 2
    assert seen.count("http11.send_request_headers.started") == 2


def test_geventhttpclient_retries(server, agg, rows):
    class Patient(UserAgent):
        def _handle_error(self, error, url=None):
            return error

        def _prepare_retry(self, *_):  # recent versions resend no POST unless told to
            return True

    with instrument(Patient(max_retries=1), agg) as agent:
        agent.urlopen(server.url + PATH, "POST", payload='{"model": "busy once", "prompt": "Hi"}').content  # noqa: B018
    assert rows("status, http_status") == [("failed", 503), ("ok", 200)]
