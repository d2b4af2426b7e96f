"""Read a union's rows, under one definition, into the few columns that a report needs.

Rows pass in batches, and their chunks are never all in memory, so a million requests take about 200 MB.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aggregator.definitions import DEFINITIONS, SERVER_COUNTS
from aggregator.row import Row
from aggregator.settings import Settings
from aggregator.store import sql
from aggregator.store.table import AS_READ, CHUNK_COLUMNS
from aggregator.store.union import WALL_NS, Member

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_BATCH_ROWS = 1 << 15
_READ = [*Row.__struct_fields__, "clock_offset_ns"]
# A runner that passes wall-clock times needs no anchor.
_SHIFT = f"if(start_ns < {WALL_NS}, clock_offset_ns, 0)"
# What a frame keeps of each row, by name. Times are on the union's axis.
COLUMNS = {
    **{name: name for name in ("n", "id", "source", "status", "problem", "chunks")},
    **{name: name for name in ("isl", "osl", "ttft_ms", "tpot_ms", "e2e_ms")},
    "start_ns": f"start_ns + {_SHIFT}",
    "end_ns": f"end_ns + {_SHIFT}",
}


def numbers(table: pa.Table, name: str) -> Floats:
    """Return a column with NaN for null. Not for times, which need all 64 bits."""
    values: Floats = table[name].cast(pa.float64(), safe=False).to_numpy()
    return values


def equals(table: pa.Table, name: str, value: object) -> Mask:
    mask: Mask = pc.fill_null(pc.equal(table[name], value), False).to_numpy()
    return mask


class Chunks(msgspec.Struct):
    """The output chunks of some requests, flat."""

    request: Ints  # its index in the frame's table
    time_ns: Ints  # on the request's own clock
    size: Ints


class Frame:
    """`table` has a row for each request, with COLUMNS; `n` is its place among the union's rows."""

    def __init__(self, members: list[Member], settings: Settings) -> None:
        self.members, self.settings = members, settings
        self.definition = DEFINITIONS[settings.definition]
        rows = _replaced("batch", SERVER_COUNTS if settings.counts == "server" else {})
        rows = _replaced(rows, self.definition.columns)
        kept = ", ".join(f'{value} as "{name}"' for name, value in COLUMNS.items())
        tables, unreadable = [], []
        self.backends: set[str] = set()
        with sql.connect(threads=1) as connection:
            for batch in self._batches():
                self.backends.update(pc.unique(batch["backend"]).drop_null().to_pylist())
                bad = equals(batch, "status", "unreadable")
                unreadable.append(batch.select(["source", "problem"]).filter(bad))
                connection.register("batch", batch.filter(~bad) if bad.any() else batch)
                tables.append(connection.sql(f"select {kept} from {rows}").to_arrow_table())
        self.table: pa.Table = pa.concat_tables(tables)
        self.unreadable: pa.Table = pa.concat_tables(unreadable)

    def _batches(self) -> Iterator[pa.Table]:
        """Yield at least one, so that an empty run has columns too."""
        held: list[pa.Table] = []
        start = stop = 0
        for member in self.members:
            for table in member.tables(_READ):
                if stop - start >= _BATCH_ROWS:
                    yield pa.concat_tables(held).append_column("n", [np.arange(start, stop)])
                    held, start = [], stop
                held.append(table)
                stop += len(table)
        yield pa.concat_tables(held or [AS_READ.empty_table()]).append_column("n", [np.arange(start, stop)])

    def chunks(self) -> Iterator[Chunks]:
        """Yield the chunks of the table's requests, a file at a time, in order."""
        places, start = self.table["n"].to_numpy(), 0
        for member in self.members:
            for table in member.tables(list(CHUNK_COLUMNS)):
                low, high = places.searchsorted([start, start + len(table)])
                kept = table if high - low == len(table) else table.take(places[low:high] - start)
                start += len(table)
                times, sizes = (pc.list_flatten(kept[name]).to_numpy() for name in CHUNK_COLUMNS)
                lengths = pc.list_value_length(kept[CHUNK_COLUMNS[0]]).to_numpy()
                yield Chunks(np.repeat(np.arange(low, high), lengths), times, sizes)


def _replaced(rows: str, columns: Mapping[str, str]) -> str:
    changes = ", ".join(f"{value} as {name}" for name, value in columns.items())
    return f"(select * replace ({changes}) from {rows})" if columns else rows
