"""One connection from the runner: read its requests, record each, and have it relayed."""

from __future__ import annotations

import asyncio
import logging
import ssl
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from time import monotonic_ns
from typing import cast

import httptools
import msgspec

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.proxy import config, heads, sockets
from aggregator.integrations.proxy.half_closed import HalfClosed
from aggregator.integrations.proxy.heads import Request
from aggregator.integrations.proxy.lateness import Lateness
from aggregator.integrations.proxy.redirects import Redirects
from aggregator.integrations.proxy.upstream import Upstream
from aggregator.integrations.watch import Watch, label
from shards.errors import BadOption, describe

_OURS = heads.FRAMING | {b"host", b"expect", b"trailer", heads.ID, heads.TAGS}
# A slow reader holds up the server's side, and so changes its times, only once this much waits for it.
_BUFFERED = 16 << 20
# A client that is still sending when its connection is closed would get a reset in place of its reply.
_LINGER_S = 10.0
_LOOK_S = 0.05  # between two looks at what a client has acknowledged
# An overloaded server is slow to accept, and how long to wait is for the client to say. uvloop would allow a minute.
_HANDSHAKE_S = 86_400.0


class Shared(msgspec.Struct):
    """What a worker's connections have in common."""

    address: config.Address
    tls: ssl.SSLContext | None
    max_body: int
    watch: Watch
    lateness: Lateness
    redirects: Redirects
    clients: set[Client] = set()


@cache  # once is enough
def _hint_of_v1() -> None:
    logging.warning("the server answered 404 to a path with /v1/v1; leave /v1 out of UPSTREAM or the load tester's URL")


