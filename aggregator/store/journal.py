"""The journal's bytes: segments hold units, and units hold a frame for each record."""

import mmap
import re
import struct
import zlib
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.record import Record
from aggregator.store import format_1, packing

# By weight. A unit takes 10 to 50 ms to count, of which storing and reading its rows take about 3.
UNIT_BYTES = 4 << 20
UNIT_RECORDS = 2048

_MAGIC = b"\xfeTL2"
_EITHER_MAGIC = re.compile(b"%b|%b" % (_MAGIC, format_1.MAGIC))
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
    compressed: bool = False  # as it is from format 2 on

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

    def add(self, frame: bytes, weight: int) -> None:
        self.records.append(frame)
        self.weight += weight

    @property
    def full(self) -> bool:
        return self.weight >= UNIT_BYTES or len(self.records) >= UNIT_RECORDS

    def seal(self, first: int, offset: int, places: packing.Places) -> bytes:
        """Return the unit that goes at `offset` in its segment."""
        contents = packing.pack(self.records, offset + HEADER_SIZE, places)
        length, counts = sum(map(len, contents)), (len(self.records), self.failed, self.unfinished)
        header = _HEADER.pack(_MAGIC, length, first, *counts, max(self.weight - length, 0))
        return b"".join([header, _CRC.pack(zlib.crc32(header)), *contents])


def records(unit: Unit, segment: int) -> tuple[Iterable[Any], Callable[[Any, int, int], Record]]:
    """Return a unit's frames, and the function that decodes one, given its number and the segment's descriptor."""
    if unit.compressed:
        return packing.split(segment, unit.offset, unit.count), packing.decode
    return format_1.split(segment, unit.offset, unit.length, unit.count), format_1.decode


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
            magic, length, first, count, failed, unfinished, resent = _HEADER.unpack_from(header) if sound else (0,) * 7
            if sound and start + length <= size:
                facts = start, length, failed, unfinished, resent
                found.units.append(Unit(writer, first, count, str(path), *facts, compressed=magic == _MAGIC))
                found.offset, found.announced = start + length, first + count
                continue
            if not final:
                break
            found.torn = True
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                if sound:
                    if magic != _MAGIC and (ends := list(islice(format_1.ends(data, start), count))):
                        found.units.append(Unit(writer, first, len(ends), str(path), start, ends[-1] - start))
                    found.offset, found.announced = size, first + count
                else:
                    found.offset = next((it.start() for it in _EITHER_MAGIC.finditer(data, found.offset + 1)), size)
    return found
