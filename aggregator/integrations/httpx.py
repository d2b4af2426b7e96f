"""httpx and httpx2, and so the `openai` and `anthropic` clients. Bytes are stamped as they leave the socket."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import cache
from time import monotonic_ns
from typing import Any

import msgspec

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.stamps import read_clock
from aggregator.integrations.watch import Call, calling, current_call
from shards.errors import describe

# The events of httpcore's trace with which an attempt begins, and fails.
_BEGINS = ("connect_tcp.started", "connect_unix_socket.started", "send_request_headers.started")
_FAILS = ("connect_tcp.failed", "connect_unix_socket.failed", "start_tls.failed", "receive_response_headers.failed")


def adapt(client: Any) -> None:
    # A hop is the one place that sees a reply before the user's event hooks can read it.
    hop_inner = client._send_single_request

    def hop(request: Any) -> Any:
        with _hop(client, request, is_async=False) as call:
            return _tap(call, hop_inner(request))

    client.send = calling(client)(client.send)
    client._send_single_request = hop


def adapt_async(client: Any) -> None:
    call_inner = client.send
    hop_inner = client._send_single_request

    async def send(*arguments: Any, **keywords: Any) -> Any:
        with calling(client):
            return await call_inner(*arguments, **keywords)

    async def hop(request: Any) -> Any:
        with _hop(client, request, is_async=True) as call:
            return _tap(call, await hop_inner(request))

    client.send = send
    client._send_single_request = hop


@contextmanager
def _hop(client: Any, request: Any, is_async: bool) -> Iterator[Call]:
    call = current_call.get() or Call(client)
    body = getattr(request, "_content", None)  # a body that is streamed has none
    extensions = request.extensions
    retries = _Retries(call, extensions.get("trace"))
    request.extensions = {**extensions, "trace": retries.trace_async if is_async else retries.trace}
    try:
        with call.hop(request.method, request.url.path, body, request.headers.raw, request.url.query):
            yield call
    finally:
        request.extensions = extensions
        retries.call = None  # the pool keeps the trace, and must not keep a dropped response's request open


class _Retries(msgspec.Struct):
    """Sees the retries that a transport makes by itself, through httpcore's `trace` extension.

    An attempt's failure is recorded once another begins; the last one's is the hop's own.
    """

    call: Call | None
    users_trace: Any
    failure: tuple[str, int | None, int] | None = None  # why, its status and when

    def trace(self, event: str, info: dict[str, Any]) -> Any:
        if event.endswith(_FAILS):
            self.failure = describe(info["exception"]), None, monotonic_ns()
        elif event.endswith("receive_response_headers.complete"):
            status = next((value for value in info.get("return_value") or () if isinstance(value, int)), 0)
            self.failure = (f"HTTP {status}", status, monotonic_ns()) if status >= 400 else None
        elif self.call and self.failure and event.endswith(_BEGINS):
            self.call.retried(*self.failure)
            self.failure = None
        return self.users_trace and self.users_trace(event, info)

    async def trace_async(self, event: str, info: dict[str, Any]) -> None:
        if users_step := self.trace(event, info):
            await users_step


def _tap(call: Call, response: Any) -> Any:
    if exchange := call.answered(response.status_code, response.headers.get("content-encoding", "")):
        if response.is_stream_consumed:  # by a transport that hands over whole replies
            exchange.feed(response.content)
            exchange.finish()
        else:
            response.stream._tokenlane = exchange
            exchange.clock = read_clock(response.extensions.get("network_stream"), "read")
            response.stream.__class__ = _tapped(response.stream.__class__)
    return response


@cache
def _tapped(base: Any) -> Any:
    class Stream(base):  # type: ignore[misc]
        _tokenlane: Exchange

        def __iter__(self) -> Iterator[bytes]:
            try:
                for data in super().__iter__():
                    self._tokenlane.feed_wire(data)
                    yield data
            except BaseException as error:
                self._tokenlane.broke(error)
                raise
            self._tokenlane.finish()

        def close(self) -> None:
            self._tokenlane.closed()
            super().close()

        async def __aiter__(self) -> AsyncIterator[bytes]:
            reads = super().__aiter__()
            try:
                async for data in reads:
                    self._tokenlane.feed_wire(data)
                    yield data
                self._tokenlane.finish()
            except BaseException as error:
                self._tokenlane.broke(error)
                raise
            finally:
                await reads.aclose()

        async def aclose(self) -> None:
            self._tokenlane.closed()
            await super().aclose()

    return Stream
