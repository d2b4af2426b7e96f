"""SQL over rows. DuckDB sees Arrow data alone, so a query can read no file and change nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import duckdb
import pyarrow as pa

from aggregator.store.table import AS_READ
from aggregator.store.union import Member
from shards.errors import SetupError

_READING = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN)
_VIEWS = """
create view requests as from rows where status != 'unreadable';
create view problems as select source, if(status = 'unreadable', null, id) as id, status, problem
    from rows where problem is not null;
"""


@contextmanager
def connect(threads: int | None = None) -> Iterator[duckdb.DuckDBPyConnection]:
    """A mistake in the SQL raises SetupError."""
    config: dict[str, str | bool | int | float | list[str]] = {
        "enable_external_access": False,
        "python_enable_replacements": False,
        "temp_directory": "",
    }
    try:
        with duckdb.connect(config=config | ({"threads": threads} if threads else {})) as connection:
            connection.execute("set lock_configuration = true")
            yield connection
    except duckdb.Error as error:
        raise SetupError(f"the SQL failed: {' '.join(str(error).split('LINE 1')[0].split())}") from None


@contextmanager
def query(members: list[Member], sql: str, parameters: Sequence[str] = ()) -> Iterator[pa.RecordBatchReader]:
    from pyarrow import dataset, fs

    with ExitStack() as stack:
        paths, constants = [], []
        for member in members:
            rows = member.account.rows
            stack.enter_context(rows.held())
            constant = (dataset.field("source") == member.source) & (
                dataset.field("clock_offset_ns") == member.offset_ns
            )
            for span in rows.spans():
                paths.append(str(rows.path(span)))
                constants.append(constant)
        form, system = dataset.ParquetFileFormat(), fs.LocalFileSystem()
        connection = stack.enter_context(connect())
        connection.register("rows", dataset.FileSystemDataset.from_paths(paths, AS_READ, form, system, constants))
        connection.execute(_VIEWS)
        statements = connection.extract_statements(sql)
        if len(statements) != 1 or statements[0].type not in _READING:
            raise SetupError("a query is one SELECT over the tables requests and problems; it cannot change the run")
        yield connection.sql(sql, params=list(parameters) or None).to_arrow_reader(4096)


def as_dicts(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """DuckDB sums integers into 128 bits, which reach Arrow as decimals."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_decimal(field.type):
            kind = pa.float64() if field.type.scale else pa.int64()
            with suppress(pa.ArrowInvalid):  # too large
                batch = batch.set_column(index, field.name, batch[index].cast(kind))
    rows: list[dict[str, Any]] = batch.to_pylist(maps_as_pydicts="lossy")
    return rows
