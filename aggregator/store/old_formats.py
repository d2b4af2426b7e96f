"""Read the units of earlier formats.

Those of format 1 are not compressed, and each record has its own checksum. Those of format 2 are as today's, but for
how a record holds raw reads.
"""

import os
import struct
from array import array
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from itertools import accumulate

import msgspec
from xxhash import xxh3_64_intdigest

from aggregator.model.record import Record
from aggregator.store import packing, record_bytes
from aggregator.store.record_bytes import HEAD, Stored
from shards.inputs import MAX_BYTES

_EXTENT = struct.Struct("<QI")  # earlier bytes of the segment, which begin the body


class _Packed(msgspec.Struct, array_like=True):
    steps: bytes  # an int64 for each read: its time, less that of the one before
    sizes: bytes  # a uint32 for each read
    data: bytes


class _Record2(Record):
    reads: _Packed | None = None

    def __post_init__(self) -> None:
        if self.reads:
            self.times = list(accumulate(array("q", self.reads.steps)))
            self.parts = list(map(BytesIO(self.reads.data).read, array("I", self.reads.sizes)))
            self.reads = None


decode_2 = partial(packing.decode, fields=record_bytes.decoder(_Record2))


def decode_1(stored: Stored, seq: int, segment: int) -> Record:
    """`segment` is the descriptor of the file that holds the record."""
    checksum, table, own, rest = stored
    extents = list(_EXTENT.iter_unpack(table)) if rest else []
    if all(place <= 1 << 40 for place, _ in extents) and sum(length for _, length in extents) <= MAX_BYTES:
        body = b"".join([*(os.pread(segment, length, place) for place, length in extents), own])
        if xxh3_64_intdigest(body, xxh3_64_intdigest(rest)) == checksum:
            return record_bytes.record(body, rest, seq)
    return record_bytes.damaged(seq)


def whole_1(data: bytes) -> int:
    """Count the whole records of a unit that is cut short. Each stands alone, and so can still be read."""
    count = position = 0
    while position <= len(data):
        position += HEAD.size + int.from_bytes(data[position : position + 4], "little")
        count += 1
    return count - 1  # the last runs past the end


def split_1(segment: int, offset: int, length: int, count: int) -> Iterator[Stored]:
    return record_bytes.split(BytesIO(os.pread(segment, length, offset)), count, _EXTENT.size)
