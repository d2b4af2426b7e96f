"""Read the units of format 1, which are not compressed. Each record has its own checksum."""

import os
import struct
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from xxhash import xxh3_64_intdigest

from aggregator.model.record import Record
from aggregator.store import record_bytes
from aggregator.store.record_bytes import HEAD
from shards.inputs import MAX_BYTES

MAGIC = b"\xfeTLU"
_EXTENT = struct.Struct("<QI")  # earlier bytes of the segment, which begin the body


def decode(encoded: memoryview, seq: int, segment: int) -> Record:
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


def ends(data: Any, position: int) -> Iterator[int]:
    """Yield where each whole record ends."""
    while position + HEAD.size <= len(data):
        position += HEAD.size + HEAD.unpack_from(data, position)[0]
        if position <= len(data):
            yield position


def split(segment: int, offset: int, length: int, count: int) -> list[memoryview]:
    data = os.pread(segment, length, offset)
    view = memoryview(data)
    stops = list(islice(ends(data, 0), count))
    stops += [len(data)] * (count - len(stops))
    return [view[start:stop] for start, stop in pairwise([0, *stops])]
