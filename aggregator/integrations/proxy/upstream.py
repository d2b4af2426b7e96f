"""Connections to the server. One carries one request at a time, and relays its reply read by read."""

from __future__ import annotations

import asyncio
import re
import ssl
from time import monotonic_ns
from typing import Protocol, cast

import httptools

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.proxy import heads, sockets
from aggregator.integrations.proxy.config import Address
from aggregator.integrations.proxy.lateness import Lateness
from shards.errors import describe

# vLLM closes an idle connection after 5 s. A request sent just then would be lost.
IDLE_S = 3.0
# A closed connection refuses a request within one round trip. A later reset may follow work on it.
_REFUSED_NS = 250_000_000
_HEAD_END = re.compile(rb"\n\r?\n")
_BAD_HTTP = (httptools.HttpParserError, httptools.HttpParserUpgrade)


class Caller(Protocol):
    transport: asyncio.Transport

    def head(self, first_line: bytes, headers: heads.Headers, framed: bool) -> bytes: ...

    def replied(self) -> None: ...

    def broken(self, why: str, unread: bool) -> None: ...


class Pool:
    def __init__(self, address: Address) -> None:
        self.address, self.lateness = address, Lateness()
        self._tls = ssl.create_default_context() if address.secure else None
        self.idle: dict[Upstream, asyncio.TimerHandle] = {}

    def reuse(self) -> Upstream | None:
        while self.idle:
            upstream, expiry = self.idle.popitem()
            expiry.cancel()
            if not upstream.transport.is_closing():
                return upstream
        return None

    async def connect(self) -> Upstream:
        loop, address = asyncio.get_running_loop(), self.address
        return (await loop.create_connection(lambda: Upstream(self), address.host, address.port, ssl=self._tls))[1]


class Upstream(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: Pool) -> None:
        self._pool, self._lateness = pool, pool.lateness
        self._caller: Caller | None = None
        self._uses = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        sockets.no_delay(self.transport)

    def send(self, caller: Caller, request: list[bytes], exchange: Exchange | None, keep: bool) -> None:
        self._caller, self._exchange, self._keep, self._uses = caller, exchange, keep, self._uses + 1
        self._write, self._bodiless = caller.transport.write, request[0].startswith(b"HEAD ")
        self._heard = self._framed = self._relaying = False
        self._start, self._sent_ns = b"", monotonic_ns()
        if self.transport.is_closing():
            self._broke("the server closed the connection")
        else:
            self.transport.writelines(request)

    def cancel(self) -> None:
        self._caller = self._exchange = None
        self.transport.abort()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_begin(self) -> None:
        if self._whole:
            raise ValueError("more came after the reply")

    def on_message_complete(self) -> None:
        self._whole = True

    def data_received(self, data: bytes) -> None:
        if (now := monotonic_ns()) > self._lateness.overdue_ns:
            self._lateness.check(now)
        if not self._caller:  # nothing was asked
            return self.cancel()
        self._body = b""
        try:
            if self._relaying:
                self._parser.feed_data(data)
            else:
                data = self._begin(data)
        except _BAD_HTTP as error:
            return self._broke(f"the server's reply is not valid HTTP ({describe(error)})")
        self._write(data)
        if self._body and self._exchange:
            self._exchange.feed_wire(self._body, now)
        if self._relaying and self._whole:
            self._end(now)
        return None

    def _begin(self, data: bytes) -> bytes:
        """Read up to the end of the reply's head. Return what goes to the client."""
        assert self._caller
        self._heard, self._start, passed = True, self._start + data, b""
        while end := _HEAD_END.search(self._start):
            head, self._start = self._start[: end.end()], self._start[end.end() :]
            self._headers: heads.Headers = []
            self._parser, self._whole = httptools.HttpResponseParser(self), False
            self._parser.feed_data(head)
            if (status := self._parser.get_status_code()) < 200:
                passed += head
                continue
            self._whole |= self._bodiless or status in (204, 304)
            chunked = heads.value(self._headers, b"transfer-encoding").lower().endswith(b"chunked")
            self._framed = self._whole or chunked or bool(heads.value(self._headers, b"content-length"))
            self._keep &= b"close" not in heads.value(self._headers, b"connection").lower() and b"/1.1 " in head[:12]
            rest, self._start = self._start, b""
            if self._whole:
                self._keep, rest = self._keep and not rest, b""
            self._parser.feed_data(rest)
            if self._exchange:
                self._exchange.answered(status, heads.value(self._headers, b"content-encoding").decode("latin-1"))
                if 300 <= status < 400:
                    self._exchange.fail(f"the server answered with a redirect (HTTP {status})")
            self._relaying = True
            return passed + self._caller.head(head.lstrip().splitlines()[0], self._headers, self._framed) + rest
        if len(self._start) > heads.MAX_BYTES:
            raise httptools.HttpParserError("its head has no end")
        return passed

    def _end(self, now: int) -> None:
        caller, exchange, self._caller, self._exchange = self._caller, self._exchange, None, None
        if self._keep and self._framed and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self._pool.idle[self] = asyncio.get_running_loop().call_later(IDLE_S, self.transport.close)
        else:
            self.transport.close()
        if exchange:
            exchange.finish(now)
        if caller:
            caller.replied()

    def _broke(self, why: str, unread: bool = False) -> None:
        if caller := self._caller:
            self.cancel()
            at_once = monotonic_ns() - self._sent_ns < _REFUSED_NS
            caller.broken(why, unread and at_once and self._uses > 1 and not self._heard)

    def eof_received(self) -> None:
        if self._caller and self._relaying and not self._framed:
            self._keep = False
            self._end(monotonic_ns())
        elif self._caller:
            when = "in the middle of its reply" if self._heard else "without a reply"
            self._broke(f"the server closed the connection {when}", sockets.has_unreceived(self.transport))

    def connection_lost(self, error: Exception | None) -> None:
        if expiry := self._pool.idle.pop(self, None):
            expiry.cancel()
        if error:  # closing a socket that holds an unread request resets it
            self._broke(f"the connection to the server broke ({describe(error)})", isinstance(error, ConnectionError))
        else:
            self.eof_received()
