"""The one function that turns a unit into rows, and the tasks through which shards and cluster workers call it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from operator import sub
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from aggregator.counting import server_check
from aggregator.counting.batch import Batch
from aggregator.counting.measure import Measurement
from aggregator.counting.shared_prefixes import LONG, SharedPrefixes
from aggregator.model.record import Record
from aggregator.model.row import Row
from aggregator.readers import records as lines
from aggregator.store import journal
from aggregator.store.journal import Unit
from aggregator.store.rows import RowFiles
from aggregator.store.table import TableBuilder
from aggregator.store.writers import Writer
from shards.counter import Recipe, TokenCounter
from shards.errors import describe
from shards.inputs import Marked, Request
from shards.options import SERVERS
from shards.text import mend

# Smaller batches cost up to a tenth more, since each step starts with cold caches. Larger ones gain little.
_BATCH_BYTES = 2 << 20
_RECORD_BYTES = 1024
# What a worker loads, and what it runs on each piece.
SETUP = f"{__name__}:UnitCounter"
TASK = f"{__name__}:UnitCounter.run"


class Job(msgspec.Struct, frozen=True):
    """All that a worker needs to count a run's units."""

    tokenizer: Recipe | None
    rows: str
    keep_text: bool
    definitions: tuple[str, ...] = ()  # those whose own counts the rows get too


class Piece(msgspec.Struct):
    """A unit, or some of its records while a drain looks for the one that kills shards."""

    unit: Unit
    start: int
    stop: int
    blame: str | None = None  # mark these records with this cause, and do not count them
    unread: bool = False  # do not even parse them

    @property
    def whole(self) -> bool:
        return self.stop - self.start == self.unit.count


class Stalled(msgspec.Struct):
    """The disk, not the unit, is at fault."""

    reason: str


class CacheUse(msgspec.Struct):
    """The characters that were counted, and how many of them the prefix cache spared the engine."""

    asked: int = 0
    spared: int = 0

    def add(self, other: CacheUse) -> None:
        self.asked += other.asked
        self.spared += other.spared

    @property
    def hit_rate(self) -> float | None:
        return self.spared / self.asked if self.asked else None


class UnitCounter:
    def __init__(self, job: Job, loaded: TokenCounter | None = None) -> None:
        self.job = job
        self.tokenizer = loaded or (job.tokenizer.load() if job.tokenizer else None)
        self._prefixes = None if job.tokenizer and job.tokenizer.options["no_cache"] else SharedPrefixes()

    def warm(self) -> None:
        """Compile the template and load what Arrow loads on first use, before any clock is running."""
        table = TableBuilder()
        table.add(Row(id="", status="ok"))
        table.build()
        if self.tokenizer:
            self.tokenizer.count([Request({"messages": [{"role": "user", "content": ""}]}, name) for name in SERVERS])
            self.tokenizer.count([Marked(Request({"prompt": [0]}))])  # which loads the prints of ids

    def run(self, piece: Piece, pause: Callable[[], None] | None = None) -> Any:
        """Store a whole unit's rows and return its CacheUse, or return a smaller piece's rows.

        `pause` is called between small steps of work.
        """
        before = self._cache_use()
        try:
            table = self.rows(piece, pause)
            if not piece.whole:
                return table
            store_rows(self.job, piece.unit, table)
        except OSError as error:
            return Stalled(describe(error))
        return CacheUse(*map(sub, self._cache_use(), before))

    def _cache_use(self) -> tuple[int, int]:
        return self.tokenizer.cache_use() if self.tokenizer else (0, 0)

    def rows(self, piece: Piece, pause: Callable[[], None] | None = None) -> pa.Table:
        table = TableBuilder()
        unexplained: set[object] = set()
        for found in _batches(records(piece, self._prefixes), 0 if pause else _BATCH_BYTES):
            batch = Batch()
            waiting = deque(self._begin(piece, seq, record, batch) for seq, record in found)
            found.clear()
            if pause:
                pause()
            if self.tokenizer and not piece.blame:
                batch.count_with(self.tokenizer)
            batch.clear()
            while waiting:  # each is let go while it is still in the CPU's cache
                self._finish(waiting.popleft(), table, unexplained)
            if pause:
                pause()
        return table.build(pause)

    def _finish(self, item: Measurement | Row, table: TableBuilder, unexplained: set[object]) -> None:
        if isinstance(item, Row):
            table.add(item)
            return
        if item.reply.foreign and not self.job.keep_text:
            item.reply.foreign = "(not kept)"
        item.finish()
        if self.tokenizer:
            server_check.check(item, self.tokenizer, unexplained)
        table.add(item.row, item.times, item.sizes, item.hashes(self.tokenizer))

    def _begin(self, piece: Piece, seq: int, record: Record, batch: Batch) -> Measurement | Row:
        row = Row(
            id=record.id or str(seq + 1),
            status="unreadable",
            problem=record.unreadable,
            file_summary=record.summary,
            backend=self.tokenizer.backend if self.tokenizer else None,
            writer=piece.unit.writer,
            seq=seq,
        )
        if piece.blame:
            record.problem = f"counting it failed again and again: {piece.blame}"
        try:
            return row if record.unreadable else Measurement(record, row, batch, self.job.definitions)
        except (OSError, MemoryError):  # no fault of the record's
            raise
        except Exception as error:
            row.problem = mend(f"request {row.id}: {describe(error)}")
            return row


def _batches(found: Iterator[tuple[int, int, Record]], size: int) -> Iterator[list[tuple[int, Record]]]:
    """Each step runs over a whole batch before the next starts, which keeps its code in the CPU's cache."""
    batch = []
    left = size
    for seq, length, record in found:
        batch.append((seq, record))
        left -= length
        if left <= 0:
            yield batch
            batch = []
            left = size
    if batch:
        yield batch


def records(piece: Piece, prefixes: SharedPrefixes | None = None) -> Iterator[tuple[int, int, Record]]:
    """Yield each record with its number and about its size in bytes."""
    unit = piece.unit
    with open(unit.path, "rb", buffering=0) as file:
        descriptor = file.fileno()
        each, decode = (lines.split(descriptor, unit), None) if unit.lines else journal.records(unit, descriptor)
        for seq, encoded in enumerate(islice(each, piece.start, piece.stop), unit.first + piece.start):
            record: Record | None
            size = len(encoded) if unit.lines else _RECORD_BYTES
            if piece.unread:
                record = Record(unreadable=f"record {seq + 1}: reading it failed again and again: {piece.blame}")
            elif decode:
                record = decode(encoded, seq, descriptor)
                size += len(record.request) if type(record.request) is bytes else 0
                size += len(record.folded.frames) if record.folded else 64 * len(record.times)
                if prefixes:
                    prefixes.decode_body(record)
            elif prefixes and size >= LONG:
                record = prefixes.decode(encoded, partial(lines.decode, seq=seq))
            else:
                record = lines.decode(encoded, seq)
            if record is not None:
                yield seq, size, record


def store_rows(job: Job, unit: Unit, table: pa.Table) -> None:
    RowFiles(Path(job.rows) / unit.writer).put(unit.first, unit.stop, table, sync=not job.keep_text)


def record_at(writer: Path, seq: int) -> Record | None:
    """Read one record of the writer with this folder, if its journal still has it."""
    for unit in Writer(writer).refresh():
        if unit.first <= seq < unit.stop:
            place = seq - unit.first
            for _, _, record in records(Piece(unit, place, place + 1)):
                return record
    return None
