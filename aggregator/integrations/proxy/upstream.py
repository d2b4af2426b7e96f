"""A connection to the server. It serves the one client connection that opened it, and sends nothing twice."""

from __future__ import annotations

import asyncio
import re
from time import monotonic_ns
from typing import Protocol, cast

import httptools

from aggregator.integrations.proxy import heads
from aggregator.integrations.proxy.lateness import Lateness
from shards.errors import describe

_HEAD_END = re.compile(rb"\n\r?\n")


class Caller(Protocol):
    transport: asyncio.Transport

    def head(self, reply: heads.ReplyHead) -> bytes: ...

    def body(self, data: bytes, t_ns: int) -> None: ...

    def replied(self, t_ns: int) -> None: ...

    def broken(self, why: str) -> None: ...

    def dismissed(self) -> None: ...


class Upstream(asyncio.Protocol):
    """Carries one request at a time, and relays its reply read by read."""

    transport: asyncio.Transport

    def __init__(self, caller: Caller, lateness: Lateness) -> None:
        self._caller = caller
        self._lateness = lateness
        self._reply: heads.ReplyHead | None = None
        self._asked = self._closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, head: bytes, body: bytearray) -> None:
        self._to_head = head.startswith(b"HEAD ")
        self._reply = None
        self._parser: httptools.HttpResponseParser | None = None  # of the body
        self._start = b""
        self._whole = self._surplus = self._is_chunked = False
        if self.transport.is_closing():
            self._broke("the server closed the connection without a reply")
        else:
            self._asked = True
            self.transport.writelines([head, body])

    def close(self) -> None:
        """The caller hears no more of it."""
        if not self._closed:
            unfinished = self._asked or self.transport.get_write_buffer_size()
            self._asked = False
            self._closed = True
            self._parser = None  # which refers back to this
            if unfinished:
                self.transport.abort()
            else:
                self.transport.close()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_begin(self) -> None:
        if self._whole:
            raise ValueError("more came after the reply")

    def on_message_complete(self) -> None:
        self._whole = True

    def data_received(self, data: bytes) -> None:
        now = monotonic_ns()
        if now > self._lateness.overdue_ns:
            self._lateness.check(now)
        if not self._asked:
            if data.strip(b"\r\n"):  # such as a 408, which says that the server is closing
                self.eof_received()
            return
        head = self._body = b""
        try:
            if not self._reply:
                head, data = self._begin(data)
            if self._parser:
                self._parser.feed_data(data)
        except (ValueError, httptools.HttpParserError) as error:
            if not self._whole:
                self._broke(f"the server's reply is not valid HTTP ({describe(error)})")
                return
            self._surplus = True
        self._caller.transport.write(head + (data if self._is_chunked else self._body))
        if self._body:
            self._caller.body(self._body, now)
        if self._whole:
            self._end(now)

    def _begin(self, data: bytes) -> tuple[bytes, bytes]:
        """Read up to the end of the reply's head. Return the heads that go to the client, and the body's start."""
        self._start += data
        passed = b""
        while end := _HEAD_END.search(self._start):
            reply = heads.read_reply(self._start[: end.start()], self._to_head)
            self._start = self._start[end.end() :]
            passed += self._caller.head(reply)
            if reply.status >= 200:
                self._reply = reply
                self._is_chunked = reply.framing == heads.CHUNKED
                self._parser = httptools.HttpResponseParser(self)
                self._parser.feed_data(b"HTTP/1.1 200 OK\r\n%b\r\n" % reply.framing)  # it might refuse the real head
                return passed, self._start
        if len(self._start) > heads.MAX_BYTES:
            raise ValueError("its head has no end")
        return passed, b""

    def _end(self, now: int) -> None:
        assert self._reply
        self._asked = False
        if self._surplus or not self._reply.keep or self.transport.get_write_buffer_size():
            self.close()
        self._caller.replied(now)

    def _broke(self, why: str) -> None:
        self.close()
        self._caller.broken(why)

    def eof_received(self) -> None:
        if self._closed:
            return
        if not self._asked:
            self.close()
            if self._reply:  # else it is new, and `send` will tell
                self._caller.dismissed()
        elif self._reply and not self._reply.framing:
            self._end(monotonic_ns())
        else:
            when = "in the middle of its reply" if self._reply or self._start else "without a reply"
            self._broke(f"the server closed the connection {when}")

    def connection_lost(self, error: Exception | None) -> None:
        if error and self._asked:
            self._broke(f"the connection to the server broke ({describe(error)})")
        else:
            self.eof_received()
