"""One connection from the runner: read its requests, record each, and have it relayed."""

from __future__ import annotations

import asyncio
from collections import deque
from time import monotonic_ns
from typing import cast

import httptools
import msgspec

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.proxy import config, heads, sockets
from aggregator.integrations.proxy.upstream import Pool, Upstream
from aggregator.integrations.watch import Watch, label
from shards.errors import BadOption, describe

_OURS = heads.FRAMING | {b"host", b"expect", b"trailer", heads.ID, heads.TAGS}
# A slow reader holds up the server's side, and so changes its times, only once this much waits for it.
_BUFFERED = 16 << 20
# A client that is still sending when it is refused would get a reset in place of the refusal.
_LINGER_S = 10.0


class _Request(msgspec.Struct):
    method: bytes = b""  # set once the head is whole
    target: bytes = b""
    version: str = "1.1"
    headers: heads.Headers = []
    body: list[bytes] = []
    size: int = 0
    keep: bool = False
    refusal: tuple[int, str] | None = None

    @property
    def path(self) -> bytes:
        """A target that names a host loses that part."""
        if self.target.startswith(b"/") or b"://" not in self.target:
            return self.target
        return b"/" + self.target.partition(b"://")[2].partition(b"/")[2]


class Client(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: Pool, watch: Watch, max_body: int, everyone: set[Client]) -> None:
        self._pool, self._watch, self._max_body, self._everyone = pool, watch, max_body, everyone
        self._parser = httptools.HttpRequestParser(self)
        self._reading, self._head_bytes = _Request(), 0
        self._queue: deque[_Request] = deque()  # the first is being answered, if `_busy`
        self._busy = self._answering = self._refused = False
        self._exchange: Exchange | None = None
        self._upstream: Upstream | None = None
        self._connecting: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_BUFFERED)
        sockets.no_delay(self.transport)
        self._everyone.add(self)

    def on_url(self, part: bytes) -> None:
        self._reading.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._reading.method:  # else it is a trailer
            self._reading.headers.append((name, value))

    def on_headers_complete(self) -> None:
        request, parser = self._reading, self._parser
        request.method, request.version = parser.get_method(), parser.get_http_version()
        request.keep, self._head_bytes = parser.should_keep_alive(), 0
        if not request.path.startswith(b"/"):
            self._refuse(400, "a request's target must be a path")
        elif int(heads.value(request.headers, b"content-length") or 0) > self._max_body:
            self._too_large()
        elif heads.value(request.headers, b"expect") and not self._queue and not parser.should_upgrade():
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._reading.size += len(part)
        if self._reading.size > self._max_body:
            self._too_large()
        elif not self._refused:
            self._reading.body.append(part)

    def on_message_complete(self) -> None:
        if not (self._refused or self._parser.should_upgrade()):
            self._queue.append(self._reading)
            self._reading = _Request()

    def _too_large(self) -> None:
        self._refuse(413, f"the request's body is over {self._max_body:,} bytes; raise the limit with --max-body")

    def _refuse(self, status: int, message: str) -> None:
        if not self._refused:
            self._refused, self._reading.refusal, self._reading.body = True, (status, message), []
            self._queue.append(self._reading)

    def data_received(self, data: bytes) -> None:
        if not self._refused:
            self._parse(data)
            self._next()

    def _parse(self, data: bytes) -> None:
        self._head_bytes += 0 if self._reading.method else len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            # Java's client offers HTTP/2 beside a body, which the parser then skips. Read it again without the offer.
            if not self._refused:
                request, self._reading = self._reading, _Request()
                first_line = b"%b %b HTTP/%b" % (request.method, request.path, request.version.encode())
                self._parser = httptools.HttpRequestParser(self)
                self._parse(heads.write(first_line, heads.passed_on(request.headers)) + data[offer.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(400, f"the request is not valid HTTP/1.1 ({error})")
        if self._head_bytes > heads.MAX_BYTES:
            self._refuse(431, f"the request's headers are over {heads.MAX_BYTES:,} bytes")

    def _next(self) -> None:
        if self.transport.is_closing():
            return
        if len(self._queue) > 1:  # otherwise it goes on reading, to see a client that hangs up
            self.transport.pause_reading()
        if self._busy or not self._queue:
            return
        self._busy, self._answering, request = True, False, self._queue[0]
        id, pairs = (heads.value(request.headers, name).decode(errors="replace") for name in (heads.ID, heads.TAGS))
        try:
            tags = config.tags(pairs.split(","))
        except BadOption as error:
            tags, request.refusal = {}, (400, f"X-Tokenlane-Tags has a {error}")
        request.body = [b"".join(request.body)]
        path = self._pool.address.prefix + request.path.partition(b"?")[0].decode("latin-1")
        with label(id or None, tags):
            self._exchange = self._watch.begin(request.method.decode(), path, request.body[0])
        if self._exchange:
            self._pool.lateness.open[self._exchange] = monotonic_ns()
            self._exchange.conceal(request.headers, request.path.partition(b"?")[2])
        if request.refusal:
            self._fail(*request.refusal)
        elif request.keep and (upstream := self._pool.reuse()):
            self._send(upstream)
        else:
            self._connecting = asyncio.create_task(self._connect())

    async def _connect(self) -> None:
        try:
            upstream = await self._pool.connect()
        except OSError as error:
            self._fail(502, f"cannot connect to {self._pool.address} ({describe(error)})")
        else:
            self._send(upstream)

    def _send(self, upstream: Upstream) -> None:
        request, address, self._upstream = self._queue[0], self._pool.address, upstream
        headers = [(b"Host", address.authority.encode()), *heads.passed_on(request.headers, _OURS)]
        if any(name.lower() in heads.FRAMING for name, _ in request.headers):
            headers.append((b"Content-Length", b"%d" % request.size))
        # In the client's own version, so that the reply is framed in a way that it can read.
        keep = request.keep and request.version == "1.1"
        line = b"%b %b%b HTTP/%b" % (request.method, address.prefix.encode(), request.path, request.version.encode())
        head = heads.write(line, headers if keep else [*headers, (b"Connection", b"close")])
        upstream.send(self, [head, *request.body], self._exchange, keep)

    def head(self, first_line: bytes, headers: heads.Headers, framed: bool) -> bytes:
        request, self._answering = self._queue[0], True
        request.keep &= framed
        implied = request.keep and request.version == "1.1" and first_line.startswith(b"HTTP/1.1")
        own = [] if implied else [(b"Connection", b"keep-alive" if request.keep else b"close")]
        return heads.write(first_line, heads.passed_on(headers) + own)

    def replied(self) -> None:
        self._forget()
        self._busy = False
        if self._queue.popleft().keep:
            self.transport.resume_reading()
            self._next()
        else:
            self.transport.close()

    def broken(self, why: str, unread: bool) -> None:
        """`unread` says that the server had closed an idle connection, and never took the request."""
        self._upstream = None
        if unread:
            self._connecting = asyncio.create_task(self._connect())
        elif self._answering:
            if self._exchange:
                self._exchange.fail(why)
            sockets.reset(self.transport)
        else:
            self._fail(502, why)

    def _fail(self, status: int, message: str) -> None:
        if self._exchange:
            self._exchange.answered(status, None)
            self._exchange.fail(message)
        self._forget()
        self._refused = True
        if not self.transport.is_closing():
            self.transport.write(heads.refusal(status, message, self._queue[0].method != b"HEAD"))
            self.transport.write_eof()
            self.transport.resume_reading()
            asyncio.get_running_loop().call_later(_LINGER_S, self.transport.close)

    def _forget(self) -> None:
        if self._exchange:
            del self._pool.lateness.open[self._exchange]
        self._exchange = self._upstream = self._connecting = None

    def pause_writing(self) -> None:
        if self._upstream:
            self._upstream.transport.pause_reading()

    def resume_writing(self) -> None:
        if self._upstream:
            self._upstream.transport.resume_reading()

    def eof_received(self) -> None:
        if self._upstream or self._connecting:
            self.hang_up()

    def hang_up(self) -> None:
        """Cancel what is in flight."""
        if self._connecting:
            self._connecting.cancel()
        if self._upstream:
            self._upstream.cancel()
            sockets.reset(self.transport)
        if self._exchange:
            self._exchange.closed()
        self._forget()
        self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._everyone.discard(self)
        self.hang_up()
