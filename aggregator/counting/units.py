"""The one function that turns a unit into rows, and the tasks through which shards and cluster workers call it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from aggregator.counting.file_figures import Amended
from aggregator.counting.measure import NO_TOKENIZER, Counts, Measurement
from aggregator.counting.shared_prefixes import LONG, Resent
from aggregator.model.record import Record
from aggregator.model.row import Row
from aggregator.readers import records as lines
from aggregator.store import frames
from aggregator.store.journal import Unit
from aggregator.store.rows import RowFiles
from aggregator.store.table import TableBuilder
from shards import counter
from shards.counter import TokenCounter
from shards.errors import SetupError, describe
from shards.options import CountOptions
from shards.text import mend

# Texts are encoded while they are still in the CPU's cache.
_BATCH_BYTES = 1 << 17


class Job(msgspec.Struct, frozen=True):
    """All that a worker needs to count a run's units."""

    tokenizer: str | None
    options: CountOptions
    digest: str | None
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
        self.asked, self.spared = self.asked + other.asked, self.spared + other.spared

    @property
    def hit_rate(self) -> float | None:
        return self.spared / self.asked if self.asked else None


class UnitCounter:
    def __init__(self, job: Job, loaded: TokenCounter | None = None) -> None:
        self.job = job
        self._counter = loaded or (counter.load(job.tokenizer, job.options) if job.tokenizer else None)
        self._resent = None if job.options.no_cache else Resent()
        if self._counter and self._counter.digest != job.digest:
            raise SetupError(
                f"{job.tokenizer} has changed: its digest is {self._counter.digest[:12]}, and the run's is "
                f"{(job.digest or '')[:12]}; name the run's tokenizer with -t, or count again with drain --recount"
            )

    def warm(self) -> None:
        """Compile the template and load what Arrow loads on first use, before any clock is running."""
        table = TableBuilder()
        table.add(Row(id="", status="ok"), [], [])
        table.build()
        if self._counter:
            self._counter.count([{"messages": [{"role": "user", "content": ""}]}])

    def run(self, piece: Piece, pause: Callable[[], None] | None = None) -> Any:
        """Store a whole unit's rows and return its CacheUse, or return a smaller piece's rows.

        `pause` is called between small steps of work.
        """
        cache = (self._counter and self._counter._cache) or CacheUse()
        asked, spared = cache.asked, cache.spared
        try:
            table = self.rows(piece, pause)
            if not piece.whole:
                return table
            land(self.job, piece.unit, table)
        except OSError as error:
            return Stalled(describe(error))
        return CacheUse(cache.asked - asked, cache.spared - spared)

    def rows(self, piece: Piece, pause: Callable[[], None] | None = None) -> pa.Table:
        table = TableBuilder()
        backend = self._counter.backend if self._counter else None
        batch: list[Any] = []
        waiting: list[Measurement | Amended | Row] = []
        size, definitions = 0, self.job.definitions
        for seq, length, record in records(piece, self._resent):
            row = Row(id=record.id or str(seq + 1), status="unreadable", writer=piece.unit.writer, seq=seq)
            row.backend, row.problem = backend, record.unreadable
            if piece.blame:
                record.problem = f"counting it failed again and again: {piece.blame}"
            try:
                if record.unreadable:
                    waiting.append(row)
                elif record.outline or definitions:
                    waiting.append(Amended(record, row, batch, definitions))
                else:
                    waiting.append(Measurement(record, row, batch))
            except Exception as error:
                row.status, row.problem = "unreadable", mend(f"request {row.id}: {describe(error)}")
                waiting.append(row)
            size += length
            if pause or size >= _BATCH_BYTES:
                if pause:
                    pause()
                self._finish(waiting, [] if piece.blame else batch, table)
                batch, waiting, size = [], [], 0
                if pause:
                    pause()
        self._finish(waiting, [] if piece.blame else batch, table)
        return table.build(pause)

    def _finish(self, waiting: list[Measurement | Amended | Row], batch: list[Any], table: TableBuilder) -> None:
        counts: Counts = self._counter.count(batch) if self._counter else [NO_TOKENIZER] * len(batch)
        for item in waiting:
            if isinstance(item, Row):
                table.add(item, [], [])
            else:
                item.finish(counts)
                table.add(item.row, item.times, item.sizes)


def records(piece: Piece, resent: Resent | None = None) -> Iterator[tuple[int, int, Record]]:
    """Yield each record with its number and its size in bytes."""
    unit = piece.unit
    with open(unit.path, "rb", buffering=0) as file:
        descriptor = file.fileno()
        each = (
            lines.split(descriptor, unit)
            if unit.lines
            else frames.split(descriptor, unit.offset, unit.length, unit.count)
        )
        for seq, encoded in enumerate(islice(each, piece.start, piece.stop), unit.first + piece.start):
            record: Record | None
            size = len(encoded)
            if piece.unread:
                record = Record(unreadable=f"record {seq + 1}: reading it failed again and again: {piece.blame}")
            elif not unit.lines:
                record = frames.decode(encoded, seq, descriptor)
                size = max(size, len(record.request) if type(record.request) is bytes else 0)
                if resent:
                    resent.decode_body(record)
            elif resent and size >= LONG:
                record = resent.decode(encoded, partial(lines.decode, seq=seq))
            else:
                record = lines.decode(encoded, seq)
            if record is not None:
                yield seq, size, record


def land(job: Job, unit: Unit, table: pa.Table) -> None:
    RowFiles(Path(job.rows) / unit.writer).put(unit.first, unit.stop, table, sync=not job.keep_text)


def run(state: UnitCounter, piece: Piece) -> Any:
    return state.run(piece)
