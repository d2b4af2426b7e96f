"""What a unit holds after its header: blocks that later records refer to, and then its records, compressed.

A body's leading blocks of 4 KB that were in an earlier unit become *extents*. The first time that a block is resent, it
is copied out uncompressed, to be read at little cost. So each has two copies, in two units, and an extent names both:
damage to one unit costs no record of another. The second begins a page of the disk, so no page has a part of both.
"""

import io
import os
import struct
from collections.abc import Iterator
from itertools import starmap

import zstandard
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from aggregator.model.record import Record
from aggregator.store import record_bytes
from aggregator.store.record_bytes import HEAD, Fields, Stored

_BLOCK = 4096
# The length of the blocks; the length and the checksum of the compressed records.
_PREFIX = struct.Struct("<QQQ")
# Where the bytes are in the segment, and how many. Their first copy: its unit, and its place among the records.
_EXTENT = struct.Struct("<QIQQ")

# By each block's hash: its first copy as an extent has it, and its place in the segment once it has been copied out.
Places = dict[int, tuple[int, int, int | None]]


def pack(records: list[bytes], position: int, places: Places) -> list[bytes | bytearray]:
    """Return the contents that go at `position` in a segment. Compressing releases the GIL, once."""
    padding = -(position + _PREFIX.size) % _BLOCK
    blocks = bytearray(padding)
    stored = bytearray()
    for encoded in records:
        if len(encoded) < _BLOCK:
            stored += encoded
        else:
            _add_shortened(encoded, position, places, blocks, stored)
    compressed = zstandard.ZstdCompressor(1).compress(stored)
    if len(blocks) == padding:
        blocks.clear()
    return [_PREFIX.pack(len(blocks), len(compressed), xxh3_64_intdigest(compressed)), blocks, compressed]


def _add_shortened(encoded: bytes, unit: int, places: Places, blocks: bytearray, stored: bytearray) -> None:
    """Add a record to `stored`, with extents for its leading blocks. Those that are first resent go to `blocks`."""
    length, _, _, size = HEAD.unpack_from(encoded)
    view = memoryview(encoded)[HEAD.size :]
    keys = [xxh3_128_intdigest(view[start : start + _BLOCK]) for start in range(0, size - _BLOCK + 1, _BLOCK)]
    extents: list[list[int]] = []
    shared = 0
    following = None  # the block that would go on with the last extent
    for key in keys:
        origin, offset, place = places.get(key, (unit, 0, None))
        if origin == unit:
            break
        if place is None:
            place = unit + _PREFIX.size + len(blocks)
            places[key] = origin, offset, place
            blocks += view[shared : shared + _BLOCK]
        if (place, origin, offset) == following:
            extents[-1][1] += _BLOCK
        else:
            extents.append([place, _BLOCK, origin, offset])
        following = place + _BLOCK, origin, offset + _BLOCK
        shared += _BLOCK
    table = b"".join(starmap(_EXTENT.pack, extents))
    checksum = xxh3_64_intdigest(view[:shared]) if shared else 0
    stored += HEAD.pack(length - shared + len(table), checksum, len(extents), size - shared) + table
    for number, key in enumerate(keys[shared // _BLOCK :]):
        places.setdefault(key, (unit, len(stored) + number * _BLOCK, None))
    stored += view[shared:]


def _inflating(segment: int, position: int) -> io.BufferedReader | None:
    """Return a unit's records as a stream, unless they are damaged."""
    skipped, size, checksum = _PREFIX.unpack(os.pread(segment, _PREFIX.size, position).ljust(_PREFIX.size, b"\xff"))
    if position + skipped + size > os.fstat(segment).st_size:
        return None
    compressed = os.pread(segment, size, position + _PREFIX.size + skipped)
    if xxh3_64_intdigest(compressed) != checksum:
        return None
    return io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(compressed), 1 << 15)


def split(segment: int, position: int, count: int) -> Iterator[Stored]:
    """The records of a damaged unit are empty."""
    return record_bytes.split(_inflating(segment, position) or io.BytesIO(), count, _EXTENT.size)


def decode(stored: Stored, seq: int, segment: int, fields: Fields = record_bytes.fields) -> Record:
    checksum, table, own, rest = stored
    for read in (_second_copy, _either_copy):
        body = b"".join([*(read(segment, *extent) for extent in _EXTENT.iter_unpack(table)), own])
        if rest and (not table or xxh3_64_intdigest(memoryview(body)[: len(body) - len(own)]) == checksum):
            return record_bytes.record(body, rest, seq, fields)
    return record_bytes.damaged(seq)


def _second_copy(segment: int, place: int, length: int, *_: int) -> bytes:
    return os.pread(segment, length, place)


def _either_copy(segment: int, place: int, length: int, origin: int, offset: int) -> bytes:
    stream = _inflating(segment, origin)
    return stream.read(offset + length)[offset:] if stream else os.pread(segment, length, place)
