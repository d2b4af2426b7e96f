"""Every HTTP client, against a real socket: what is recorded, and that the caller gets what it would have got."""

import asyncio
from functools import partial

import pytest

from tests.aggregator.integrations.drivers import ASYNC, DRIVERS
from tests.aggregator.integrations.server import CHAT, A
from tests.processes import until
from tests.support import chat, frame
from tokenlane import instrument, label

PATH = "/v1/chat/completions"


def outcome(drive, *arguments, **keywords):
    try:
        return drive(*arguments, **keywords)
    except Exception as error:
        return type(error)


# httpx2 has httpx's adapter, so it is left to the tests of what it might do in another way.
every_driver = pytest.mark.parametrize("drive", DRIVERS, indirect=True)


@pytest.fixture(params=[name for name in DRIVERS if "httpx2" not in name])
def drive(request):
    return DRIVERS[request.param]


@pytest.fixture
def send(drive, server, agg):
    """Return a function that sends a request with and without the adapter, and checks that the caller cannot tell."""

    def send(how="ok", path=PATH, stream=True, **options):
        body, url = chat(model=how, stream=stream), server.url + path
        bare = outcome(drive, lambda client: client, url, body, **options)
        assert outcome(drive, partial(instrument, agg=agg), url, body, **options) == bare
        assert server.bodies[-2:] == [body] * 2
        return bare

    return send


@every_driver
def test_each_read_is_stamped_before_the_next_is_sent(drive, server, agg, rows, fed):
    ways = ["ok", "unchunked", "gzip", "deflate", "raw", "br"]
    in_time = []
    server.sent = lambda: in_time.append(all(in_time) and fed.acquire(timeout=20))
    for number, how in enumerate(ways, 1):
        received = drive(partial(instrument, agg=agg), server.url + PATH, chat(model=how, stream=True))
        assert received == (200, b"".join(CHAT))
        until(lambda: len(in_time) == number * len(CHAT))  # noqa: B023
    assert all(in_time)
    found = rows("status, osl, chunks, isl_source, server_isl, http_status")
    assert found == [("ok", 3, 3, "client", 777, 200)] * len(ways)


@every_driver
def test_http_chunks_in_one_read_share_its_time(drive, server, agg, rows, fed):
    server.sent = partial(fed.acquire, timeout=20)
    drive(partial(instrument, agg=agg), server.url + PATH, chat(model="burst", stream=True))
    assert rows("status, osl, chunks") == [("ok", 3, 1)]


def test_the_other_apis_a_reply_that_is_not_streamed_and_requests_that_pass_by(send, rows):
    for path in ("/v1/responses", "/v1/messages", "/v1/completions?api-version=1"):
        send(path=path)
    send(stream=False)
    for path in ("/v1/rerank", "/tokenize", "/v1/messages/count_tokens"):
        assert send(path=path, stream=False)[0] == 200
    assert rows("status, osl, server_osl, ttft_ms is null") == [("ok", 3, 3, False)] * 3 + [("ok", 3, 3, True)]


@every_driver
def test_failures(send, rows):
    causes = {"busy": "HTTP 503: busy", "stop": "stopped", "empty": "stopped", "drop": "", "hang up": ""}
    outcomes = list(map(send, causes))
    for cause, received, (status, error) in zip(causes.values(), outcomes, rows("status, error"), strict=True):
        assert status == "failed"
        assert cause in error
        assert cause or (isinstance(received, type) and "stopped" not in error)


def test_a_timeout_is_a_failure(drive, server, agg, rows):
    for how in ("silent", "stall"):
        body = chat(model=how, stream=True)
        assert isinstance(outcome(drive, partial(instrument, agg=agg), server.url + PATH, body, timeout=0.15), type)
    assert rows("status, contains(lower(error), 'timeout')") == [("failed", True)] * 2


@every_driver
def test_hanging_up_early_leaves_it_unfinished(send, rows):
    send("stall", until=A * 2)
    assert rows("status, osl") == [("unfinished", 2)]


def test_hanging_up_after_the_ending_does_not(send, rows):
    send("ok", until=b"[DONE]\n\n")
    send("no done", until=frame("stop"))
    assert rows("status, osl") == [("ok", 3)] * 2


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
