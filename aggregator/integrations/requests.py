"""requests, and so Locust's `HttpUser`. Bytes are stamped as they leave the socket."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.stamps import Stamped, stamped
from aggregator.integrations.watch import Call


def adapt(session: Any) -> None:
    inner = session.send

    def send(request: Any, **keywords: Any) -> Any:
        # Here, since adapters may be mounted at any time. A hop sees a reply before the user's hooks can read it.
        for adapter in session.adapters.values():
            if "_tokenlane" not in vars(adapter):
                adapter._tokenlane, adapter.send = True, partial(_hop, adapter.send)
        if (call := Call.current()) and call.is_redirected:  # `send` calls itself for each redirect
            return inner(request, **keywords)
        with Call(session):
            return inner(request, **keywords)

    session.send = send


def _hop(inner: Any, request: Any, *arguments: Any, **keywords: Any) -> Any:
    if not (call := Call.current()):
        return inner(request, *arguments, **keywords)
    with call.hop(request.method, urlsplit(request.url).path, request.body):
        response = inner(request, *arguments, **keywords)
    if exchange := call.answered(response.status_code, response.headers.get("content-encoding")):
        if hasattr(response.raw, "read_chunked") and hasattr(response.raw, "read1"):
            file = getattr(response.raw._fp, "fp", None)  # http.client's buffer over the socket
            response.raw._socket = stamped(getattr(file, "raw", None), "readinto")
            response.raw._tokenlane, response.raw.__class__ = exchange, _tapped(response.raw.__class__)
        else:
            exchange.fail("the reply does not come through urllib3 2.2 or newer, so it cannot be recorded")
    return response


@cache
def _tapped(base: Any) -> Any:
    class HTTPResponse(base):  # type: ignore[misc]
        _tokenlane: Exchange
        _socket: Stamped
        _reading = False

        def _watched(self, read: Callable[[], bytes], inflated: bool | None) -> bytes:
            exchange, self._reading = self._tokenlane, True
            try:
                data = read()
            except BaseException as error:
                exchange.broke(error)
                raise
            finally:
                self._reading = False
            if not data:
                exchange.finish()
            (exchange.feed if inflated else exchange.feed_wire)(data, self._socket.read_ns)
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
            amt, data = None if amt is None or amt < 0 else amt, bytearray()
            while len(data) != amt and (more := self.read1(amt and amt - len(data), decode_content)):
                data += more
            if self.isclosed() and not self._decoded_buffer:
                self._tokenlane.finish()
            if cache_content and amt is None:
                self._body = bytes(data)
            return bytes(data)

        def close(self) -> None:
            if not self._reading:  # a read that fails closes before it raises
                self._tokenlane.closed()
            super().close()

    return HTTPResponse
