"""aiohttp. Bytes are stamped as the event loop takes them from the socket, whenever the caller reads them."""

from collections import deque
from functools import cache
from time import monotonic_ns
from typing import Any

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.watch import calling
from shards.errors import MissingPackage


def adapt(session: Any) -> None:
    if not hasattr(session, "_middlewares"):
        raise MissingPackage("this aiohttp has no client middleware; upgrade it to 3.12 or newer")
    inner = session._request

    async def request(*arguments: Any, middlewares: Any = None, **keywords: Any) -> Any:
        inflates = keywords.get("auto_decompress")
        inflates = session.auto_decompress if inflates is None else inflates

        async def hop(sent: Any, handler: Any) -> Any:
            body = getattr(sent.body, "_value", None)  # bytes, unless it is a file or a generator
            with call.hop(sent.method, sent.url.path, body, sent.headers.items(), sent.url.raw_query_string):
                response = await handler(sent)
            encoding = "" if inflates else response.headers.get("content-encoding", "")
            if exchange := call.answered(response.status, encoding):
                _tap(response.content, exchange)
            return response

        # A request's own middlewares replace the session's, so this one is added to whichever apply.
        others = (session._middlewares if middlewares is None else middlewares) or ()
        with calling(session) as call:
            return await inner(*arguments, middlewares=(*others, hop), **keywords)

    vars(session)["_request"] = request


class _Buffer(deque[bytes]):
    """A reader has slots, so its buffer is what carries the exchange."""

    exchange: Exchange
    read_ns: int | None = None


def _tap(reader: Any, exchange: Exchange) -> None:
    exchange.feed_wire(b"".join(getattr(reader, "_buffer", ())))  # what came with the headers
    if error := reader.exception():
        exchange.broke(error)
    elif reader.is_eof():
        exchange.finish()
    else:
        reader._buffer = _Buffer(reader._buffer)
        reader._buffer.exchange = exchange
        reader.__class__ = _tapped(reader.__class__)
        reader.on_eof(exchange.finish)


@cache
def _tapped(base: Any) -> Any:
    from aiohttp import ClientConnectionError

    class StreamReader(base):  # type: ignore[misc]
        __slots__ = ()

        def feed_data(self, data: bytes, *rest: Any) -> Any:
            # One read of the socket may hold several HTTP chunks. They share its time, until the loop turns.
            buffer = self._buffer
            if buffer.read_ns is None:
                buffer.read_ns = monotonic_ns()
                self._loop.call_soon(setattr, buffer, "read_ns", None)
            buffer.exchange.feed_wire(data, buffer.read_ns)
            return super().feed_data(data, *rest)

        def set_exception(self, error: BaseException, *rest: Any) -> None:
            if type(error) is ClientConnectionError:  # how a response tells its reader that the caller let it go
                self._buffer.exchange.closed()
            else:
                self._buffer.exchange.broke(error)
            super().set_exception(error, *rest)

        # The total timeout is raised to the caller by these two, and never set on the reader.
        async def _wait(self, name: str) -> None:
            try:
                await super()._wait(name)
            except TimeoutError as error:
                self._buffer.exchange.broke(error)
                raise

        def _read_nowait(self, size: int) -> Any:
            try:
                return super()._read_nowait(size)
            except TimeoutError as error:
                self._buffer.exchange.broke(error)
                raise

    return StreamReader
