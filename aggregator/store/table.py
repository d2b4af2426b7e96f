"""Rows as Arrow columns."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from typing import get_args

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple

from aggregator.model.codes import Code
from aggregator.model.row import Hashes, Row

_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), dict[str, str]: pa.map_(pa.string(), pa.string())}
_FIELDS = [
    pa.field(field.name, _TYPES.get(field.type) or _TYPES[get_args(field.type)[0]])
    for field in msgspec.structs.fields(Row)
    if field.name != "source"
]
# Each output chunk's time and byte length.
CHUNK_COLUMNS = ("chunk_ns", "chunk_bytes")
_CHUNKS = [pa.field(name, pa.list_(pa.int64())) for name in CHUNK_COLUMNS]
HASHES = pa.schema(zip(Hashes.__struct_fields__, (pa.binary(), pa.uint64(), pa.uint64(), pa.binary()), strict=True))
SCHEMA = pa.schema([*_FIELDS, *HASHES, *_CHUNKS])
AS_READ = pa.schema([*_FIELDS, *_CHUNKS, ("source", pa.string()), ("clock_offset_ns", pa.int64())])
WITH_HASHES = pa.schema([*HASHES, *AS_READ])
_NO_HASHES = Hashes()


def absent_column(rows: pa.Table, name: str) -> pa.Array:
    """Stand in for a column that was added after these rows were stored."""
    if name == "error_code" and "error" in rows.column_names:  # the first release marked this one by its sentence
        return pc.if_else(pc.equal(rows["error"], Code.STREAM_CUT.message), Code.STREAM_CUT, None)
    return pa.nulls(len(rows), SCHEMA.field(name).type)


def _numbers(values: array[int], kind: pa.DataType) -> pa.Array:
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


class TableBuilder:
    def __init__(self) -> None:
        self._rows: list[tuple[object, ...]] = []
        self._offsets = array("i", [0])
        self._times = array("q")
        self._sizes = array("q")

    def add(self, row: Row, times: Iterable[int] = (), sizes: Iterable[int] = (), hashes: Hashes = _NO_HASHES) -> None:
        self._rows.append(astuple(row)[: len(_FIELDS)] + astuple(hashes))
        self._times.extend(times)
        self._sizes.extend(sizes)
        self._offsets.append(len(self._times))

    def build(self, pause: Callable[[], None] | None = None) -> pa.Table:
        if not self._rows:
            return SCHEMA.empty_table()
        columns = []
        for field, values in zip(SCHEMA, zip(*self._rows, strict=True), strict=False):
            columns.append(pa.array(values, field.type, from_pandas=False))
            if pause:
                pause()
        offsets = _numbers(self._offsets, pa.int32())
        columns += [pa.ListArray.from_arrays(offsets, _numbers(v, pa.int64())) for v in (self._times, self._sizes)]
        return pa.Table.from_arrays(columns, schema=SCHEMA)
