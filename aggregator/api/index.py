"""Find a request's row by its id."""

import bisect

import pyarrow as pa

from aggregator.figures.given_up import open_members
from aggregator.model.codes import Code
from aggregator.model.record import as_text
from aggregator.model.row import Row
from aggregator.store.columns import Ints
from aggregator.store.ledger import Ledger, Part
from aggregator.store.union import AS_UNFINISHED, Tail, members
from shards import unpatched

_SMALL_TABLES = 32
_SMALL_ROWS = 1024


class Index:
    """Holds the rows in memory from the first `refresh` on, without their chunks."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self.reset()

    def reset(self) -> None:
        self._ledgers = [Ledger(part) for part in self._parts]
        self._tail = Tail(list(Row.__struct_fields__))
        self._tables: list[pa.Table] = []
        self._starts: list[int] = []  # the number of each table's first row
        self._latest: dict[str, tuple[int, int]] = {}  # each id's last end, and that row's number
        self.size = self._judged = 0
        self._cut: dict[str, Ints] = {}  # as of that size
        self._lock = unpatched.original("_thread", "allocate_lock")()

    def refresh(self) -> None:
        with self._lock:
            for ledger in self._ledgers:
                ledger.refresh()
            for table in self._tail.new(members(self._ledgers)):
                self._add(table)

    def _add(self, table: pa.Table) -> None:
        columns = (table[name].to_pylist() for name in ("id", "status", "end_ns"))
        for number, (id, status, end) in enumerate(zip(*columns, strict=True), self.size):
            if status != "unreadable":
                self._latest[id] = max((end or 0, number), self._latest.get(id, (end or 0, 0)))
        self._tables.append(table)
        self._starts.append(self.size)
        self.size += len(table)
        if len(self._tables) >= _SMALL_TABLES and self.size - self._starts[-_SMALL_TABLES] < _SMALL_ROWS:
            self._tables[-_SMALL_TABLES:] = [pa.concat_tables(self._tables[-_SMALL_TABLES:]).combine_chunks()]
            del self._starts[1 - _SMALL_TABLES :]

    def find(self, id: object) -> Row:
        """Of requests that share an id, return the one that ended last."""
        with self._lock:
            found = self._latest.get(as_text(id))
            if not found:
                raise KeyError(f"no counted request has the id {id!r}")
            at = bisect.bisect_right(self._starts, found[1]) - 1
            [row] = self._tables[at].slice(found[1] - self._starts[at], 1).to_pylist(maps_as_pydicts="lossy")
            if row["error_code"] == Code.CLIENT_GAVE_UP and row["seq"] in self._cut_short().get(row["writer"], ()):
                row |= AS_UNFINISHED
        return Row(**row)

    def _cut_short(self) -> dict[str, Ints]:
        if self._judged != self.size:
            self._cut = {it.writer.name: it.cut_short for it in open_members(self._parts) if it.cut_short is not None}
            self._judged = self.size
        return self._cut
