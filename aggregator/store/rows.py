"""One writer's rows: Parquet files named for the record numbers that they cover.

A record may be in several files, since it may be counted twice, and small files are joined. The files are taken in
order, each from where the one before stopped, so each row is read once. A damaged file is as good as none.
"""

import bisect
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from aggregator.store import files, parquet
from aggregator.store.table import SCHEMA, absent_column
from shards.errors import BadRun, describe

_NAME = re.compile(r"(\d{12})-(\d{12})\.parquet")
_FULL_BYTES = 4 << 20  # a file that is joined to no other
QUERIES = "queries"  # one lock for the rows of all writers, so that a query needs one descriptor
_SMALL_FILES = 32
_READ_ROWS = 1 << 14

Span = tuple[int, int]


class RowFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sizes: dict[Span, int] = {}
        self._names: dict[str, Span] = {}
        self._damaged: set[tuple[str, int, int]] = set()
        self.pieces: dict[Span, Span] = {}
        self._spans: list[Span] = []  # its keys

    def path(self, span: Span) -> Path:
        return self.folder / f"{span[0]:012d}-{span[1]:012d}.parquet"

    def _prepare(self) -> None:
        if not (self.folder / "lock").exists():
            for folder in (self.folder.parent.parent, self.folder.parent, self.folder):  # but never the run itself
                folder.mkdir(exist_ok=True)
            (self.folder.parent / QUERIES).touch()
            (self.folder / "lock").touch()

    def put(self, first: int, stop: int, table: pa.Table, sync: bool) -> None:
        self._prepare()
        with files.replacing(self.path((first, stop)), sync) as scratch:
            scratch.write_bytes(parquet.encode(table))

    def claim(self, first: int) -> files.Lock | None:
        """Reserve a unit. Claims only save work: counting a unit twice does no harm."""
        self._prepare()
        return files.lock(self.folder / f".{first}.claim")

    def was_claimed(self, first: int) -> bool:
        """Only a process that dies leaves a claim's file behind."""
        return os.path.exists(self.folder / f".{first}.claim")

    def unclaim(self, first: int, claim: files.Lock) -> None:
        with suppress(OSError):
            if claim.held:  # and not merely inherited
                (self.folder / f".{first}.claim").unlink()
        claim.release()

    def _list(self) -> None:
        names = set(files.listing(self.folder))
        before = len(self._names)
        gone = self._names.keys() - names
        for name in gone:
            del self._sizes[self._names.pop(name)]
        try:
            for name in names - self._names.keys():
                match = _NAME.fullmatch(name)
                size = match and self._sound_size(name)
                if match and size:
                    self._names[name] = span = int(match[1]), int(match[2])
                    self._sizes[span] = size
        finally:
            if gone or len(self._names) != before:
                self.pieces = _pieces(self._sizes)
                self._spans = list(self.pieces)

    def _sound_size(self, name: str) -> int:
        path = self.folder / name
        with suppress(*files.ABSENT):
            stat = path.stat()
            identity = name, stat.st_ino, stat.st_mtime_ns
            data = b"" if identity in self._damaged else path.read_bytes()
            if data and parquet.is_sound(data):
                return parquet.weight(data)
            self._damaged.add(identity)
        return 0

    def spans(self) -> list[Span]:
        """Return the ranges that have rows, in order, one for each file. The list is the same one until they change."""
        with self.held():
            self._list()
        return self._spans

    def held(self) -> AbstractContextManager[object]:
        """Keep compaction from deleting files."""
        return files.reading(self.folder / "lock")

    def _read(self, span: Span, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield a file's rows, some at a time."""
        try:
            with pq.ParquetFile(self.path(span), pre_buffer=False, page_checksum_verification=True) as file:
                for batch in file.iter_batches(_READ_ROWS, columns=columns, use_threads=False):
                    table = pa.Table.from_batches([batch])
                    for name in set(columns or SCHEMA.names).difference(table.column_names):
                        table = table.append_column(name, absent_column(table, name))
                    yield table.select(columns) if columns else table
        except pa.ArrowInvalid as error:
            raise BadRun(f"cannot read {self.path(span)} ({describe(error)}); delete it and drain again") from None

    def _part(self, piece: Span, part: Span, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows of a part of a piece."""
        span = self.pieces[piece]
        if part == span:
            yield from self._read(span, columns)
            return
        for table, numbers in zip(self._read(span, columns), self._read(span, ["seq"]), strict=True):
            low, high = numbers["seq"].to_numpy().searchsorted(part)
            if low < high:
                yield table.slice(low, high - low)

    def tables(self, wanted: list[Span], columns: list[str]) -> Iterator[pa.Table]:
        """Yield the rows of these ranges in order, even if their files have been joined to others since."""
        with self.held():
            self._list()
            if gaps(wanted, self._spans):
                raise BadRun(f"rows in {self.folder} were deleted while they were read; try again")
            for piece, part in cut_at(self._spans, wanted):
                yield from self._part(piece, part, columns)

    def compact(self) -> bool:
        """Join small neighbours and, if nobody is reading, delete the files that others cover. Tell if work is left."""
        joining = self._to_join() and files.lock(self.folder / "join")
        if joining:
            with joining, self.held():
                self._list()
                while run := self._to_join():
                    tables = [table for piece in run for table in self._part(piece, piece)]
                    table = pa.concat_tables(tables or [SCHEMA.empty_table()], promote_options="default")
                    self.put(run[0][0], run[-1][1], table, sync=True)
                    self._list()
                    if run == self._to_join():
                        break
        spare = self._sizes.keys() - self.pieces.values()
        if not spare:
            return False
        with ExitStack() as stack:
            for path in (self.folder.parent / QUERIES, self.folder / "lock"):
                held = files.lock(path)
                if not held:
                    return True
                stack.enter_context(held)
            self._list()  # another drain may have deleted some, and kept others
            for span in spare - set(self.pieces.values()):
                self.path(span).unlink(missing_ok=True)
        return False

    def _to_join(self) -> list[Span]:
        return to_join((piece, self._sizes[span]) for piece, span in self.pieces.items())


def to_join(sizes: Iterable[tuple[Span, int]]) -> list[Span]:
    """Wait for many small neighbours. Leave out the first while it outweighs the rest, so that no row moves often."""
    run: list[tuple[Span, int]] = []
    for piece, size in sizes:
        if size >= _FULL_BYTES or (run and run[-1][0][1] != piece[0]):
            run = []
        if size < _FULL_BYTES:
            run.append((piece, size))
        if len(run) == _SMALL_FILES:
            totals = list(accumulate(size for _, size in run))
            at = next((at for at, total in enumerate(totals[:-2]) if run[at][1] <= totals[-1] - total), len(run) - 2)
            most = totals[at] - run[at][1] + 2 * _FULL_BYTES
            return [piece for (piece, _), total in zip(run[at:], totals[at:], strict=True) if total <= most]
    return []


def gaps(spans: list[Span], seen: list[Span]) -> list[Span]:
    """Return what of `spans` is not in `seen`, with neighbours joined. Both are in order."""
    left: list[Span] = []
    index = 0
    for first, stop in spans:
        while first < stop:
            while index < len(seen) and seen[index][1] <= first:
                index += 1
            skip = seen[index] if index < len(seen) else (stop, stop)
            if first < skip[0]:
                start = left.pop()[0] if left and left[-1][1] == first else first
                left.append((start, min(stop, skip[0])))
            first = skip[1]
    return left


def cut_at(spans: list[Span], wanted: list[Span]) -> Iterator[tuple[Span, Span]]:
    """Yield each span that has some of the wanted ranges, with the part of it that is wanted."""
    for first, stop in wanted:
        start = bisect.bisect_right(spans, first, key=lambda span: span[1])
        for span in spans[start : bisect.bisect_left(spans, (stop, 0))]:
            yield span, (max(first, span[0]), min(stop, span[1]))


def _pieces(spans: Iterable[Span]) -> dict[Span, Span]:
    """Return each range that is read, with its file's."""
    pieces = {}
    done = 0
    for first, stop in sorted(spans, key=lambda span: (span[0], -span[1])):
        if stop > done:
            pieces[max(first, done), stop], done = (first, stop), stop
    return pieces
