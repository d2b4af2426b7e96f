"""Hand ended requests to the journal.

    runner's threads ── add ──▶ queue (bounded) ──▶ journal thread ──▶ segment files

Only the journal thread looks for credentials, or touches the disk. What the queue or the disk cannot take is
dropped and tallied.
"""

import errno
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from aggregator.live import threads
from aggregator.live.strays import Strays
from aggregator.model.record import Record
from aggregator.store import journal, record_bytes, roster
from aggregator.store.appender import Appender
from aggregator.store.credentials import Headers
from shards import gil, unpatched
from shards.errors import describe

log = logging.getLogger("tokenlane")

# Well inside the one second after which an ended request must survive a kill.
_SEAL_S = 0.2
# Over two seconds of traffic at 100 MB a second.
QUEUE_BYTES = 256 << 20
# How long closing waits for a journal that gets nowhere.
PATIENCE_S = 30.0
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # the runner has used these up, and will free some
# The journal thread gives up the GIL this often, but only at the start of each round. A runner that never rests would
# hand it back just every 5 ms, and the queue would fill.
_SLICE_S = 0.0002
_POLITE_S = 0.05


class Entry(msgspec.Struct, gc=False):
    """An ended request, with its credentials still in it."""

    encoded: bytes
    weight: int
    failed: bool
    unfinished: bool
    headers: Headers
    settings: bytes | None  # see `beside_messages`
    size: int  # about the bytes that it holds


