"""Columns of rows as NumPy arrays. Each call lets the live lane give up the GIL."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aggregator.model.record import elapsed_ms
from shards import gil

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# No monotonic clock has run for thirty years, so a time past this is a wall-clock time.
WALL_NS = 10**18


def _array(column: pa.ChunkedArray) -> NDArray[Any]:
    gil.share()
    return np.asarray(column.to_numpy())


def numbers(rows: pa.Table, name: str) -> Floats:
    """Return a column with NaN for null. Not for times, which need all 64 bits."""
    return _array(rows[name]).astype(np.float64, copy=False)


def whole(rows: pa.Table, name: str) -> Ints:
    """Return a column of integers with 0 for null."""
    return _array(pc.fill_null(rows[name], 0) if rows[name].null_count else rows[name])


def equals(rows: pa.Table, name: str, *texts: str) -> Mask:
    return _array(pc.is_in(rows[name], pa.array(texts, pa.string(), from_pandas=False)))


def is_ok(rows: pa.Table) -> Mask:
    return equals(rows, "status", "ok")


def present(rows: pa.Table, name: str) -> Mask:
    return _array(pc.is_valid(rows[name]))


def marked(rows: pa.Table, *codes: str) -> Mask:
    """Mark the rows that have any of these caveats."""
    if rows["caveats"].null_count == len(rows):
        return np.zeros(len(rows), bool)
    return _array(pc.fill_null(pc.match_substring_regex(rows["caveats"], rf"\b({'|'.join(codes)})\b"), False))


def tag_values(tags: pa.MapArray, name: str) -> pa.Array:
    """Return each row's value of a tag, or null. Arrow's `map_lookup` takes over a microsecond a row."""
    offsets = tags.offsets.to_numpy()
    keys = tags.keys[offsets[0] : offsets[-1]]
    found = np.flatnonzero(pc.equal(keys, name).to_numpy(zero_copy_only=False)) + offsets[0]
    places = np.full(len(tags), -1)
    places[offsets.searchsorted(found, "right") - 1] = found
    return tags.items.take(pa.array(places, mask=places < 0))


def between(rows: pa.Table, earlier: str, later: str) -> Floats:
    """Return the milliseconds from one time to another."""
    both = present(rows, earlier) & present(rows, later)
    return np.where(both, elapsed_ms(whole(rows, earlier), whole(rows, later)), np.nan)


def timed(rows: pa.Table) -> Mask:
    """Mark the requests that have a place in time."""
    return present(rows, "start_ns") & present(rows, "end_ns") & present(rows, "e2e_ms")


def as_column(values: Floats) -> pa.Array:
    gil.share()
    return pa.array(values, mask=np.isnan(values))


def replaced(rows: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    """Each new column, from NumPy or Arrow, takes the type of the old."""
    for name, values in columns.items():
        field = rows.field(name)
        column = as_column(values) if isinstance(values, np.ndarray) else values
        rows = rows.set_column(rows.schema.get_field_index(name), field, column.cast(field.type))
    return rows


def coded(column: pa.ChunkedArray) -> Ints:
    """Number a column's values from 1, with 0 for null."""
    return _array(pc.index_in(column, column.unique().drop_null()).fill_null(-1)).astype(np.int64) + 1


def among(rows: pa.Table, chosen: pa.Table) -> Mask:
    """Mark the rows that have the `writer` and the `seq` of one of `chosen`."""
    both = pa.concat_tables(table.select(["writer", "seq"]) for table in (rows, chosen))
    keys = coded(both["writer"]) << 40 | whole(both, "seq")
    return np.isin(*np.split(keys, [len(rows)]))


def shifts(rows: pa.Table) -> Ints:
    """Return what puts each row's times on the axis that all writers share. Wall-clock times need nothing."""
    return np.where(whole(rows, "start_ns") < WALL_NS, whole(rows, "clock_offset_ns"), 0)


def ordinals(keys: Ints, times: Ints) -> Ints:
    """Number the rows of each key from 1, in order of time."""
    order = np.lexsort((times, keys))
    found = np.empty(len(keys), np.int64)
    found[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order]) + 1
    return found


def compacted(rows: pa.Table, constants: dict[pa.Scalar, pa.ChunkedArray]) -> pa.Table:
    """Return the same table in less memory. Most columns repeat another, or have one value, such as null.

    `constants` keeps a column of each such value, for the next table.
    """
    columns: list[pa.ChunkedArray] = []
    for column in rows.columns:
        if len(rows) and column[1:].equals(column[:-1]):
            if len(constants.get(column[0], ())) < len(rows):
                constants[column[0]] = column
            column = constants[column[0]][: len(rows)]
        columns.append(next(filter(column.equals, columns), column))
    return pa.table(columns, schema=rows.schema)
