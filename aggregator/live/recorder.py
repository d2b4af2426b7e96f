"""The runner's side: take a timestamp, keep the bytes, and hand ended requests to the journal.

    runner's threads ── Request._end ──▶ queue (bounded) ──▶ journal thread ──▶ segment files

Nothing here parses, counts or waits for the disk. What the queue or the disk cannot take is dropped and tallied.
"""

from __future__ import annotations

import copy
import logging
import threading
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic_ns
from types import TracebackType
from typing import Any, Self

from aggregator.live import process_hooks
from aggregator.model.record import Record, as_json, as_tags, as_text, body_json
from aggregator.store import frames, journal, writers
from shards.errors import describe
from shards.inputs import MAX_BYTES, too_large
from shards.text import ANY, dumps, loads

log = logging.getLogger("tokenlane")

# Well inside the one second after which an ended request must survive a kill.
_SEAL_S = 0.2
# Over two seconds of traffic at 100 MB a second.
QUEUE_BYTES = 256 << 20
_OK, _FAILED, _UNFINISHED = range(3)
_PLAIN = (str, type(None))


class Request:
    """One request in flight. Its methods may be called from any thread, and do nothing once it has ended.

    Each takes `t_ns`, which defaults to `time.monotonic_ns()`. As a context manager, it ends with its block.
    """

    __slots__ = ("_events", "_own_clock", "_record", "_recorder")

    def __init__(self, recorder: Recorder | None, record: Record, own_clock: bool) -> None:
        """Without a recorder, it is dropped."""
        self._recorder, self._record, self._own_clock = recorder, record, own_clock
        # Times and parts by turns. One `+=` adds both at once, and leaves no tuple for the collector.
        self._events: list[Any] = []

    def feed(self, data: bytes | bytearray | memoryview | str, t_ns: int | None = None) -> None:
        """Record raw bytes of the reply, cut anywhere."""
        if type(data) is not bytes:
            data = data.encode(errors="backslashreplace") if isinstance(data, str) else bytes(data or b"")
        self._events += (monotonic_ns() if t_ns is None else t_ns, data)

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
        self._end(t_ns, status, error=error or "failed")

    def cancel(self, t_ns: int | None = None) -> None:
        """End the request as unfinished. What it has received counts towards throughput."""
        self._end(t_ns, None, cancelled=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.finish()
        elif isinstance(error, Exception):
            self.fail(error)
        else:
            self.cancel()

    def _abandon(self) -> None:
        # On the runner's own clock, the present is unknown.
        last = self._events[-2] if self._events else self._record.start_ns
        self.cancel(last if self._own_clock else None)

    def _end(
        self,
        t_ns: int | None,
        status: int | None,
        usage: Any = None,
        finish_reason: object = None,
        response: Any = None,
        error: object = None,
        cancelled: bool = False,
    ) -> None:
        end_ns = monotonic_ns() if t_ns is None else int(t_ns)
        if not self._recorder or self not in self._recorder.open:
            return
        record, events = copy.copy(self._record), self._events[:]
        record.end_ns, record.cancelled = end_ns, cancelled
        try:
            record.error = None if error is None else as_text(error)
            record.status = None if status is None else int(status)
            record.finish_reason = None if finish_reason is None else as_text(finish_reason)
            record.usage = None if usage is None else as_json(usage)
            record.response = None if response is None else as_json(response)
            record.times, record.parts = events[::2], events[1::2]
            if type(sum(record.times)) is not int:
                record.times = list(map(int, record.times))
            encoded, weight = frames.encode(record)
            if len(encoded) > MAX_BYTES:
                raise too_large(len(encoded), MAX_BYTES, "bytes")
        except Exception as failure:
            record.problem = as_text(f"it could not be recorded ({describe(failure)})")
            record.request, record.times, record.parts, record.response = None, [], None, None
            record.status = record.status if record.status in range(1000) else None
            encoded, weight = frames.encode(record)
        failed = record.error is not None or (record.status or 0) >= 400
        self._recorder.add(self, encoded, weight, _UNFINISHED if cancelled else _FAILED if failed else _OK)
        self._record.request, self._events = None, []


def begin(
    recorder: Recorder | None,
    body: Any,
    id: object = None,
    tags: Mapping[str, Any] | None = None,
    scheduled_ns: int | None = None,
    t_ns: int | None = None,
) -> Request:
    record = Record(id=None if id is None else as_text(id), tags=as_tags(tags))
    if scheduled_ns is not None:
        record.scheduled_ns = int(scheduled_ns)
    try:
        record.request = body_json(body)
    except Exception as error:
        record.problem = as_text(f"the request's body is not JSON ({describe(error)})")
    # Taken last, so that copying a long prompt is no part of its TTFT.
    record.start_ns = monotonic_ns() if t_ns is None else int(t_ns)
    request = Request(recorder, record, t_ns is not None)
    if recorder:
        recorder.start(request)
    return request


class Recorder:
    def __init__(self, run: Path, keep_text: bool, durable: bool, missed: int = 0) -> None:
        """`missed` requests were dropped before there was a journal."""
        self.name = uuid.uuid4().hex
        self.open: set[Request] = set()
        self.ended, self._overflow, self._refused = missed, missed, 0
        self._taken = self._handled = 0  # into the queue; written or refused
        self._durable = durable
        self._appender = writers.Appender(run / "writers", writers.here(), not keep_text)
        self._appender.publish(self.name)
        self._queue: deque[tuple[bytes, int, int]] = deque()
        # Each has one thread that writes it, so the journal's thread never waits for the lock.
        self._taken_bytes = self._handled_bytes = self._taken_weight = self._handled_weight = 0
        # Reentrant, since a signal handler or a finalizer may end a request while another is being added.
        self._lock = threading.RLock()
        self._progress = threading.Condition()
        self._wake = threading.Event()
        self._closing = self._closed = False
        self._thread = process_hooks.start_thread("tokenlane-journal", self._write_on)

    @property
    def dropped(self) -> int:
        return self._overflow + self._refused

    @property
    def queued(self) -> int:
        """Count the ended requests that are on their way to the disk."""
        return max(0, self._taken - self._handled)

    @property
    def _queued_bytes(self) -> int:
        return self._taken_bytes - self._handled_bytes

    def start(self, request: Request) -> None:
        self.open.add(request)
        if self._closing:  # `close` may have listed the open requests already
            self.open.discard(request)
            raise RuntimeError("the Aggregator is closed")

    def disown(self) -> None:
        """In a forked child: the parent's requests are the parent's to write. Under gevent, its thread lives on."""
        self._closed = True
        self.open.clear()
        self._queue.clear()

    def add(self, request: Request, encoded: bytes, weight: int, outcome: int) -> None:
        with self._lock:
            if request not in self.open:
                return
            self.open.remove(request)
            self.ended += 1
            if self._closed or (self._queue and self._queued_bytes + len(encoded) > QUEUE_BYTES):
                self._overflow += 1
                return
            self._queue.append((encoded, weight, outcome))
            self._taken_weight += weight
            self._taken_bytes += len(encoded)
            self._taken += 1
        if not self._wake.is_set() and (
            self._taken_weight - self._handled_weight >= journal.UNIT_BYTES or len(self._queue) >= journal.UNIT_RECORDS
        ):
            self._wake.set()

    def _write_on(self) -> None:
        while not self._closed:
            self._wake.wait(_SEAL_S)
            self._wake.clear()
            self._write_queue()

    def flush(self, timeout: float | None = None) -> bool:
        """Wait for the journal thread to write every request that has ended. Tell whether it did so in time."""
        taken = self._taken
        self._wake.set()
        with self._progress:
            return self._progress.wait_for(lambda: self._handled >= taken, timeout)

    def _write_queue(self) -> None:
        left = len(self._queue)
        while left:
            left -= self._write_unit(min(left, journal.UNIT_RECORDS))
        self._save()

    def _write_unit(self, most: int) -> int:
        batch = journal.Batch()
        while len(batch.records) < most and not batch.full:
            encoded, weight, outcome = self._queue.popleft()
            batch.add(encoded, weight)
            batch.failed += outcome == _FAILED
            batch.unfinished += outcome == _UNFINISHED
        try:
            self._appender.append(batch)
        except (OSError, MemoryError) as error:
            if not self._refused:
                log.warning("the journal cannot be written (%s); requests are being dropped", describe(error))
            self._refused += len(batch.records)
        self._handled_bytes += sum(map(len, batch.records))
        self._handled_weight += batch.weight
        with self._progress:
            self._handled += len(batch.records)
            self._progress.notify_all()
        return len(batch.records)

    def _save(self) -> None:
        self._appender.dropped = self.dropped
        with suppress(OSError):
            self._appender.save()

    def close(self) -> None:
        self._closing = True
        for request in list(self.open):
            request._abandon()
        with self._lock:
            self._closed = True
        self._wake.set()
        self._thread.join()
        self._write_queue()
        try:
            self._appender.close(self._durable)
        except OSError as error:
            log.warning("the journal cannot be closed (%s); the run will be reported as incomplete", describe(error))
