"""Through an adapter and through the proxy alike: what gets a row, what counts as an error, and what is not kept."""

import asyncio
import json
import textwrap
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.aggregator.integrations.drivers import ASYNC
from tests.aggregator.integrations.test_paths import sse
from tests.aggregator.integrations.test_proxy import PATH, proxy
from tests.aggregator.runs import stored
from tests.aggregator.streams.events import messages_stream
from tests.processes import output, script
from tests.support import chat, report
from tokenlane import instrument, open_run

KEY = "Zq7hunter2hunter2"


@pytest.fixture(params=["adapter", "proxy"])
def recording(request, server, agg, tiny, tmp_path):
    @contextmanager
    def recording(status=0):
        """Yield a client whose requests go to `agg.run_dir`."""
        if request.param == "adapter":
            with instrument(httpx.Client(base_url=server.url), agg) as client:
                yield client
            agg.close()
        else:
            agg.close()
            with proxy(server.url, tiny, agg.run_dir) as it, httpx.Client(base_url=it.url) as client:
                yield client
                it.stop(status=status)

    return recording


def tgi(text, **more):
    return {"token": {"id": 1, "text": text, "special": False}, **more}


STREAMS = {
    "/generate_stream": (
        {"inputs": "Hi"},
        sse(tgi(" a"), tgi(" a", generated_text=" a a", details={"finish_reason": "length"})),
    ),
    "/completion": ({"prompt": "Hi"}, sse(*({"content": it, "stop": not it} for it in (" a", " a", "")))),
    "/v1/models/m:streamRawPredict": (chat(), messages_stream(" a", " a")),
    "/my/own/path": (chat(), messages_stream(" a", " a")),
}


def test_every_generation_has_a_row_and_no_run_or_report_a_header_that_an_error_repeats(
    recording, server, agg, tmp_path
):
    headers = {"Cookie": f"theme=dark; sid={KEY}", "Ocp-Apim-Subscription-Key": KEY, "Authorization": f"Bearer {KEY}"}
    with recording(status=3) as client:
        for path, (body, server.reply) in STREAMS.items():
            with client.stream("POST", path, json=body) as response:
                reads, left = response.iter_raw(), sum(map(len, server.reply))
                while left:
                    left -= len(next(reads))
        server.reply = {"output": {"message": {"content": [{"text": " a a"}]}}, "stopReason": "end_turn"}
        client.post("/model/m/converse", json=chat())
        client.post("/tokenize", json={"prompt": "Hi"})
        server.reply = {"error": {"message": f"Access denied for {KEY}."}}
        for name, value in headers.items():
            client.post(PATH, json=chat(), headers={name: value})
        client.post(f"{PATH}?code={KEY}", json=chat())
    run = open_run(agg.run_dir)
    assert run.query("select osl from requests where status = 'ok' order by start_ns") == [
        {"osl": osl} for osl in (2, 2, 2, 2, None)
    ]
    found = run.report()
    found.write_html(tmp_path / "page.html")
    assert [(error.requests, error.message) for error in found.errors] == [(4, f"Access denied for {'*' * len(KEY)}.")]
    assert not any(KEY.encode() in data for data in stored(tmp_path))


def test_a_clients_timeouts_fail_the_gate(recording, server, agg):
    with recording() as client:
        for how in ("silent", "ok"):
            with suppress(httpx.ReadTimeout):
                client.post(PATH, json=chat(model=how), timeout=0.2 if how == "silent" else 60)
    assert report(agg.run_dir, "--require", "error_rate<1%", status=1)["error_rate"] == 0.5


@pytest.mark.parametrize("name", ["async httpx", "aiohttp"])
@pytest.mark.parametrize("how", ["silent", "stall"])
def test_asyncios_timeout_is_an_error(name, how, server, agg, rows):
    async def main():
        with suppress(TimeoutError):
            async with asyncio.timeout(0.3):
                await ASYNC[name](lambda it: instrument(it, agg), server.url + PATH, chat(model=how, stream=True))
        await ASYNC[name](lambda it: instrument(it, agg), server.url + PATH, chat(stream=True))

    asyncio.run(main())
    assert rows("status, error_code") == [("failed", "client_gave_up"), ("ok", None)]


@pytest.mark.parametrize(
    ("client", "call"),
    [
        ("anthropic.Anthropic", "messages.create(messages=[], max_tokens=5, "),
        ("openai.OpenAI", "responses.create(input='Hi', "),
    ],
)
def test_a_clients_first_reply_finds_its_types_built(server, tiny, tmp_path, client, call):
    source = f"""
        import json, {client.split(".")[0]}
        from tokenlane import Aggregator, instrument

        def count_calls():
            calls = []
            stream = client.{call}model="m", stream=True)
            sys.setprofile(lambda *_: calls.append(1))
            next(stream)
            sys.setprofile(None)
            list(stream)
            return len(calls)

        with Aggregator(sys.argv[1], live="off") as agg:
            client = instrument({client}(base_url=sys.argv[2], api_key="none"), agg)
            print([count_calls() for _ in range(2)])
    """
    first, second = json.loads(output(*script(tmp_path, textwrap.dedent(source)), tiny, server.url))
    assert first - second < 20_000, (first, second)
