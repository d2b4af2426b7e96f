"""The journal's bytes: segments hold units, and units hold records."""

import mmap
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.record import Record
from aggregator.store import old_formats, packing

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
_CRC = struct.Struct("<I")
HEADER_SIZE = _HEADER.size + _CRC.size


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
        counts = (len(self.records), self.failed, self.unfinished)
        header = _HEADER.pack(_MAGIC, length, first, *counts, max(self.weight - length, 0))
        return b"".join([header, _CRC.pack(zlib.crc32(header)), *contents])


def _split(unit: Unit, segment: int) -> Iterator[Any]:
    """A `Unit` may be several stored ones."""
    position = unit.offset
    left = unit.count
    while left > 0:
        header = os.pread(segment, HEADER_SIZE, position - HEADER_SIZE)
        _, length, _, count, *_ = _HEADER.unpack_from(header) if _is_sound(header) else (0, 0, 0, left)
        yield from packing.split(segment, position, min(count, left))
        position += length + HEADER_SIZE
        left -= count


def _is_sound(header: bytes) -> bool:
    return header[_HEADER.size :] == _CRC.pack(zlib.crc32(header[: _HEADER.size]))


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
    is_next = (both.stop, both.offset + both.length) == (following.stop, following.offset + following.length)
    return both if is_alike and is_next and both.count <= UNIT_RECORDS and both.work <= most else None


def _add(units: list[Unit], unit: Unit) -> None:
    """A slow test makes a great many tiny units. Past the first few, neighbours are taken as one."""
    both = len(units) > _FEW_UNITS and joined(units[-1], unit, UNIT_BYTES)
    if both:
        units[-1] = both
    else:
        units.append(unit)


def scan(path: Path, writer: str, offset: int, final: bool) -> Scan:
    """Find the units from `offset` on. Unless the segment is `final`, a part of a unit is one still being written."""
    found = Scan([], offset)
    name = str(path)
    with path.open("rb") as file:
        size = file.seek(0, 2)
        while found.offset < size:
            file.seek(found.offset)
            header = file.read(HEADER_SIZE)
            start = found.offset + HEADER_SIZE
            sound = _is_sound(header) and header[:4] in _FORMATS
            magic, length, first, count, failed, unfinished, resent = _HEADER.unpack_from(header) if sound else (0,) * 7
            if sound and start + length <= size:
                facts = start, length, failed, unfinished, resent
                _add(found.units, Unit(writer, first, count, name, *facts, format=_FORMATS[magic]))
                found.offset = start + length
                found.announced = first + count
                continue
            if not final:
                break
            found.torn = True
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                if sound:
                    ends = list(islice(old_formats.ends_1(data, start), count)) if _FORMATS[magic] == 1 else []
                    if ends:
                        found.units.append(Unit(writer, first, len(ends), name, start, ends[-1] - start))
                    found.offset = size
                    found.announced = first + count
                else:
                    found.offset = next((it.start() for it in _ANY_MAGIC.finditer(data, found.offset + 1)), size)
    return found
