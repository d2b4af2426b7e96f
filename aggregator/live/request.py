"""One request, from the runner's side: take a timestamp and keep the bytes. Nothing here parses, waits or raises."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic_ns
from typing import Any, Self

from aggregator.live.recorder import Entry, Recorder
from aggregator.model.record import TIME_LIMIT, Folded, Record, as_text
from aggregator.model.wire import Fold, Wire
from aggregator.store import record_bytes
from aggregator.store.capture import as_json, as_tags, beside_messages, body_json, is_given
from shards.errors import describe
from shards.inputs import MAX_BYTES, too_large
from shards.text import ANY, dumps, loads

_PLAIN = (str, type(None))
_HEADER_BYTES = 256  # about what one takes in memory
# What stops the runner itself. Any other interruption of a request may be a timeout.
ON_PURPOSE = (KeyboardInterrupt, SystemExit)
# The events of every request that has ended. It takes anything, and keeps nothing.
_ENDED: deque[Any] = deque(maxlen=0)


class Request(Fold):
    """One request in flight. Its methods may be called from any thread, and do nothing once it has ended.

    Each takes `t_ns`, which defaults to `time.monotonic_ns()`. As a context manager, it ends with its block.
    """

    __slots__ = ("_events", "_headers", "_own_clock", "_record", "_recorder", "_settings")

    def __init__(self, recorder: Recorder | None, record: Record, own_clock: bool) -> None:
        """Without a recorder, it is dropped."""
        super().__init__()
        self._recorder = recorder
        self._record = record
        self._own_clock = own_clock
        # Times and parsed chunks by turns. One `+=` adds both at once, and leaves no tuple for the collector.
        self._events: Any = []
        self._headers: list[tuple[str | bytes, str | bytes]] = []  # never stored: a server may repeat their values
        self._settings: bytes | None = None

    def _feed_other(self, data: Any, t_ns: Any) -> None:
        """`feed` calls this for what it cannot take as it is."""
        try:
            data = data.encode(errors="backslashreplace") if isinstance(data, str) else bytes(memoryview(data or b""))
        except (TypeError, ValueError):
            self._record.problem = f"feed takes bytes, and was given a {type(data).__name__}"
            data = b""
        self.feed(data, monotonic_ns() if t_ns is None else _time(self._record, t_ns))

    def _received(self) -> Folded | None:
        folded = Folded(*self._folded())
        return folded if folded.reads else None

    def chunk(
        self, content: str | None = None, reasoning: str | None = None, tool_calls: Any = None, t_ns: int | None = None
    ) -> None:
        """Record a chunk that the runner has parsed. `tool_calls` is a list of OpenAI deltas."""
        if t_ns is None:
            t_ns = monotonic_ns()
        if type(content) is str and reasoning is None and tool_calls is None:
            self._events += (t_ns, content)
            return
        part = {"content": content, "reasoning": reasoning, "tool_calls": tool_calls}
        if tool_calls is not None or type(content) not in _PLAIN or type(reasoning) not in _PLAIN:
            try:
                part = loads(dumps(part), ANY)  # a copy: clients go on changing their deltas
            except Exception as error:
                self._record.problem = f"a chunk is not JSON ({describe(error)})"
                return
        self._events += (t_ns, part)

    def finish(
        self,
        usage: Any = None,
        finish_reason: str | None = None,
        response: Any = None,
        status: int | None = None,
        t_ns: int | None = None,
    ) -> None:
        """End the request. `response` is a reply that was not streamed; `status` is the HTTP status."""
        self._end(t_ns, status, usage=usage, finish_reason=finish_reason, response=response)

    def fail(self, error: object, status: int | None = None, t_ns: int | None = None) -> None:
        """End the request as failed. `error` is an exception or a message."""
        self._end(t_ns, status, error="failed" if error is None or (isinstance(error, str) and not error) else error)

    def cancel(self, t_ns: int | None = None) -> None:
        """End the request as unfinished. What it has received counts towards throughput."""
        self._end(t_ns, None, cancelled=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.finish()
        elif isinstance(error, Exception):
            self.fail(error)
        else:
            self._stop(None, isinstance(error, ON_PURPOSE))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.__exit__(kind, error, trace)

    def _stop(self, t_ns: int | None, on_purpose: bool) -> None:
        self._end(t_ns, None, cancelled=True, gave_up=not on_purpose)

    def _abandon(self) -> None:
        # On the runner's own clock, the present is unknown.
        last = None
        if self._own_clock:
            times = [self._record.start_ns, *list(self._events)[-2:-1]]
            with suppress(MemoryError):
                times += Wire(Folded(*self._folded())).times[-1:]
            last = max(_time(self._record, time) for time in times)
        self.cancel(last)

    def _end(
        self,
        t_ns: int | None,
        status: int | None,
        usage: Any = None,
        finish_reason: object = None,
        response: Any = None,
        error: object = None,
        cancelled: bool = False,
        gave_up: bool = False,
    ) -> None:
        end_ns = monotonic_ns() if t_ns is None else _time(self._record, t_ns)
        if not self._recorder or self not in self._recorder.open:
            self._release()
            return
        record = copy.copy(self._record)
        events = list(self._events)
        headers = self._headers
        record.gave_up = gave_up
        record.end_ns = end_ns
        record.cancelled = cancelled
        record.status = None if status is None else _status(status)
        record.error = None if error is None else as_text(error)
        record.finish_reason = None if finish_reason is None else as_text(finish_reason)
        try:
            record.usage = as_json(usage) if is_given(usage) else None
            record.response = None if response is None else as_json(response)
            record.times = events[::2]
            record.parts = events[1::2]
            record.folded = self._received()
            if type(sum(record.times)) is not int:
                record.times = list(map(int, record.times))
            encoded, weight = record_bytes.encode(record)
            if len(encoded) > MAX_BYTES:
                raise too_large(len(encoded), MAX_BYTES, "bytes")
        except Exception as failure:
            record.problem = as_text(f"it could not be recorded ({describe(failure)})")
            record.times = []
            record.parts = record.folded = None
            record.response = None
            # The body stays if it can, to tell what the error must not repeat.
            record.request = record.request if len(record.request or b"") < MAX_BYTES // 2 else None
            encoded, weight = record_bytes.encode(record)
        failed = not cancelled and (record.error is not None or (record.status or 0) >= 400)
        size = len(encoded) + len(self._settings or b"") + _HEADER_BYTES * len(headers)
        self._recorder.add(self, Entry(encoded, weight, failed, cancelled, headers, self._settings, size))
        self._release()

    def _release(self) -> None:
        self._record.request = None
        self._events = _ENDED
        self._close()
        self._headers = []


def begin(
    recorder: Recorder | None,
    body: Any,
    id: object = None,
    tags: Mapping[str, Any] | None = None,
    scheduled_ns: int | None = None,
    t_ns: int | None = None,
) -> Request:
    record = Record(id=None if id is None else as_text(id))
    request = Request(recorder, record, t_ns is not None)
    try:
        record.tags = as_tags(tags) if tags else {}
    except Exception as error:
        record.problem = as_text(f"its tags are not a mapping ({describe(error)})")
    if scheduled_ns is not None:
        record.scheduled_ns = _time(record, scheduled_ns)
    try:
        record.request = body_json(body)
        request._settings = beside_messages(body)
    except Exception as error:
        record.problem = as_text(f"the request's body is not JSON ({describe(error)})")
    # Taken last, so that copying a long prompt is no part of its TTFT.
    record.start_ns = monotonic_ns() if t_ns is None else _time(record, t_ns)
    if recorder:
        recorder.start(request, request._abandon)
    return request


def _time(record: Record, given: Any) -> int:
    """Return the present in place of what is no time, and say so in the record."""
    with suppress(TypeError, ValueError, OverflowError):
        if abs(int(given)) < TIME_LIMIT:
            return int(given)
    record.problem = f"{as_text(given)[:40]!r} is not a time in nanoseconds"
    return monotonic_ns()


def _status(given: Any) -> int | None:
    """Clients report a request that got no reply as 0 or -1."""
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= int(given) < 1000:
            return int(given)
    return None
