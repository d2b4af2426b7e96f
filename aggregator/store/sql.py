"""SQL over rows. DuckDB sees Arrow data alone, so a query can read no file and change nothing."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from aggregator.store import derived, files
from aggregator.store.columns import among
from aggregator.store.rows import QUERIES
from aggregator.store.table import HASHES, WITH_HASHES
from aggregator.store.union import Member
from shards.errors import BadQuery, describe
from shards.text import Json, mend

_CONFIG: Json = {"enable_external_access": False, "python_enable_replacements": False, "temp_directory": ""}
_READING = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN)
_EXCERPT = re.compile(r"\nLINE \d+:")
# SQL that may use a derived column: by name, or among all. Other SQL is spared a pass over every row.
_DERIVED = re.compile(rf"{'|'.join(derived.NAMES)}|\*(?!\s*\))|columns|^(?!\s*select\b)", re.I)
_VIEWS = """
create view requests as select * exclude ({hashes}) from {rows} where status != 'unreadable';
create view problems as select source, if(status = 'unreadable', null, id) as id, status, problem
    from rows where problem is not null;
"""


class UnknownName(BadQuery):
    """The SQL names something that is not there, or uses it as what it is not."""


@contextmanager
def _translated(caught: type[Exception]) -> Iterator[None]:
    try:
        yield
    except caught as error:
        kind = UnknownName if isinstance(error, duckdb.BinderException) else BadQuery
        raise kind(f"the SQL failed: {' '.join(_EXCERPT.split(str(error))[0].split())}") from None


def _dataset(members: list[Member]) -> Any:
    from pyarrow import dataset, fs

    form = dataset.ParquetFileFormat(page_checksum_verification=True)
    system = fs.LocalFileSystem()
    whole = []
    parts = []  # of files that overlap, or are not read as they are stored
    for member in members:
        rows = member.account.rows
        constant = (dataset.field("source") == member.source) & (dataset.field("clock_offset_ns") == member.offset_ns)
        for span, file in rows.spans().items():
            is_changed = member.cut_short is not None and np.diff(member.cut_short.searchsorted(span))
            if is_changed or file.span != span:
                parts += [table.cast(WITH_HASHES) for table in member.tables(WITH_HASHES.names, [span])]
            else:
                whole.append(form.make_fragment(str(rows.path(span)), system, constant))
    stored = dataset.FileSystemDataset(whole, WITH_HASHES, form, system)
    return dataset.dataset([stored, dataset.dataset(parts)]) if parts else stored


def _derived(stored: Any, only: pa.Table | None) -> pa.Table:
    def read(names: list[str]) -> Iterator[pa.Table]:
        yield WITH_HASHES.empty_table().select(names)
        for batch in stored.to_batches(columns=names, use_threads=False, fragment_readahead=1, batch_readahead=1):
            yield pa.Table.from_batches([batch])

    rows = stored.to_table(columns=derived.NEEDS)
    kept = np.ones(len(rows), bool) if only is None else among(rows, only)
    return pa.table(derived.columns(rows, read) | {"kept": kept})


@contextmanager
def query(
    members: list[Member],
    sql: str,
    parameters: Sequence[str] = (),
    only: pa.Table | None = None,
    derive: bool = True,
    batch_rows: int = 4096,
) -> Iterator[pa.RecordBatchReader]:
    """`only` has the `writer` and `seq` of the requests that `requests` is to hold."""
    with ExitStack() as stack:
        for folder in {member.account.rows.folder.parent for member in members}:
            stack.enter_context(files.reading(folder / QUERIES))
        stack.enter_context(_translated(duckdb.Error))
        connection = stack.enter_context(duckdb.connect(config=_CONFIG))
        connection.execute("set lock_configuration = true")
        stored = _dataset(members)
        rows = "rows"
        connection.register(rows, stored)
        if only is not None or (derive and _DERIVED.search(sql)):
            connection.register("derived", _derived(stored, only))
            rows = "(select * exclude (kept) from rows positional join derived where kept)"
        connection.execute(_VIEWS.format(rows=rows, hashes=", ".join(HASHES.names)))
        sql = mend(sql)
        if not _only_reads(connection, sql):
            raise BadQuery("a query is one SELECT over the tables requests and problems; it cannot change the run")
        reader = stack.enter_context(connection.sql(sql, params=list(parameters) or None).to_arrow_reader(batch_rows))
        schema = pa.schema(zip(_distinct(reader.schema.names), reader.schema.types, strict=True))
        yield pa.RecordBatchReader.from_batches(schema, _batches(reader, schema.names))


def _only_reads(connection: duckdb.DuckDBPyConnection, sql: str) -> bool:
    """DuckDB takes a PIVOT for several statements, since it first makes a type of the values that it finds."""
    kinds = [statement.type for statement in connection.extract_statements(sql)]
    if len(kinds) == 1 and kinds[0] in _READING:
        return True
    if not re.search(r"\bpivot", sql, re.I):
        return False
    # Only a query can stand where a table does.
    nested = connection.extract_statements(f"from ({sql.rstrip().rstrip(';')}\n)")
    return [statement.type for statement in nested] == kinds


def _distinct(names: list[str]) -> list[str]:
    """A join gives columns of one name, which a dict would lose."""
    given: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(1))
        given.append(next(new for new in numbered if new not in names + given) if name in given else name)
    return given


def _batches(reader: pa.RecordBatchReader, names: list[str]) -> Iterator[pa.RecordBatch]:
    with _translated(OSError):  # how Arrow passes on an error that comes after the first rows
        for batch in reader:
            yield batch.rename_columns(names)


def undecimal(batch: Any) -> Any:
    """DuckDB sums integers into 128 bits, which reach Arrow as decimals."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_decimal(field.type):
            kind = pa.float64() if field.type.scale else pa.int64()
            with suppress(pa.ArrowInvalid):  # too large
                batch = batch.set_column(index, field.name, batch[index].cast(kind))
    return batch


def as_dicts(batch: pa.RecordBatch) -> list[Json]:
    try:
        rows: list[Json] = undecimal(batch).to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, TypeError, ValueError) as error:
        raise BadQuery(f"the result has a value that Python lacks ({describe(error)}); cast it to text") from None
    return rows