class Recorder:
    def __init__(
        self,
        run: Path,
        keep_text: bool,
        durable: bool,
        session: roster.Session,
        strays: Strays | None = None,
        missed: int | None = None,
    ) -> None:
        """Raises OSError. A forked child gives how many requests it has `missed`, and waits for descriptors."""
        self.name = uuid.uuid4().hex
        self.open: dict[object, Callable[[], None]] = {}  # each with what ends it as unfinished
        self.ended = self._overflow = missed or 0
        self._refused = self._taken = self._handled = 0  # into the queue; written or refused
        self._run = run
        self._keep_text = keep_text
        self._durable = durable
        self._strays = strays
        self._is_child = missed is not None
        self._session = session
        self._appender: Appender | None = None
        try:
            self._opened()
        except OSError as error:
            if missed is None or error.errno not in _PASSING:
                self._session.leave()
                raise
        self._queue: deque[Entry] = deque()
        self._batch = journal.Batch()
        # Each has one thread that writes it, so the journal's thread never waits for the lock.
        self._taken_bytes = self._handled_bytes = 0
        self._weight = 0  # about what has come since the journal thread last woke
        # Reentrant, since a signal handler or a finalizer may end a request while another is being added.
        self._lock = unpatched.original("_thread", "RLock")()
        self._asleep = unpatched.original("_thread", "allocate_lock")()
        self._closing = self._closed = False
        self._slice_end = self._polite_until = 0.0
        self._thread = threads.Thread(self._write_on, "tokenlane-journal")

    def _opened(self) -> Appender:
        if not self._appender:
            appender = Appender(self._run / "writers", self._session.join(), not self._keep_text)
            appender.publish(self.name)
            self._appender = appender
        return self._appender

    @property
    def dropped(self) -> int:
        return self._overflow + self._refused + (self._strays.total() if self._strays and not self._is_child else 0)

    @property
    def queued(self) -> int:
        """Count the ended requests that are on their way to the disk."""
        return max(0, self._taken - self._handled)

    @property
    def written(self) -> int:
        return self._appender.written if self._appender else 0

    def start(self, request: object, abandon: Callable[[], None]) -> None:
        self.open[request] = abandon
        if self._closing:  # `close` may have listed the open requests already
            self.open.pop(request, None)
            raise RuntimeError("the Aggregator is closed")

    def disown(self) -> None:
        """In a forked child: the parent's requests are the parent's to write."""
        self.open.clear()
        self._queue.clear()

    def add(self, request: object, entry: Entry) -> None:
        size = entry.size
        with self._lock:
            # Python runs a signal handler only at a call or a loop, so none can find a request half added.
            if request not in self.open:
                return
            del self.open[request]
            self.ended += 1
            if self._closed or (self._queue and self._taken_bytes - self._handled_bytes + size > QUEUE_BYTES):
                self._overflow += 1
                return
            self._taken_bytes += size
            self._weight += entry.weight
            self._taken += 1
            self._queue += (entry,)
        if not self._appender and self._strays:
            self._strays.set(self.ended)
        if self._weight >= journal.UNIT_BYTES or self._taken - self._handled >= journal.UNIT_RECORDS:
            self._wake()
        if self._taken_bytes - self._handled_bytes > QUEUE_BYTES // 8:
            gil.give_way()  # or a runner that never rests would outrun the journal thread, and requests be dropped

    def _wake(self) -> None:
        if self._asleep.locked():
            with suppress(RuntimeError):  # another thread has just done so
                self._asleep.release()

    def flush(self, timeout: float = float("inf")) -> bool:
        """Wait for the journal thread to write every request that has ended. Tell whether it did so in time."""
        taken = self._taken
        deadline = time.monotonic() + timeout
        self._wake()
        while self._handled < taken and self._thread.alive and time.monotonic() < deadline:
            unpatched.sleep(0.0005)
        return self._handled >= taken

    def _give_way(self) -> None:
        if self._slice_end < time.monotonic() < self._polite_until:
            gil.give_way()
            self._slice_end = time.monotonic() + _SLICE_S

    def _write_on(self) -> None:
        gil.pause.set(self._give_way)
        while not self._closed:
            self._asleep.acquire(timeout=_SEAL_S)
            self._write_queue(True)
        deadline = time.monotonic() + PATIENCE_S / 3
        while not self._write_queue(time.monotonic() < deadline):
            unpatched.sleep(0.05)
        try:
            self._opened().close(self._durable)
        except OSError as error:
            log.warning("the journal cannot be closed (%s); the run will be reported as incomplete", describe(error))
        self._session.leave()

    def _write_queue(self, patient: bool) -> bool:
        """Tell whether all that was waiting has been dealt with."""
        self._weight = 0
        wanted = self._taken
        now = time.monotonic()
        self._slice_end = now + _SLICE_S
        self._polite_until = now + _POLITE_S
        while self._handled < wanted and (self._queue or self._batch.records):
            while self._queue and not self._batch.full:
                self._take(self._queue.popleft())
            if not self._write_batch(patient):
                unpatched.sleep(0.05)
                return False
        with suppress(OSError):
            self._opened().dropped = self.dropped
            self._opened().save()
            if self._strays and self._is_child:
                self._strays.set(0)
        return True

    def _take(self, entry: Entry) -> None:
        try:
            encoded, weight = record_bytes.cleaned(
                entry.encoded, entry.weight, entry.failed, entry.headers, entry.settings
            )
        except Exception as error:
            encoded, weight = record_bytes.encode(Record(unreadable=f"a request cannot be stored ({describe(error)})"))
        self._batch.add(encoded, weight, entry.failed, entry.unfinished)
        self._handled_bytes += entry.size - len(encoded)
        self._give_way()

    def _write_batch(self, patient: bool) -> bool:
        batch = self._batch
        try:
            self._opened().append(batch)
        except Exception as error:
            if patient and isinstance(error, OSError) and error.errno in _PASSING:
                return False
            if not self._refused:
                log.warning("the journal cannot be written (%s); requests are being dropped", describe(error))
            self._refused += len(batch.records)
        self._batch = journal.Batch()
        self._handled_bytes += sum(map(len, batch.records))
        self._handled += len(batch.records)
        return True

    def close(self) -> None:
        """It may be called again, even by a signal handler in the middle of a call."""
        self._closing = True
        for abandon in list(self.open.values()):
            abandon()
        with self._lock:
            self._closed = True
        self._wake()
        handled = self._handled
        while not self._thread.wait(PATIENCE_S):
            if handled == self._handled:
                log.warning("the disk has not answered for %d s; the run will be reported as incomplete", PATIENCE_S)
                return
            handled = self._handled
