"""The journal's bytes: segments hold units, and units hold checksummed records."""

from __future__ import annotations

import json
import mmap
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from aggregator.record import Record
from shards.errors import describe
from shards.text import dumps

# A unit takes 20 to 50 ms to count, of which storing its rows takes about 2.
UNIT_BYTES = 4 << 20
UNIT_RECORDS = 2048

_MAGIC = b"\xfeTLU"
# Magic, the length of its records, the first one's number, and how many there are, failed and unfinished.
_HEADER = struct.Struct("<4sQQIII")
_CRC = struct.Struct("<I")
HEADER_SIZE = _HEADER.size + _CRC.size
_FRAME = struct.Struct("<II")  # a record's length and CRC-32
_AS_JSON = 1


class Unit(msgspec.Struct, frozen=True):
    """A byte range of a file, with `count` records numbered from `first`."""

    writer: str
    first: int
    count: int
    path: str
    offset: int
    length: int
    failed: int = 0  # as far as the recorder knew: a stream may yet turn out to hold an error
    unfinished: int = 0
    lines: bool = False  # of a request records file, not of a segment

    @property
    def stop(self) -> int:
        return self.first + self.count


_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(Record, ext_hook=lambda _, data: json.loads(bytes(data)))


def encode(record: Record) -> bytes:
    try:
        body = _ENCODER.encode(record)
    except (UnicodeEncodeError, OverflowError):
        # MessagePack has no lone surrogates, and they must last until the chunks are joined.
        parts = [p if type(p) is bytes else msgspec.msgpack.Ext(_AS_JSON, dumps(p)) for p in record.parts or ()]
        body = _ENCODER.encode(msgspec.structs.replace(record, parts=parts))
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def decode(frame: Any, seq: int) -> Record:
    body = frame[_FRAME.size :]
    if len(frame) < _FRAME.size or _FRAME.unpack_from(frame) != (len(body), zlib.crc32(body)):
        return Record(unreadable=f"journal record {seq + 1} is damaged")
    try:
        return _DECODER.decode(body)
    except (msgspec.DecodeError, RecursionError) as error:
        return Record(unreadable=f"journal record {seq + 1}: {describe(error)}")


def _ends(data: Any, position: int) -> Iterator[int]:
    """Yield where each whole record ends."""
    while position + _FRAME.size <= len(data):
        position += _FRAME.size + _FRAME.unpack_from(data, position)[0]
        if position <= len(data):
            yield position


def split(data: bytes, count: int) -> list[memoryview]:
    view, ends = memoryview(data), list(_ends(data, 0))[:count]
    ends += [len(data)] * (count - len(ends))
    return [view[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


def seal(records: list[bytes], first: int, failed: int, unfinished: int) -> bytes:
    header = _HEADER.pack(_MAGIC, sum(map(len, records)), first, len(records), failed, unfinished)
    return b"".join([header, _CRC.pack(zlib.crc32(header)), *records])


class Scan(msgspec.Struct):
    units: list[Unit]
    offset: int  # where to go on
    announced: int = 0  # one past the highest record number that a header names
    torn: bool = False


def scan(path: Path, writer: str, offset: int, final: bool) -> Scan:
    """Find the units from `offset` on. Unless the segment is `final`, a part of a unit is one still being written."""
    found = Scan([], offset)
    with path.open("rb", buffering=0) as file:
        size = file.seek(0, 2)
        while found.offset < size:
            file.seek(found.offset)
            header, start = file.read(HEADER_SIZE), found.offset + HEADER_SIZE
            sound = header[_HEADER.size :] == _CRC.pack(zlib.crc32(header[: _HEADER.size]))
            _, length, first, count, failed, unfinished = _HEADER.unpack_from(header) if sound else (0,) * 6
            if sound and start + length <= size:
                found.units.append(Unit(writer, first, count, str(path), start, length, failed, unfinished))
                found.offset, found.announced = start + length, first + count
                continue
            if not final:
                break
            found.torn = True
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                if sound:
                    if ends := list(_ends(data, start)):
                        found.units.append(Unit(writer, first, len(ends), str(path), start, ends[-1] - start))
                    found.offset, found.announced = size, first + count
                else:
                    following = data.find(_MAGIC, found.offset + 1)
                    found.offset = following if following > 0 else size
    return found
