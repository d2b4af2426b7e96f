"""One writer's rows: Parquet files named for the record numbers that they cover.

A record may be in several files, since it may be counted twice, and small files are joined. The files are taken in
order, each from where the one before stopped, so each row is read once. A damaged file is as good as none.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from fcntl import LOCK_NB
from functools import partial
from itertools import accumulate, product
from pathlib import Path
from typing import NamedTuple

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
_at_once = partial(files.wait_for, flags=LOCK_NB)

Span = tuple[int, int]


class File(NamedTuple):
    span: Span
    size: int  # its weight


class RowFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, File | None] = {}  # by name, with None for all but sound files of rows
        self._damaged: set[tuple[str, int, int]] = set()
        self._pieces: dict[Span, File] = {}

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
        found = {name: self._files.get(name) or self._sound(name) for name in files.listing(self.folder)}
        if found != self._files:
            self._files = found
            self._pieces = _as_read(filter(None, found.values()))

    def _sound(self, name: str) -> File | None:
        if match := _NAME.fullmatch(name):
            with suppress(*files.ABSENT):
                path = self.folder / name
                stat = path.stat()
                identity = name, stat.st_ino, stat.st_mtime_ns
                data = b"" if identity in self._damaged else path.read_bytes()
                if data and parquet.is_sound(data):
                    return File((int(match[1]), int(match[2])), parquet.weight(data))
                self._damaged.add(identity)
        return None

    def spans(self) -> dict[Span, File]:
        """Return the ranges that have rows, in order, each with its file."""
        with self.held():
            self._list()
        return self._pieces

    def held(self) -> AbstractContextManager[object]:
        """Keep compaction from deleting files."""
        return files.reading(self.folder / "lock")

    def _read(self, span: Span, columns: list[str] | None) -> Iterator[pa.Table]:
        """Yield a file's rows, some at a time."""
        try:
            with pq.ParquetFile(self.path(span), pre_buffer=False, page_checksum_verification=True) as file:
                for batch in file.iter_batches(_READ_ROWS, columns=columns, use_threads=False):
                    table = pa.Table.from_batches([batch])
                    for name in set(columns or SCHEMA.names).difference(table.column_names):
                        table = table.append_column(name, absent_column(table, name))
                    yield table
        except pa.ArrowInvalid as error:
            raise BadRun(f"cannot read {self.path(span)} ({describe(error)}); delete it and drain again") from None

    def _part(self, span: Span, part: Span, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows of a part of a file."""
        if part == span:
            yield from self._read(span, columns)
            return
        for table, numbers in zip(self._read(span, columns), self._read(span, ["seq"]), strict=True):
            low, high = numbers["seq"].to_numpy().searchsorted(part)
            if low < high:
                yield table.slice(low, high - low)

    def tables(self, wanted: Collection[Span], columns: list[str]) -> Iterator[pa.Table]:
        """Yield the rows of these ranges in order, even if their files have been joined to others since."""
        with self.held():
            self._list()
            if gaps(wanted, list(self._pieces)):
                raise BadRun(f"rows in {self.folder} were deleted while they were read; try again")
            for (first, stop), ((low, high), file) in product(wanted, self._pieces.items()):
                if low < stop and first < high:
                    yield from self._part(file.span, (max(first, low), min(stop, high)), columns)

    def compact(self) -> None:
        """Join small neighbours and, if nobody is reading, delete the files that others cover."""
        with suppress(BlockingIOError):  # left for the next call
            if self._to_join():
                with _at_once(self.folder / "join"), self.held():
                    self._join()
            if self._covered():
                with _at_once(self.folder.parent / QUERIES), _at_once(self.folder / "lock"):
                    self._list()  # another drain may have deleted some, and kept others
                    for file in self._covered():
                        self.path(file.span).unlink(missing_ok=True)

    def _covered(self) -> set[File]:
        return set(filter(None, self._files.values())).difference(self._pieces.values())

    def _join(self) -> None:
        self._list()
        while run := self._to_join():
            tables = [table for piece in run for table in self._part(self._pieces[piece].span, piece)]
            table = pa.concat_tables(tables or [SCHEMA.empty_table()], promote_options="default")
            self.put(run[0][0], run[-1][1], table, sync=True)
            self._list()
            if run == self._to_join():
                break

    def _to_join(self) -> list[Span]:
        return to_join((piece, file.size) for piece, file in self._pieces.items())


def to_join(sizes: Iterable[tuple[Span, int]]) -> list[Span]:
    """Wait for many small neighbours. Leave out the first while it outweighs the rest, so that no row moves often."""
    run: list[Span] = []
    weights: list[int] = []
    for piece, size in sizes:
        if size >= _FULL_BYTES:
            continue
        if run and run[-1][1] != piece[0]:
            run = []
            weights = []
        run.append(piece)
        weights.append(size)
        if len(run) == _SMALL_FILES:
            while len(run) > 2 and weights[0] > sum(weights[1:]):
                del run[0], weights[0]
            return run[: bisect_right(list(accumulate(weights)), 2 * _FULL_BYTES)]
    return []


def gaps(spans: Iterable[Span], seen: list[Span]) -> list[Span]:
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


def _as_read(found: Iterable[File]) -> dict[Span, File]:
    pieces = {}
    done = 0
    for file in sorted(found, key=lambda file: (file.span[0], -file.span[1])):
        first, stop = file.span
        if stop > done:
            pieces[max(first, done), stop] = file
            done = stop
    return pieces
