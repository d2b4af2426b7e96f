"""One generation, from an adapter's side: bytes in, and one of the ways in which it can end. Nothing here raises."""

import sys
from time import monotonic_ns

from aggregator.integrations.inflate import Inflater
from aggregator.live.request import ON_PURPOSE, Request
from aggregator.store.credentials import Headers
from aggregator.streams.dialects import ENDINGS
from aggregator.streams.parse import is_whole
from shards.errors import describe


class Exchange:
    __slots__ = ("_encoding", "_inflater", "_last_ns", "_reads", "_request", "_status")

    def __init__(self, request: Request) -> None:
        self._request: Request | None = request
        self._status: int | None = None
        self._encoding = ""
        self._inflater: Inflater | None = None
        self._reads: list[bytes] = []
        self._last_ns: int | None = None

    def conceal(self, headers: Headers, query: str | bytes) -> None:
        """Take what was sent beside the body, so that none of it is stored if the server repeats it."""
        if request := self._request:
            request._headers += [*headers, ("query", query)]

    def answered(self, status: int, encoding: str | None) -> None:
        self._status = status
        self._encoding = encoding or ""

    def feed(self, data: bytes, t_ns: int | None = None) -> None:
        """Take bytes that the client has decompressed."""
        if data and (request := self._request):
            self._last_ns = now = t_ns or monotonic_ns()
            request.feed(data, now)
            self._reads.append(data)
            if data.endswith(ENDINGS):
                self.finish(now)

    def feed_wire(self, data: bytes, t_ns: int | None = None) -> None:
        """Take bytes as they were sent."""
        if not self._encoding:
            self.feed(data, t_ns)
        elif self._request:
            now = t_ns or monotonic_ns()
            try:
                self._inflater = self._inflater or Inflater(self._encoding)
                data = self._inflater.inflate(data)
            except LookupError:  # no failure of the server's: the reply is kept, and is uncounted
                self._encoding = ""
            except Exception as error:
                self.fail(f"the reply cannot be decompressed ({describe(error)})")
            self.feed(data, now)

    def delayed(self, late_ns: int) -> None:
        """Whoever takes its times could not run for this long."""
        if request := self._request:
            request._record.late_ns += late_ns

    def finish(self, t_ns: int | None = None) -> None:
        """The reply's last byte has come."""
        if request := self._request:
            if not self._reads:
                request.feed(b"")  # no bytes at all are a stream that stopped, not an empty answer
            self._request = None
            self._reads = []
            request.finish(status=self._status, t_ns=t_ns)

    def fail(self, message: str, t_ns: int | None = None) -> None:
        if request := self._request:
            self._request = None
            self._reads = []
            request.fail(message, status=self._status, t_ns=t_ns)

    def broke(self, error: BaseException, t_ns: int | None = None) -> None:
        """The client raised: for a fault, or because the runner is cancelling."""
        if isinstance(error, Exception) or type(error).__name__ == "Timeout":  # gevent's is no Exception
            self.fail(describe(error), t_ns)
        else:
            self.closed(t_ns, isinstance(error, ON_PURPOSE))

    def closed(self, t_ns: int | None = None, on_purpose: bool = False) -> None:
        """The caller has stopped reading. Unless the whole reply had come, or this is `on_purpose`, it gave up."""
        if request := self._request:
            t_ns = t_ns or monotonic_ns()
            if (self._status or 0) >= 400 or is_whole(b"".join(self._reads)):
                self.finish(t_ns)
            else:
                self._request = None
                self._reads = []
                request._stop(t_ns, on_purpose or isinstance(sys.exception(), ON_PURPOSE))

    def __del__(self) -> None:
        self.closed(self._last_ns)  # the caller dropped the response, at some time since its last read
