"""requests, and so Locust's `HttpUser`. Bytes are stamped as they leave the socket."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.stamps import read_clock
from aggregator.integrations.watch import Call, calling, current_call


def adapt(session: Any) -> None:
    inner = session.send

    def send(request: Any, **keywords: Any) -> Any:
        # Here, since adapters may be mounted at any time. A hop sees a reply before the user's hooks can read it.
        for adapter in session.adapters.values():
            if "_tokenlane" not in vars(adapter):
                _adapt_adapter(adapter)
        call = current_call.get()
        if call and call.redirect:  # `send` calls itself for each redirect
            return inner(request, **keywords)
        with calling(session):
            return inner(request, **keywords)

    session.send = send


def _adapt_adapter(adapter: Any) -> None:
    adapter._tokenlane = True
    adapter.send = partial(_hop, adapter.send)
    for name in ("get_connection_with_tls_context", "get_connection"):  # the second is the older
        if hasattr(adapter, name):
            setattr(adapter, name, partial(_pool, getattr(adapter, name)))


def _hop(inner: Any, request: Any, *arguments: Any, **keywords: Any) -> Any:
    """One `send` of an adapter, in which urllib3 makes as many attempts as its `Retry` allows."""
    call = current_call.get()
    if not call:
        return inner(request, *arguments, **keywords)
    url = urlsplit(request.url)
    with call.hop(request.method, url.path, request.body, request.headers.items(), url.query):
        response = inner(request, *arguments, **keywords)
    _tap(call, response.status_code, response.headers, response.raw)
    return response


def _tap(call: Call, status: int, headers: Any, raw: Any) -> None:
    if hasattr(raw, "_tokenlane"):
        return
    if exchange := call.answered(status, headers.get("content-encoding", "")):
        if hasattr(raw, "read_chunked") and hasattr(raw, "read1"):
            file = getattr(raw._fp, "fp", None)  # http.client's buffer over the socket
            exchange.clock = read_clock(getattr(file, "raw", None), "readinto")
            raw._tokenlane = exchange
            raw.__class__ = _tapped(raw.__class__)
        else:
            exchange.fail("the reply does not come through urllib3 2.2 or newer, so it cannot be recorded")


def _pool(inner: Any, *arguments: Any, **keywords: Any) -> Any:
    pool = inner(*arguments, **keywords)
    if hasattr(pool, "_make_request") and not hasattr(pool, "_tokenlane"):
        pool.__class__ = _retrying(pool.__class__)
    return pool


def _hopping(method: str) -> Call | None:
    """Return the call whose hop an attempt with this method is part of."""
    call = current_call.get()
    return call if call and call.method == method else None


@cache
def _retrying(base: Any) -> Any:
    class Pool(base):  # type: ignore[misc]
        _tokenlane = True

        def urlopen(self, method: str, *arguments: Any, **keywords: Any) -> Any:
            """It calls itself for each retry, after the wait, which is thus in no request's time."""
            if call := _hopping(method):
                if call.has_tried:
                    call.retried("the client sent it again")
                call.has_tried = True
            return super().urlopen(method, *arguments, **keywords)

        def _make_request(self, conn: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
            call = _hopping(method)
            try:
                raw = super()._make_request(conn, method, *arguments, **keywords)
            except BaseException as error:
                if call:
                    call.exchange.broke(error)
                raise
            if call and raw.status >= 400:
                _tap(call, raw.status, raw.headers, raw)
            return raw

    Pool.__name__ = base.__name__  # which urllib3's errors quote
    return Pool


@cache
def _tapped(base: Any) -> Any:
    class HTTPResponse(base):  # type: ignore[misc]
        _tokenlane: Exchange

        def _watched(self, read: Callable[[], bytes], inflated: bool | None) -> bytes:
            exchange = self._tokenlane
            with exchange.reading():
                data = read()
            if not data:
                exchange.finish()
            elif inflated:
                exchange.feed(data)
            else:
                exchange.feed_wire(data)
            return data

        def read_chunked(self, amt: int | None = None, decode_content: bool | None = None) -> Iterator[bytes]:
            chunks = super().read_chunked(amt, decode_content)
            while data := self._watched(partial(next, chunks, b""), decode_content):
                yield data

        def read1(self, amt: int | None = None, decode_content: bool | None = None) -> bytes:
            inflated = self.decode_content if decode_content is None else decode_content
            return b"" if amt == 0 else self._watched(partial(super().read1, amt, decode_content), inflated)

        def read(self, amt: int | None = None, decode_content: bool | None = None, cache_content: bool = False) -> Any:
            """urllib3's own waits for all `amt` bytes, which would give several frames the time of the last."""
            amt = None if amt is None or amt < 0 else amt
            data = bytearray()
            while more := self.read1(amt and amt - len(data), decode_content):
                data += more
            if self.isclosed() and not self._decoded_buffer:
                self._tokenlane.finish()
            if cache_content and amt is None:
                self._body = bytes(data)
            return bytes(data)

        def drain_conn(self) -> None:
            """Before a retry, urllib3 throws away the reply, which says what went wrong."""
            with suppress(Exception):
                self.read(decode_content=True)
            super().drain_conn()

        def close(self) -> None:
            self._tokenlane.closed()
            super().close()

    return HTTPResponse
