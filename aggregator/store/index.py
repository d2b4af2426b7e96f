"""Find a request's row by its id."""

import threading

import pyarrow as pa
import pyarrow.compute as pc

from aggregator.model.record import as_text
from aggregator.model.row import Row
from aggregator.store.ledger import Ledger, Part
from aggregator.store.union import Tail


class Index:
    """Holds the rows in memory from the first `get` on, without their chunks."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self.reset()

    def reset(self) -> None:
        self._ledgers = [Ledger(part) for part in self._parts]
        self._tail = Tail(list(Row.__struct_fields__))
        self._tables: list[pa.Table] = []
        self._lock = threading.Lock()

    def get(self, id: object) -> Row:
        """Of requests that share an id, return the one that ended last."""
        with self._lock:
            for ledger in self._ledgers:
                ledger.refresh()
            self._tables += self._tail.new(self._ledgers)
            if len(self._tables) > 64:
                self._tables = [pa.concat_tables(self._tables).combine_chunks()]
            found = [
                row
                for table in self._tables
                for at in pc.indices_nonzero(pc.equal(table["id"], as_text(id))).to_pylist()
                for row in table.slice(at, 1).to_pylist(maps_as_pydicts="lossy")
                if row["status"] != "unreadable"
            ]
        if not found:
            raise KeyError(f"no counted request has the id {id!r}")
        return Row(**max(reversed(found), key=lambda row: row["end_ns"] or 0))
