"""One record's bytes in a segment: a head, extents, the rest of the request's body, and all else as MessagePack.

Extents are byte ranges earlier in the segment that hold the start of the body, so a resent history is stored once.
"""

import json
import os
import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from aggregator.model.record import Record
from shards.errors import describe
from shards.inputs import MAX_BYTES
from shards.text import dumps

# The length of what follows, a checksum of the whole record, the number of extents, and the body's stored length.
_HEAD = struct.Struct("<IQII")
_EXTENT = struct.Struct("<QI")
_BLOCK = 4096
_AS_JSON = 1

_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(Record, ext_hook=lambda _, data: json.loads(bytes(data)))


def _checksum(body: bytes, rest: bytes | memoryview) -> int:
    return xxh3_64_intdigest(body, xxh3_64_intdigest(rest))


def encode(record: Record) -> bytes:
    """Return a frame that stands alone."""
    body = b""
    if type(record.request) is bytes and record.request:
        body, record = record.request, msgspec.structs.replace(record, request=None)
    try:
        rest = _ENCODER.encode(record)
    except (UnicodeEncodeError, OverflowError):
        # MessagePack has no lone surrogates, and they must last until the chunks are joined.
        parts = [p if type(p) is bytes else msgspec.msgpack.Ext(_AS_JSON, dumps(p)) for p in record.parts or ()]
        rest = _ENCODER.encode(msgspec.structs.replace(record, parts=parts))
    return b"".join([_HEAD.pack(len(body) + len(rest), _checksum(body, rest), 0, len(body)), body, rest])


def shorten(frame: bytes, position: int, places: dict[int, int]) -> bytes:
    """Return the frame as it is stored at `position`. `places` has where the segment holds each block of a body."""
    if len(frame) < _BLOCK:
        return frame
    length, checksum, _, size = _HEAD.unpack_from(frame)
    view = memoryview(frame)[_HEAD.size :]
    keys = [xxh3_128_intdigest(view[at : at + _BLOCK]) for at in range(0, size - _BLOCK + 1, _BLOCK)]
    extents: list[list[int]] = []
    shared = 0
    for key in keys:
        if (place := places.get(key)) is None:
            break
        if extents and sum(extents[-1]) == place:
            extents[-1][1] += _BLOCK
        else:
            extents.append([place, _BLOCK])
        shared += _BLOCK
    table = b"".join([_EXTENT.pack(*extent) for extent in extents])
    start = position + _HEAD.size + len(table)
    places.update(zip(keys[shared // _BLOCK :], range(start, start + size, _BLOCK), strict=False))
    if not shared:
        return frame
    return b"".join(
        [_HEAD.pack(length - shared + len(table), checksum, len(extents), size - shared), table, view[shared:]]
    )


def decode(frame: memoryview, seq: int, segment: int) -> Record:
    """`segment` is the descriptor of the file that holds the frame."""
    damaged = Record(unreadable=f"journal record {seq + 1} is damaged")
    try:
        _, checksum, count, size = _HEAD.unpack_from(frame)
        start = _HEAD.size + count * _EXTENT.size
        extents = list(_EXTENT.iter_unpack(frame[_HEAD.size : start])) if count else []
    except struct.error:
        return damaged
    if extents and (max(extents)[0] > 1 << 40 or sum(length for _, length in extents) > MAX_BYTES):
        return damaged
    body = b"".join([*(os.pread(segment, length, place) for place, length in extents), frame[start : start + size]])
    if _checksum(body, rest := frame[start + size :]) != checksum:
        return damaged
    try:
        record = _DECODER.decode(rest)
    except (msgspec.DecodeError, RecursionError) as error:
        return Record(unreadable=f"journal record {seq + 1}: {describe(error)}")
    record.request = body or record.request
    return record


def ends(data: Any, position: int) -> Iterator[int]:
    """Yield where each whole frame ends."""
    while position + _HEAD.size <= len(data):
        position += _HEAD.size + _HEAD.unpack_from(data, position)[0]
        if position <= len(data):
            yield position


def split(segment: int, offset: int, length: int, count: int) -> list[memoryview]:
    data = os.pread(segment, length, offset)
    view, stops = memoryview(data), list(islice(ends(data, 0), count))
    stops += [len(data)] * (count - len(stops))
    return [view[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
