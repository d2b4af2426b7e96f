"""Every HTTP client, against a real socket: what is recorded, and that the caller gets what it would have got."""

import asyncio
from functools import partial

import pytest

from tests.aggregator.integrations.drivers import ASYNC, DRIVERS
from tests.aggregator.integrations.server import CHAT, A
from tests.support import chat, frame
from tokenlane import instrument, label

PATH = "/v1/chat/completions"


def outcome(drive, *arguments, **keywords):
    try:
        return drive(*arguments, **keywords)
    except Exception as error:
        return type(error)


@pytest.fixture(params=DRIVERS)
def drive(request):
    return DRIVERS[request.param]


@pytest.fixture
def send(drive, server, agg):
    """Return a function that sends a request with and without the adapter, and checks that the caller cannot tell."""

    def send(how="ok", path=PATH, stream=True, **options):
        body, url = chat(model=how, stream=stream), server.url + path
        bare = outcome(drive, lambda client: client, url, body, **options)
        assert outcome(drive, partial(instrument, agg=agg), url, body, **options) == bare
        assert server.bodies[0] == server.bodies[-1] == body
        return bare

    return send


@pytest.mark.parametrize("how", ["ok", "unchunked", "gzip", "deflate", "raw", "br"])
def test_each_read_is_stamped_before_the_next_is_sent(drive, server, agg, rows, fed, how):
    in_time = []
    server.sent = lambda: in_time.append(all(in_time) and fed.acquire(timeout=20))
    received = drive(partial(instrument, agg=agg), server.url + PATH, chat(model=how, stream=True))
    assert received == (200, b"".join(CHAT))
    assert in_time[:4] == [True] * 4
    assert rows("status, osl, chunks, isl_source, server_isl, http_status") == [("ok", 3, 3, "client", 777, 200)]


def test_http_chunks_in_one_read_share_its_time(drive, server, agg, rows, fed):
    server.sent = partial(fed.acquire, timeout=20)
    drive(partial(instrument, agg=agg), server.url + PATH, chat(model="burst", stream=True))
    assert rows("status, osl, chunks") == [("ok", 3, 1)]


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/completions?api-version=1"])
def test_the_other_apis(send, rows, path):
    send(path=path)
    assert rows("status, osl, server_osl") == [("ok", 3, 3)]


def test_a_reply_that_is_not_streamed(send, rows):
    send(stream=False)
    assert rows("status, osl, ttft_ms") == [("ok", 3, None)]


def test_other_requests_pass_by(send, rows):
    for path in ("/v1/rerank", "/tokenize", "/v1/messages/count_tokens"):
        assert send(path=path, stream=False)[0] == 200
    assert rows("id") == []


@pytest.mark.parametrize(
    ("how", "cause"),
    [("busy", "HTTP 503: busy"), ("stop", "stopped"), ("empty", "stopped"), ("drop", ""), ("hang up", "")],
)
def test_failures(send, rows, how, cause):
    received = send(how)
    [(status, error)] = rows("status, error")
    assert status == "failed"
    assert cause in error
    assert cause or (isinstance(received, type) and "stopped" not in error)


@pytest.mark.parametrize("how", ["silent", "stall"])
def test_a_timeout_is_a_failure(send, rows, how):
    assert isinstance(send(how, timeout=0.15), type)
    [(status, error)] = rows("status, error")
    assert status == "failed"
    assert "timeout" in error.lower()


def test_hanging_up_early_leaves_it_unfinished(send, rows):
    send("stall", until=A * 2)
    assert rows("status, osl") == [("unfinished", 2)]


@pytest.mark.parametrize(("how", "until"), [("ok", b"[DONE]\n\n"), ("no done", frame("stop"))])
def test_hanging_up_after_the_ending_does_not(send, rows, how, until):
    send(how, until=until)
    assert rows("status, osl") == [("ok", 3)]


def test_a_redirect_is_part_of_its_request(send, rows):
    assert send(path="/moved" + PATH)[0] == 200
    assert send(path="/moved" + PATH, follow=False)[0] == 307
    assert rows("status, error") == [("ok", None), ("failed", "the client did not follow a redirect (HTTP 307)")]


def test_no_header_or_query_is_stored(send, agg, rows):
    send(path=PATH + "?key=sk-secret")
    assert rows("status") == [("ok",)]
    assert not [path for path in agg.run_dir.rglob("*") if path.is_file() and b"sk-secret" in path.read_bytes()]


def test_a_closed_aggregator_stops_no_request(send, agg, caplog):
    agg.close()
    assert send()[0] == 200
    assert "sent but not recorded" in caplog.text


def test_tags_ids_and_paths(drive, server, agg, rows):
    def prepare(client):
        return instrument(instrument(client, agg, tags={"old": 1}), agg, tags={"a": 1, "b": 1}, paths=["/invocations"])

    with label(tags={"b": 2}, scheduled_ns=5), label("r1", {"c": 3}):
        drive(prepare, server.url + "/invocations", chat(stream=True))
    drive(prepare, server.url + PATH, chat(stream=True))
    assert (agg.get("r1").tags, agg.get("r1").scheduled_ns) == ({"a": "1", "b": "2", "c": "3"}, 5)
    assert rows("cardinality(tags)") == [(3,), (2,)]


@pytest.mark.parametrize("name", ASYNC)
@pytest.mark.parametrize("how", ["silent", "stall"])
def test_a_cancelled_task_leaves_it_unfinished(name, how, server, agg, rows):
    async def main():
        body = chat(model=how, stream=True)
        task = asyncio.create_task(ASYNC[name](partial(instrument, agg=agg), server.url + PATH, body))
        async with asyncio.timeout(60):
            while not server.bodies:
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert rows("status") == [("unfinished",)]
