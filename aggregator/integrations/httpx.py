"""httpx and httpx2, and so the `openai` and `anthropic` clients. Bytes are stamped as they leave the socket."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.httpx_retries import Retries
from aggregator.integrations.stamps import Stamped, stamped
from aggregator.integrations.watch import Call


def adapt(client: Any) -> None:
    # A hop is the one place that sees a reply before the user's event hooks can read it.
    call_inner = client.send
    hop_inner = client._send_single_request

    def send(*arguments: Any, **keywords: Any) -> Any:
        with Call(client):
            return call_inner(*arguments, **keywords)

    def hop(request: Any) -> Any:
        if not (call := Call.current()):
            return hop_inner(request)
        with _hop(call, request), Retries(call, request):
            return _tap(call, hop_inner(request))

    client.send = send
    client._send_single_request = hop


def adapt_async(client: Any) -> None:
    call_inner = client.send
    hop_inner = client._send_single_request

    async def send(*arguments: Any, **keywords: Any) -> Any:
        with Call(client):
            return await call_inner(*arguments, **keywords)

    async def hop(request: Any) -> Any:
        if not (call := Call.current()):
            return await hop_inner(request)
        with _hop(call, request), Retries(call, request, is_async=True):
            return _tap(call, await hop_inner(request))

    client.send = send
    client._send_single_request = hop


def _hop(call: Call, request: Any) -> AbstractContextManager[None]:
    return call.hop(request.method, request.url.path, _body(request), request.headers.raw, request.url.query)


def _body(request: Any) -> Any:
    try:
        return request.content
    except RuntimeError:  # RequestNotRead
        return None


def _tap(call: Call, response: Any) -> Any:
    if exchange := call.answered(response.status_code, response.headers.get("content-encoding")):
        if response.is_stream_consumed:  # by a transport that hands over whole replies
            exchange.feed(response.content)
            exchange.finish()
        else:
            response.stream._tokenlane = exchange
            response.stream._socket = stamped(response.extensions.get("network_stream"), "read")
            response.stream.__class__ = _tapped(response.stream.__class__)
    return response


@cache
def _tapped(base: Any) -> Any:
    class Sync(base):  # type: ignore[misc]
        _tokenlane: Exchange
        _socket: Stamped

        def __iter__(self) -> Iterator[bytes]:
            exchange = self._tokenlane
            try:
                for data in super().__iter__():
                    exchange.feed_wire(data, self._socket.read_ns)
                    yield data
            except BaseException as error:
                exchange.broke(error)
                raise
            exchange.finish()

        def close(self) -> None:
            self._tokenlane.closed()
            super().close()

    class Async(base):  # type: ignore[misc]
        _tokenlane: Exchange
        _socket: Stamped

        async def __aiter__(self) -> AsyncIterator[bytes]:
            exchange = self._tokenlane
            reads = super().__aiter__()
            try:
                async for data in reads:
                    exchange.feed_wire(data, self._socket.read_ns)
                    yield data
                exchange.finish()
            except BaseException as error:
                exchange.broke(error)
                raise
            finally:
                await reads.aclose()

        async def aclose(self) -> None:
            self._tokenlane.closed()
            await super().aclose()

    return Async if hasattr(base, "aclose") else Sync
