"""One generation, from an adapter's side: bytes in, and one of the ways in which it can end. Nothing here raises."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic_ns

from aggregator.integrations.inflate import Inflater
from aggregator.live.request import ON_PURPOSE, Request
from aggregator.store.credentials import Headers
from aggregator.streams.dialects import ENDINGS
from aggregator.streams.parse import is_whole
from shards.errors import describe


class Exchange:
    """Once it has ended, or without a request to record, it takes anything and keeps nothing."""

    def __init__(self, request: Request | None = None) -> None:
        self.request = request
        self.clock: Callable[[], int] = monotonic_ns  # when the bytes came that it is given
        self._status: int | None = None
        self._inflater = Inflater()
        self._last_ns: int | None = None
        self._is_reading = False

    def conceal(self, headers: Headers, query: str | bytes) -> None:
        """Take what was sent beside the body, so that none of it is stored if the server repeats it."""
        if self.request:
            self.request._headers += [*headers, ("query", query)]

    def answered(self, status: int | None, encoding: str = "") -> None:
        self._status = status
        self._inflater = Inflater(encoding)

    def feed(self, data: bytes, t_ns: int | None = None) -> None:
        """Take bytes that the client has decompressed."""
        request = self.request
        if data and request:
            self._last_ns = now = t_ns or self.clock()
            request.feed(data, now)
            if data.endswith(ENDINGS):
                self.finish(now)

    def feed_wire(self, data: bytes, t_ns: int | None = None) -> None:
        """Take bytes as they were sent."""
        if self.request:
            t_ns = t_ns or self.clock()
            try:
                data = self._inflater.inflate(data)
            except LookupError:  # no failure of the server's: the reply is kept, and is uncounted
                self._inflater = Inflater()
            except Exception as error:
                self.fail(f"the reply cannot be decompressed ({describe(error)})")
            self.feed(data, t_ns)

    def delayed(self, late_ns: int) -> None:
        """Whoever takes its times could not run for this long."""
        if self.request:
            self.request._record.late_ns += late_ns

    def _end(self) -> Request | None:
        request = self.request
        self.request = None
        return request

    def finish(self, t_ns: int | None = None) -> None:
        """The reply's last byte has come."""
        if request := self._end():
            if not self._last_ns:
                request.feed(b"")  # no bytes at all are a stream that stopped, not an empty answer
            request.finish(status=self._status, t_ns=t_ns)

    def fail(self, message: str, t_ns: int | None = None) -> None:
        if request := self._end():
            request.fail(message, status=self._status, t_ns=t_ns)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Surround a read of a client that closes its response before it raises. The error is what ends it."""
        self._is_reading = True
        try:
            yield
        except BaseException as error:
            self._is_reading = False
            self.broke(error)
            raise
        self._is_reading = False

    def broke(self, error: BaseException, t_ns: int | None = None) -> None:
        """The client raised: for a fault, or because the runner is cancelling."""
        if isinstance(error, Exception) or type(error).__name__ == "Timeout":  # gevent's is no Exception
            self.fail(describe(error), t_ns)
        else:
            self.closed(t_ns, isinstance(error, ON_PURPOSE))

    def closed(self, t_ns: int | None = None, on_purpose: bool = False) -> None:
        """The caller has stopped reading. Unless the whole reply had come, or this is `on_purpose`, it gave up."""
        request = self.request
        if request and not self._is_reading:
            t_ns = t_ns or monotonic_ns()
            received = request._received()
            if (self._status or 0) >= 400 or (received and is_whole(received)):
                self.finish(t_ns)
            else:
                self._end()
                request._stop(t_ns, on_purpose or isinstance(sys.exception(), ON_PURPOSE))

    def __del__(self) -> None:
        self.closed(self._last_ns)  # the caller dropped the response, at some time since its last read
