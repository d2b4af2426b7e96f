"""The journal's bytes: segments hold units, and units hold a frame for each record."""

import mmap
import struct
import zlib
from itertools import islice
from pathlib import Path

import msgspec

from aggregator.store import frames

# A unit takes 30 to 100 ms to count, of which storing and reading its rows take about 3.
UNIT_BYTES = 4 << 20
UNIT_RECORDS = 2048

_MAGIC = b"\xfeTLU"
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
    resent: int = 0  # the bytes of its records that are stored earlier in the segment
    lines: bool = False  # of a request records file, not of a segment

    @property
    def stop(self) -> int:
        return self.first + self.count

    @property
    def work(self) -> int:
        """The bytes that counting it takes in."""
        return self.length + self.resent


def seal(records: list[bytes], first: int, failed: int, unfinished: int, offset: int, places: dict[int, int]) -> bytes:
    """Return the unit that goes at `offset` in its segment. `places` is as `frames.shorten` takes it."""
    stored, length = [], 0
    for frame in records:
        stored.append(frames.shorten(frame, offset + HEADER_SIZE + length, places))
        length += len(stored[-1])
    header = _HEADER.pack(_MAGIC, length, first, len(records), failed, unfinished, sum(map(len, records)) - length)
    return b"".join([header, _CRC.pack(zlib.crc32(header)), *stored])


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
            _, length, first, count, failed, unfinished, resent = _HEADER.unpack_from(header) if sound else (0,) * 7
            if sound and start + length <= size:
                found.units.append(Unit(writer, first, count, str(path), start, length, failed, unfinished, resent))
                found.offset, found.announced = start + length, first + count
                continue
            if not final:
                break
            found.torn = True
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                if sound:
                    if ends := list(islice(frames.ends(data, start), count)):  # a power cut may leave zeros
                        found.units.append(Unit(writer, first, len(ends), str(path), start, ends[-1] - start))
                    found.offset, found.announced = size, first + count
                else:
                    following = data.find(_MAGIC, found.offset + 1)
                    found.offset = following if following > 0 else size
    return found
