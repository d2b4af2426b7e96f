"""A file of rows, with a checksum of the whole, since Parquet's own leave out its footer."""

import pyarrow as pa
import pyarrow.parquet as pq

from aggregator.store import seal
from aggregator.store.table import CHUNK_COLUMNS, SCHEMA

_RESENT = ("marks", "message_hashes")  # a history's are in each of its turns, and only zstd looks that far back
_LEAVES = [*SCHEMA.names, "tags.key_value.key", "tags.key_value.value"]


def encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        use_dictionary=False,
        compression={name: "zstd" if name in _RESENT else "snappy" for name in _LEAVES},
        column_encoding={f"{name}.list.element": "DELTA_BINARY_PACKED" for name in CHUNK_COLUMNS},
        write_statistics=False,
        store_schema=False,
        write_page_checksum=True,
    )
    data = memoryview(sink.getvalue())
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return seal.sealed(b"".join([data[:footer], seal.BLANK, data[footer:]]))  # nothing points at the bytes before it


def is_sound(data: bytes) -> bool:
    intact = seal.is_intact(data)
    if intact is not None:
        return intact
    # Format 1 has no seal. A damaged footer fails to parse, or changes a column's name, type or length.
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        table = file.read(use_threads=False)
        table.validate(full=True)
        known = [field for field in table.schema if field.name in SCHEMA.names]
        renamed = len(known) < len(table.schema) and len(known) < len(SCHEMA)
        retyped = any(field.type != SCHEMA.field(field.name).type for field in known)
        return not (renamed or retyped) and len(table) == file.metadata.num_rows
    except (OSError, pa.ArrowException, UnicodeDecodeError):
        return False


def weight(data: bytes) -> int:
    """Return about what a sound file's rows would take on disk if no prompt repeated another, which bounds memory."""
    facts = pq.read_metadata(pa.BufferReader(data))
    groups = map(facts.row_group, range(facts.num_row_groups))
    return max(len(data), sum(group.total_byte_size for group in groups) // 4)
