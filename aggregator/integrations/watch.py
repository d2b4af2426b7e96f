"""What every adapter shares: which requests are generations, and the requests that one call of a client makes.

A call may go over the wire several times. A redirect goes on with its request; any other attempt is a request of its
own. An adapter puts `calling` around the client's entry point, and tells its `Call` of each hop.
"""

from __future__ import annotations

import codecs
import logging
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any

import msgspec

from aggregator.integrations.exchange import Exchange
from aggregator.live.request import Request
from aggregator.store import echoes
from aggregator.store.capture import as_json
from aggregator.store.credentials import Headers
from aggregator.streams.dialects import is_generation
from shards.errors import describe

log = logging.getLogger("tokenlane")

# Beside the dialects' own, for a body that cannot be seen: llama.cpp's, Vertex's and Bedrock's.
_PATHS = (
    *("/infill", ":rawPredict", ":streamRawPredict"),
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
    return not _PROMPTS.isdisjoint(echoes.fields_of(body or b"") or ())


class _Label(msgspec.Struct, frozen=True):
    id: object = None
    tags: dict[str, Any] = {}
    scheduled_ns: int | None = None


_NO_LABEL = _Label()
_label = ContextVar("tokenlane.label", default=_NO_LABEL)
current_call: ContextVar[Call | None] = ContextVar("tokenlane.call", default=None)


@contextmanager
def label(id: object = None, tags: Mapping[str, Any] | None = None, scheduled_ns: int | None = None) -> Iterator[None]:
    """Give `Aggregator.request`'s keywords to the requests that this thread, task or greenlet starts in the block.

    Blocks nest, and their tags add up.
    """
    outer = _label.get()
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

    def begin(self, method: str, path: str, body: Any) -> Exchange:
        """Start recording, if this is a generation. `body` is None where the client streams it."""
        try:
            path = path.rstrip("/")
            if method.upper() == "POST":
                data = _json_object(body)
                if path.endswith(self.paths) or _generates(path, data):
                    given = _label.get()
                    # Of a body that is streamed or compressed, the server's count stands in.
                    return Exchange(self.start(data or b"{}", given.id, self.tags | given.tags, given.scheduled_ns))
        except Exception as error:
            if not self.warned:
                self.warned = True
                log.warning("requests to %s are sent but not recorded (%s)", path, describe(error))
        return Exchange()


def _json_object(body: Any) -> bytes | None:
    data = as_json(body).removeprefix(codecs.BOM_UTF8) if isinstance(body, str | bytes | bytearray) else b""
    return data if data[:64].lstrip().startswith(b"{") else None


class Call:
    """One call of an instrumented client."""

    def __init__(self, client: Any) -> None:
        self._watch: Watch = client._tokenlane
        self.exchange = Exchange()
        self.redirect: int | None = None  # the status of the latest hop, if it was one
        self.cancelled_ns: int | None = None
        self.method = ""  # of the latest hop

    @contextmanager
    def hop(self, method: str, path: str, body: Any, headers: Headers, query: str | bytes) -> Iterator[None]:
        """Surround the sending of a request and the wait for its status."""
        self.end_cancelled()
        if not (self.exchange.request and self.redirect):
            self._sent = method, path, body
            self.exchange = self._watch.begin(*self._sent)
        self.redirect = None
        self.method = method
        self.has_tried = False  # for an adapter that sees each attempt within a hop
        self._beside = list(headers), query
        self.exchange.conceal(*self._beside)
        try:
            yield
        except CancelledError:
            # The call's end tells what this was: aiohttp's own timeout becomes a TimeoutError on its way there.
            self.cancelled_ns = monotonic_ns()
            raise
        except BaseException as error:
            self.exchange.broke(error)
            raise

    def end_cancelled(self) -> None:
        if self.cancelled_ns:
            self.exchange.closed(self.cancelled_ns)
        self.cancelled_ns = None

    def retried(self, why: str, status: int | None = None, t_ns: int | None = None) -> None:
        """Within a hop, the client is sending its request again. The attempt before failed, unless it has ended."""
        if status:
            self.exchange.answered(status)
        self.exchange.fail(why, t_ns)
        self.exchange = self._watch.begin(*self._sent)
        self.exchange.conceal(*self._beside)

    def answered(self, status: int, encoding: str) -> Exchange | None:
        """Return the exchange that is to get this hop's reply, if any."""
        if 300 <= status < 400:
            self.redirect = status
        elif self.exchange.request:
            self.exchange.answered(status, encoding)
            return self.exchange
        return None


@contextmanager
def calling(client: Any) -> Iterator[Call]:
    """Surround, or decorate, a client's entry point."""
    call = Call(client)
    token = current_call.set(call)
    try:
        yield call
    except BaseException as error:
        call.exchange.broke(error, call.cancelled_ns)
        raise
    finally:
        call.end_cancelled()
        if call.redirect:
            call.exchange.fail(f"the client did not follow a redirect (HTTP {call.redirect})")
        current_call.reset(token)
