"""What every adapter shares: which requests are generations, and the requests that one call of a client makes.

A call may go over the wire several times. A redirect goes on with its request; any other attempt is a request of its
own. An adapter opens a `Call` around the client's entry point, and tells it of each hop.
"""

from __future__ import annotations

import codecs
import logging
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any, Self

import msgspec

from aggregator.integrations.exchange import Exchange
from aggregator.live.request import Request
from aggregator.store import echoes
from aggregator.store.credentials import Headers
from aggregator.streams.dialects import is_generation
from shards.errors import describe

log = logging.getLogger("tokenlane")

# Beside the dialects' own, for a body that cannot be seen: TGI's and Triton's, llama.cpp's, Vertex's and Bedrock's.
_PATHS = (
    *("/generate_stream", "/completion", "/infill", ":rawPredict", ":streamRawPredict"),
    *("/invoke", "/invoke-with-response-stream", "/converse", "/converse-stream"),
)
_PROMPTS = frozenset({"messages", "prompt", "input", "inputs", "text_input", "contents", "input_ids"})
# These take a prompt, and generate nothing.
_OTHER_PATHS = (
    *("tokenize", "/count_tokens", "/count-tokens", ":countTokens", ":computeTokens", "/input_tokens"),
    *("/apply-template", "/render", "/threads", "/cachedContents", "/moderations"),
    *("rerank", "/score", "/classify", "/pooling"),
)


def _generates(path: str, body: bytes | None) -> bool:
    if path.endswith(_OTHER_PATHS) or "/count-tokens:" in path:  # the second is Vertex's, for Anthropic's models
        return False
    if path.endswith(_PATHS) or is_generation(path, body):
        return True
    return body is not None and not _PROMPTS.isdisjoint(echoes.fields_of(body) or ())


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
            path = path.rstrip("/")
            body = body.encode() if isinstance(body, str) else body
            body = bytes(body).removeprefix(codecs.BOM_UTF8) if isinstance(body, bytes | bytearray) else b""
            is_json = body[:64].lstrip().startswith(b"{")
            if not (path.endswith(self.paths) or _generates(path, body if is_json else None)):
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

    __slots__ = ("_beside", "_cancelled_ns", "_exchange", "_redirect", "_sent", "_token", "_watch")

    def __init__(self, client: Any) -> None:
        self._watch: Watch = client._tokenlane
        self._exchange: Exchange | None = None
        self._redirect: int | None = None
        self._cancelled_ns: int | None = None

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
            self._exchange.broke(error, self._cancelled_ns)
        self._end_cancelled()
        if self._exchange and self._redirect:
            self._exchange.fail(f"the client did not follow a redirect (HTTP {self._redirect})")
        _call.reset(self._token)

    @contextmanager
    def hop(self, method: str, path: str, body: Any, headers: Headers, query: str | bytes) -> Iterator[None]:
        """Surround the sending of a request and the wait for its status."""
        self._end_cancelled()
        if not (self._exchange and self._redirect):
            self._sent = method, path, body
            self._exchange = self._watch.begin(method, path, body)
        self._redirect = None
        if self._exchange:
            self._beside = list(headers), query
            self._exchange.conceal(*self._beside)
        try:
            yield
        except CancelledError:
            # The call's exit tells what this was: aiohttp's own timeout becomes a TimeoutError on its way there.
            self._cancelled_ns = monotonic_ns()
            raise
        except BaseException as error:
            self.broke(error)
            raise

    def _end_cancelled(self) -> None:
        if self._exchange and self._cancelled_ns:
            self._exchange.closed(self._cancelled_ns)
        self._cancelled_ns = None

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
            self._exchange = self._watch.begin(*self._sent)
            self._redirect = None
        if self._exchange:
            self._exchange.conceal(*self._beside)

    def answered(self, status: int, encoding: str | None) -> Exchange | None:
        """Return the exchange that is to get this hop's reply, if any."""
        if 300 <= status < 400:
            self._redirect = status
        elif self._exchange:
            self._exchange.answered(status, encoding)
            return self._exchange
        return None