class Client(asyncio.Protocol):
    transport: asyncio.Transport
    _request: Request  # which is being answered, if `_busy`

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._parser = httptools.HttpRequestParser(self)
        self._reading = Request()
        self._head_bytes = 0
        self._queue: deque[Request] = deque()  # those that are whole, and wait for their turn
        self._busy = self._refused = False
        self._shut = False  # the client has been sent a FIN
        self._exchange = Exchange()
        self._upstream: Upstream | None = None  # kept from one request to the next
        self._connecting: asyncio.Task[None] | None = None
        self._half: HalfClosed | None = None
        self._ahead = 0  # bytes of the next head that have been sent already
        self._paused_ns = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_BUFFERED)
        self._shared.clients.add(self)

    def on_url(self, part: bytes) -> None:
        self._reading.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._reading.method:  # else it is a trailer
            self._reading.headers.append((name, value))

    def on_headers_complete(self) -> None:
        request = self._reading
        parser = self._parser
        request.method = parser.get_method()
        request.version = parser.get_http_version()
        request.keep = parser.should_keep_alive()
        self._head_bytes = 0
        if request.version not in ("1.0", "1.1"):
            self._refuse(505, "only HTTP/1.1 and 1.0 are spoken")
        elif not (request.path.startswith(b"/") or (request.method, request.target) == (b"OPTIONS", b"*")):
            self._refuse(400, "a request's target must be a path")
        elif heads.listed(request.headers, b"transfer-encoding") not in ([], [b"chunked"]):
            self._refuse(501, "a request's Transfer-Encoding can only be chunked")
        self._limit_body(int(heads.value(request.headers, b"content-length") or 0))
        if request.version == "1.1" and not parser.should_upgrade():
            request.expects = b"100-continue" in heads.listed(request.headers, b"expect")

    def on_body(self, part: bytes) -> None:
        if not self._refused:
            self._reading.body += part
        self._limit_body(len(self._reading.body))

    def on_message_complete(self) -> None:
        if not (self._refused or self._parser.should_upgrade()):
            self._queue.append(self._reading)
            self._reading = Request()

    def _limit_body(self, size: int) -> None:
        most = self._shared.max_body
        if size > most:
            self._refuse(413, f"the request's body is over {most:,} bytes, the limit that --max-body sets")

    def _refuse(self, status: int, message: str) -> None:
        if not self._refused:
            self._refused = True
            self._reading.refusal = (status, message)
            self._reading.body.clear()
            self._queue.append(self._reading)

    def data_received(self, data: bytes) -> None:
        if not self._refused:
            self._parse(data)
            self._next()

    def _parse(self, data: bytes) -> None:
        if not self._reading.method:
            self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            # Java's client offers HTTP/2 beside a body, which the parser then skips. Read it again without the offer.
            if not self._refused:
                request = self._reading
                self._reading = Request()
                self._parser = httptools.HttpRequestParser(self)
                self._parse(request.head(request.path, heads.passed_on(request.headers)) + data[offer.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(400, f"the request is not valid HTTP/1.1 ({error})")
        if self._head_bytes > heads.MAX_BYTES:
            self._refuse(431, f"the request's headers are over {heads.MAX_BYTES:,} bytes")

    def _next(self) -> None:
        if self.transport.is_closing():
            return
        if self._busy + len(self._queue) > 1:  # otherwise it goes on reading, to see a client that hangs up
            self.transport.pause_reading()
        if self._busy:
            return
        if self._queue:
            self._begin(self._queue.popleft())
        elif self._shut and self._reading.expects:  # it would wait for ever
            self.transport.close()
        elif self._reading.expects:
            self._reading.expects = False
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _begin(self, request: Request) -> None:
        self._busy = True
        self._request = request
        self._exchange = self._shared.redirects.followed(request) or self._record(request)
        if self._exchange.request:
            self._shared.lateness.open[self._exchange] = monotonic_ns()
        if self._shut:  # it crossed the FIN, as it would have without the proxy
            self._end(Exchange.fail, "the server had closed the connection, and never got the request")
            self.transport.close()
        elif request.refusal:
            self._fail(*request.refusal)
        # Anything to read on an idle connection is the server closing it, which the loop has yet to notice.
        elif self._upstream and not sockets.is_readable(self._upstream.transport):
            self._send(self._upstream)
        else:
            self._drop_upstream()
            self._connecting = asyncio.create_task(self._connect())

    def _record(self, request: Request) -> Exchange:
        id, pairs = (heads.value(request.headers, name).decode(errors="replace") for name in (heads.ID, heads.TAGS))
        try:
            tags = config.tags(pairs.split(","))
        except BadOption as error:
            tags = {}
            request.refusal = (400, f"X-Tokenlane-Tags has a {error}")
        path, _, query = request.path.partition(b"?")
        with label(id or None, tags):
            whole_path = self._shared.address.prefix + path.decode("latin-1")
            exchange = self._shared.watch.begin(request.method.decode(), whole_path, request.body)
        exchange.conceal(request.headers, query)
        return exchange

    async def _connect(self) -> None:
        shared = self._shared
        try:
            _, self._upstream = await asyncio.get_running_loop().create_connection(
                lambda: Upstream(self, shared.lateness),
                shared.address.host,
                shared.address.port,
                ssl=shared.tls,
                ssl_handshake_timeout=_HANDSHAKE_S if shared.tls else None,
            )
        except OSError as error:
            self._fail(502, f"cannot connect to {shared.address} ({describe(error)})")
        else:
            self._send(self._upstream)

    def _send(self, upstream: Upstream) -> None:
        request = self._request
        address = self._shared.address
        headers = [(b"Host", address.authority.encode()), *heads.passed_on(request.headers, _OURS)]
        if any(name.lower() in heads.FRAMING for name, _ in request.headers):
            headers.append((b"Content-Length", b"%d" % len(request.body)))
        target = b"*" if request.target == b"*" else address.prefix.encode() + request.path
        upstream.send(request.head(target, headers), request.body)

    def head(self, reply: heads.ReplyHead) -> bytes:
        """Return what the client gets of a reply's head."""
        request = self._request
        headers = heads.passed_on(reply.headers)
        if reply.status < 200:
            return self._unsent(heads.write(reply.first_line, headers)) if request.version == "1.1" else b""
        if reply.status == 404 and b"/v1/v1" in self._shared.address.prefix.encode() + request.path:
            _hint_of_v1()
        request.status = reply.status
        request.keep &= bool(reply.framing)
        self._exchange.answered(reply.status, heads.value(headers, b"content-encoding").decode("latin-1"))
        if location := heads.value(headers, b"location"):
            request.location = self._shared.redirects.inside(location, request.path)
        if request.location:
            headers = [(name, request.location if name.lower() == b"location" else text) for name, text in headers]
        version = request.version if reply.first_line.startswith(b"HTTP/1.1") else "1.0"
        own = heads.connection(version, request.keep)
        # The client's connection lasts as long as the server's, so what the server says of that holds for both.
        hint = heads.value(reply.headers, b"keep-alive")
        if request.keep and hint:
            own = [(b"Connection", b"keep-alive"), (b"Keep-Alive", hint)]
        return self._unsent(heads.write(reply.first_line, headers + own))

    def _unsent(self, head: bytes) -> bytes:
        if self._half:
            self._half.written = True
        ahead = self._ahead
        self._ahead = 0
        return head[ahead:]

    def body(self, data: bytes, t_ns: int) -> None:
        """Record a part of the reply's body, without its framing."""
        if 300 <= self._request.status < 400:  # it is no part of the reply that may follow
            return
        if self._half:
            self._half.feed(data, t_ns)
        else:
            self._exchange.feed_wire(data, t_ns)

    def replied(self, t_ns: int) -> None:
        request = self._request
        if 300 <= request.status < 400 and self._exchange.request:
            self._end(self._shared.redirects.answered, request, t_ns)
        else:
            self._end(Exchange.finish, t_ns)
        if request.keep and not self._half:
            self.transport.resume_reading()
            self._next()
        else:
            self._close()

    def broken(self, why: str) -> None:
        if not self._request.status:
            self._fail(502, why)
        elif self.has_left:  # the server has taken the client's FIN for a hang-up
            self.hang_up()
        else:
            self._end(Exchange.fail, why)
            self._refused = True
            self._queue.clear()
            self._reset_when_delivered()

    def _reset_when_delivered(self) -> None:
        """A reset discards what is still on its way."""
        if sockets.was_reset(self.transport) or sockets.is_delivered(self.transport):
            sockets.reset(self.transport)
        else:
            asyncio.get_running_loop().call_later(_LOOK_S, self._reset_when_delivered)

    def dismissed(self) -> None:
        """The server has closed an idle connection. So does the proxy, unless a request has begun to arrive."""
        if not (self._reading.target or self._busy or self._queue or sockets.is_readable(self.transport)):
            self._write_eof()

    def _fail(self, status: int, message: str) -> None:
        self._exchange.answered(status)
        if not self.transport.is_closing():
            self.transport.write(self._unsent(heads.refusal(status, message, self._request.method != b"HEAD")))
        self._end(Exchange.fail, message, monotonic_ns())
        self._close()

    def _end(self, ending: Callable[..., None], *arguments: object) -> None:
        """End the request that is being answered, by calling `ending` with its exchange and the arguments."""
        self._busy = False
        self._count_pause()
        if self._half and not self._half.listening:
            self._half.ending = partial(ending, self._exchange, *arguments)
        else:
            ending(self._release(), *arguments)

    def _release(self) -> Exchange:
        exchange = self._exchange
        self._exchange = Exchange()
        self._shared.lateness.open.pop(exchange, None)
        return exchange

    def _close(self) -> None:
        """Take no more requests, and close in stages (RFC 9112, section 9.6)."""
        self._refused = True
        self._queue.clear()
        self._drop_upstream()
        self._write_eof()
        if not (self._half or self.transport.is_closing()):
            self.transport.resume_reading()
            asyncio.get_running_loop().call_later(_LINGER_S, self.transport.close)

    def _write_eof(self) -> None:
        self._shut = True
        if not self.transport.is_closing():
            self.transport.write_eof()

    def _drop_upstream(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        if self._upstream:
            self._upstream.close()
        self._upstream = self._connecting = None

    def pause_writing(self) -> None:
        if self._upstream and not self._upstream.transport.is_closing():
            self._paused_ns = monotonic_ns()
            self._upstream.transport.pause_reading()

    def resume_writing(self) -> None:
        self._count_pause()
        if self._upstream and not self._upstream.transport.is_closing():
            self._upstream.transport.resume_reading()

    def _count_pause(self) -> None:
        """The times that follow a pause are late by as much."""
        if self._paused_ns:
            self._exchange.delayed(monotonic_ns() - self._paused_ns)
        self._paused_ns = 0

    def eof_received(self) -> bool:
        """Return whether the connection stays open for a reply."""
        if self._busy and not self._half:
            self._half = HalfClosed(self._exchange, monotonic_ns())
            # Once a reply has begun there may be nothing to write for long. Let the server judge the FIN.
            if self._upstream and self._request.status:
                sockets.half_close(self._upstream.transport)
            self._look(self._half)
        return self._half is not None

    def _look(self, half: HalfClosed) -> None:
        """Find out whether a client that has sent its FIN is still there.

        It is sent the start of the head that is to come. That goes a byte at a time, since a port forwarder in between
        takes several writes to find that its own client has gone.
        """
        if self._busy and not self._request.status and not self.transport.is_closing():
            probe = heads.START[self._ahead : self._ahead + 1]
            self.transport.write(probe)
            self._ahead += len(probe)
            half.written = True
        delivered = sockets.is_delivered(self.transport)
        if sockets.was_reset(self.transport):
            self.hang_up()
            return
        if delivered:
            half.acknowledged()
        if delivered and not self._busy:
            if half.listening:
                self._release()
            self.hang_up()
        else:
            asyncio.get_running_loop().call_later(_LOOK_S, self._look, half)

    @property
    def has_left(self) -> bool:
        """Tell whether it has sent a FIN, and given no sign since."""
        return self._half is not None and not self._half.listening

    def hang_up(self) -> None:
        """Cancel what is in flight."""
        self._drop_upstream()
        self._release().closed(self._half.seen_ns if self._half else None)
        if self._busy:
            sockets.reset(self.transport)
        self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._shared.clients.discard(self)
        self.hang_up()
