"""One writer's rows: Parquet files named for the record numbers that they cover.

A unit's rows land whole, and compaction joins only neighbours, so two files' ranges are either apart or nested.
Reading just the outermost gives each row once, however often a unit was counted.
"""

import bisect
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from aggregator.store import files
from aggregator.store.table import CHUNK_COLUMNS, SCHEMA, absent_column
from shards.errors import BadRun, describe

_NAME = re.compile(r"(\d+)-(\d+)\.parquet")
_SMALL_BYTES = 1 << 20
_SMALL_FILES = 32

Span = tuple[int, int]


class RowFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sizes: dict[Span, int] = {}
        self._names: dict[str, Span] = {}
        self._spans: list[Span] = []  # the outermost

    def path(self, span: Span) -> Path:
        return self.folder / f"{span[0]:012d}-{span[1]:012d}.parquet"

    def _prepare(self) -> None:
        if not (self.folder / "lock").exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "lock").touch()

    def put(self, first: int, stop: int, table: pa.Table, sync: bool) -> None:
        self._prepare()
        with files.replacing(self.path((first, stop)), sync) as scratch:
            pq.write_table(
                table,
                scratch,
                use_dictionary=False,
                column_encoding={f"{name}.list.element": "DELTA_BINARY_PACKED" for name in CHUNK_COLUMNS},
                write_statistics=False,
                store_schema=False,
                write_page_checksum=True,
            )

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
        names: set[str] = set()
        with suppress(FileNotFoundError):
            names = {name for name in os.listdir(self.folder) if name.endswith(".parquet")}
        if names == self._names.keys():
            return
        for name in self._names.keys() - names:
            del self._sizes[self._names.pop(name)]
        for name in names - self._names.keys():
            if (match := _NAME.fullmatch(name)) and (size := _whole_size(self.folder / name)):
                self._names[name] = span = int(match[1]), int(match[2])
                self._sizes[span] = size
        self._spans = _outermost(self._sizes)

    def spans(self) -> list[Span]:
        """Return the outermost ranges, in order."""
        with self.held():
            self._list()
        return self._spans

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep compaction from deleting files."""
        held = None
        with suppress(FileNotFoundError):
            held = files.lock(self.folder / "lock", shared=True, wait=True)
        try:
            yield
        finally:
            if held:
                held.release()

    def read(self, span: Span, columns: list[str] | None = None) -> pa.Table:
        try:
            with pq.ParquetFile(self.path(span), pre_buffer=False, page_checksum_verification=True) as file:
                table = file.read(columns, use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise BadRun(f"cannot read {self.path(span)} ({describe(error)}); delete it and drain again") from None
        for name in set(columns or SCHEMA.names).difference(table.column_names):
            table = table.append_column(name, absent_column(table, name))
        return table.select(columns) if columns else table

    def tables(self, wanted: list[Span], columns: list[str]) -> Iterator[pa.Table]:
        """Yield the rows of these ranges in order, even if their files have been joined to others since."""
        with self.held():
            self._list()
            stored = self._spans
            for first, stop in wanted:
                start = bisect.bisect_right(stored, first, key=lambda span: span[1])
                for span in stored[start : bisect.bisect_left(stored, (stop, 0))]:
                    table = self.read(span, columns)
                    if span[0] < first or stop < span[1]:
                        low, high = self.read(span, ["seq"])["seq"].to_numpy().searchsorted([first, stop])
                        table = table.slice(low, high - low)
                    yield table

    def compact(self) -> None:
        """Join runs of small neighbours and, if nobody is reading, delete the files that others cover."""
        # One process at a time, or two joins might overlap without nesting.
        if self._small_runs() and (joining := files.lock(self.folder / "join")):
            try:
                self._list()
                for run in self._small_runs():
                    table = pa.concat_tables(map(self.read, run), promote_options="default")
                    self.put(run[0][0], run[-1][1], table, sync=True)
                self._list()
            finally:
                joining.release()
        if len(self._sizes) > len(self._spans) and (held := files.lock(self.folder / "lock")):
            try:
                for span in self._sizes.keys() - self._spans:
                    self.path(span).unlink(missing_ok=True)
            finally:
                held.release()

    def _small_runs(self) -> list[list[Span]]:
        runs: list[list[Span]] = [[]]
        for span in self._spans:
            run, size = runs[-1], self._sizes[span]
            # A larger file may lead a run but not follow in one, so that no row is rewritten very often.
            if run and run[-1][1] == span[0] and len(run) < _SMALL_FILES and size < _SMALL_BYTES // 8:
                run.append(span)
            else:
                runs.append([span] if size < _SMALL_BYTES else [])
        return [run for run in runs if len(run) == _SMALL_FILES]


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


def _outermost(sizes: dict[Span, int]) -> list[Span]:
    kept: list[Span] = []
    for span in sorted(sizes, key=lambda span: (span[0], -span[1])):
        if not kept or span[0] >= kept[-1][1]:
            kept.append(span)
    return kept


def _whole_size(path: Path) -> int:
    """Return 0 for a file that a power cut left unfinished, so that its unit is counted again."""
    try:
        with path.open("rb", buffering=0) as file:
            size = file.seek(-4, os.SEEK_END) + 4
            return size if file.read() == b"PAR1" else 0
    except OSError:
        return 0
