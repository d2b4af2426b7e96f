"""The journal's bytes: segments hold units, and units hold records."""

import mmap
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.record import Record
from aggregator.store import old_formats, packing
from aggregator.store.record_bytes import Stored

# By weight. A unit takes 10 to 50 ms to count, of which storing and reading its rows take about 3.
UNIT_BYTES = 4 << 20
LARGEST_UNIT = 32 << 20  # of several that are counted as one, where no other process waits for a share
UNIT_RECORDS = 2048
_FEW_UNITS = 256

_MAGIC = b"\xfeTL3"
_FORMATS = {b"\xfeTLU": 1, b"\xfeTL2": 2, _MAGIC: 3}
_ANY_MAGIC = re.compile(b"|".join(_FORMATS))
# Magic, its records' length, the first one's number, how many there are, failed and unfinished, and Unit.resent.
_HEADER = struct.Struct("<4sQQIIIQ")
HEADER_SIZE = _HEADER.size + 4  # with its CRC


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
    resent: int = 0  # what its weight is over its length, since it is compressed, and refers to earlier bytes
    lines: bool = False  # of a request records file, not of a segment
    format: int = 1  # of a segment's unit

    @property
    def stop(self) -> int:
        return self.first + self.count

    @property
    def end(self) -> int:
        return self.offset + self.length

    @property
    def work(self) -> int:
        """The bytes that counting it takes in."""
        return self.length + self.resent


class Batch:
    """The records that are to be one unit."""

    def __init__(self) -> None:
        self.records: list[bytes] = []
        self.weight = self.failed = self.unfinished = 0

    def add(self, encoded: bytes, weight: int, failed: bool = False, unfinished: bool = False) -> None:
        self.records.append(encoded)
        self.weight += weight
        self.failed += failed
        self.unfinished += unfinished

    @property
    def full(self) -> bool:
        return self.weight >= UNIT_BYTES or len(self.records) >= UNIT_RECORDS

    def seal(self, first: int, offset: int, places: packing.Places) -> bytes:
        """Return the unit that goes at `offset` in its segment."""
        contents = packing.pack(self.records, offset + HEADER_SIZE, places)
        length = sum(map(len, contents))
        resent = max(self.weight - length, 0)
        header = _HEADER.pack(_MAGIC, length, first, len(self.records), self.failed, self.unfinished, resent)
        return b"".join([with_crc(header), *contents])


def with_crc(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")


def _unit_at(segment: int, offset: int, writer: str, path: str) -> Unit | None:
    """Return the unit whose header is at `offset`, if a sound one is."""
    header = os.pread(segment, HEADER_SIZE, offset)
    if header[:4] not in _FORMATS or header != with_crc(header[: _HEADER.size]):
        return None
    magic, length, first, count, failed, unfinished, resent = _HEADER.unpack_from(header)
    start = offset + HEADER_SIZE
    return Unit(writer, first, count, path, start, length, failed, unfinished, resent, format=_FORMATS[magic])


def _split(unit: Unit, segment: int) -> Iterator[Stored]:
    """A `Unit` may be several stored ones."""
    position = unit.offset
    left = unit.count
    while left > 0:
        stored = _unit_at(segment, position - HEADER_SIZE, unit.writer, unit.path) or unit
        yield from packing.split(segment, position, min(stored.count, left))
        position += stored.length + HEADER_SIZE
        left -= stored.count


def records(unit: Unit, segment: int) -> tuple[Iterable[Any], Callable[[Any, int, int], Record]]:
    """Return a unit's records, and the function that decodes one, given its number and the segment's descriptor."""
    if unit.format == 1:
        return old_formats.split_1(segment, unit.offset, unit.length, unit.count), old_formats.decode_1
    return _split(unit, segment), old_formats.decode_2 if unit.format == 2 else packing.decode


class Scan(msgspec.Struct):
    units: list[Unit]
    offset: int  # where to go on
    announced: int = 0  # one past the highest record number that a header names
    torn: bool = False


def joined(unit: Unit, following: Unit, most: int) -> Unit | None:
    """Return two units as one, if they are neighbours in a segment and their work is at most `most`."""
    both = msgspec.structs.replace(
        unit,
        count=unit.count + following.count,
        length=unit.length + HEADER_SIZE + following.length,
        failed=unit.failed + following.failed,
        unfinished=unit.unfinished + following.unfinished,
        resent=unit.resent + following.resent,
    )
    is_alike = unit.path == following.path and unit.format == following.format > 1
    is_next = unit.stop == following.first and both.end == following.end
    return both if is_alike and is_next and both.count <= UNIT_RECORDS and both.work <= most else None


def scan(path: Path, writer: str, offset: int, final: bool) -> Scan:
    """Find the units from `offset` on. Unless the segment is `final`, a part of a unit is one still being written."""
    found = Scan([], offset)
    units = found.units
    with path.open("rb") as file:
        segment = file.fileno()
        size = file.seek(0, 2)
        while found.offset < size:
            unit = _unit_at(segment, found.offset, writer, file.name)
            if not unit or unit.end > size:
                if not final:
                    break
                found.torn = True
            if not unit:
                with mmap.mmap(segment, 0, access=mmap.ACCESS_READ) as data:
                    found.offset = next((it.start() for it in _ANY_MAGIC.finditer(data, found.offset + 1)), size)
                continue
            found.offset = min(unit.end, size)
            found.announced = unit.stop
            if unit.end > size:
                length = size - unit.offset
                if count := unit.format == 1 and old_formats.whole_1(os.pread(segment, length, unit.offset)):
                    units.append(Unit(writer, unit.first, min(count, unit.count), unit.path, unit.offset, length))
            elif both := len(units) > _FEW_UNITS and joined(units[-1], unit, UNIT_BYTES):
                units[-1] = both  # a slow test makes a great many tiny ones
            else:
                units.append(unit)
    return found
