"""Read the units of earlier formats.

Those of format 1 are not compressed, and each record has its own checksum. Those of format 2 are as today's, but for
how a record holds raw reads.
"""

import os
import struct
from array import array
from collections.abc import Iterator
from io import BytesIO
from itertools import accumulate, islice, pairwise
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from aggregator.model.record import Record
from aggregator.store import packing, record_bytes
from aggregator.store.record_bytes import HEAD
from shards.inputs import MAX_BYTES

_EXTENT = struct.Struct("<QI")  # earlier bytes of the segment, which begin the body


class _Packed(msgspec.Struct, array_like=True):
    steps: bytes  # an int64 for each read: its time, less that of the one before
    sizes: bytes  # a uint32 for each read
    data: bytes


class _Record2(Record):
    reads: _Packed | None = None


_fields_2 = record_bytes.decoder(_Record2)


def decode_2(encoded: tuple[bytes, bytes], seq: int, segment: int) -> Record:
    record = packing.decode(encoded, seq, segment, _fields_2)
    if isinstance(record, _Record2) and record.reads:
        record.times = list(accumulate(array("q", record.reads.steps)))
        record.parts = list(map(BytesIO(record.reads.data).read, array("I", record.reads.sizes)))
        record.reads = None
    return record


def decode_1(encoded: memoryview, seq: int, segment: int) -> Record:
    """`segment` is the descriptor of the file that holds the record."""
    try:
        _, checksum, count, size = HEAD.unpack_from(encoded)
        start = HEAD.size + count * _EXTENT.size
        extents = list(_EXTENT.iter_unpack(encoded[HEAD.size : start]))
    except struct.error:
        return record_bytes.damaged(seq)
    if extents and (max(extents)[0] > 1 << 40 or sum(length for _, length in extents) > MAX_BYTES):
        return record_bytes.damaged(seq)
    body = b"".join([*(os.pread(segment, length, place) for place, length in extents), encoded[start : start + size]])
    rest = encoded[start + size :]
    if xxh3_64_intdigest(body, xxh3_64_intdigest(rest)) != checksum:
        return record_bytes.damaged(seq)
    return record_bytes.record(body, rest, seq)


def ends_1(data: Any, position: int) -> Iterator[int]:
    """Yield where each whole record ends."""
    while position + HEAD.size <= len(data):
        position += HEAD.size + HEAD.unpack_from(data, position)[0]
        if position <= len(data):
            yield position


def split_1(segment: int, offset: int, length: int, count: int) -> list[memoryview]:
    data = os.pread(segment, length, offset)
    view = memoryview(data)
    stops = list(islice(ends_1(data, 0), count))
    stops += [len(data)] * (count - len(stops))
    return [view[start:stop] for start, stop in pairwise([0, *stops])]
