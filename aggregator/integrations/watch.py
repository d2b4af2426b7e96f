"""What every adapter shares: which requests are generations, and the requests that one call of a client makes.

A call may go over the wire several times. A redirect goes on with its request; any other attempt is a request of its
own. An adapter opens a `Call` around the client's entry point, and tells it of each hop.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import msgspec

from aggregator.integrations.exchange import Exchange
from aggregator.live.request import Request
from aggregator.streams.dialects import is_generation
from shards.errors import describe

log = logging.getLogger("tokenlane")


class _Label(msgspec.Struct, frozen=True):
    id: object = None
    tags: dict[str, Any] = {}
    scheduled_ns: int | None = None


_label: ContextVar[_Label | None] = ContextVar("tokenlane.label", default=None)
_call: ContextVar[Call | None] = ContextVar("tokenlane.call", default=None)


@contextmanager
def label(id: object = None, tags: Mapping[str, Any] | None = None, scheduled_ns: int | None = None) -> Iterator[None]:
    """Give `Aggregator.request`'s keywords to the requests that this thread, task or greenlet starts in the block.

    Blocks nest, and their tags add up.
    """
    outer = _label.get() or _Label()
    due = outer.scheduled_ns if scheduled_ns is None else int(scheduled_ns)
    token = _label.set(_Label(outer.id if id is None else id, {**outer.tags, **(tags or {})}, due))
    try:
        yield
    finally:
        _label.reset(token)


class Watch(msgspec.Struct):
    """What `instrument` was given."""

    start: Callable[..., Request]  # as `Aggregator.request`
    tags: dict[str, Any]
    paths: tuple[str, ...]
    warned: bool = False

    def begin(self, method: str, path: str, body: Any) -> Exchange | None:
        """Start recording, if this is a generation. `body` is None where the client streams it."""
        if method.upper() != "POST":
            return None
        try:
            path, body = path.rstrip("/"), body.encode() if isinstance(body, str) else body
            is_json = isinstance(body, bytes | bytearray) and body[:64].lstrip().startswith(b"{")
            if not (path.endswith(self.paths) or is_generation(path, body if is_json else None)):
                return None
            given = _label.get() or _Label()
            # Of a body that is streamed or compressed, the server's count stands in.
            return Exchange(
                self.start(body if is_json else b"{}", given.id, self.tags | given.tags, given.scheduled_ns)
            )
        except Exception as error:
            if not self.warned:
                self.warned = True
                log.warning("requests to %s are sent but not recorded (%s)", path, describe(error))
            return None


class Call:
    """One call of an instrumented client, as a context manager."""

    __slots__ = ("_exchange", "_redirect", "_sent", "_token", "_watch")

    def __init__(self, client: Any) -> None:
        self._watch: Watch = client._tokenlane
        self._exchange: Exchange | None = None
        self._redirect: int | None = None

    @staticmethod
    def current() -> Call | None:
        return _call.get()

    @property
    def is_redirected(self) -> bool:
        return self._redirect is not None

    @property
    def is_recorded(self) -> bool:
        return self._exchange is not None

    def __enter__(self) -> Self:
        self._token = _call.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._exchange and error is not None:
            self._exchange.broke(error)
        elif self._exchange and self._redirect:
            self._exchange.fail(f"the client did not follow a redirect (HTTP {self._redirect})")
        _call.reset(self._token)

    @contextmanager
    def hop(self, method: str, path: str, body: Any) -> Iterator[None]:
        """Surround the sending of a request and the wait for its status."""
        if not (self._exchange and self._redirect):
            self._sent = method, path, body
            self._exchange = self._watch.begin(method, path, body)
        self._redirect = None
        try:
            yield
        except BaseException as error:
            self.broke(error)
            raise

    def broke(self, error: BaseException) -> None:
        if self._exchange:
            self._exchange.broke(error)

    def retried(
        self, why: str = "the client sent it again", status: int | None = None, t_ns: int | None = None
    ) -> None:
        """Within a hop, the client is sending its request again. The attempt before failed, unless it has ended."""
        if self._exchange:
            if status:
                self._exchange.answered(status, None)
            self._exchange.fail(why, t_ns)
            self._exchange, self._redirect = self._watch.begin(*self._sent), None

    def answered(self, status: int, encoding: str | None) -> Exchange | None:
        """Return the exchange that is to get this hop's reply, if any."""
        if 300 <= status < 400:
            self._redirect = status
        elif self._exchange:
            self._exchange.answered(status, encoding)
            return self._exchange
        return None
