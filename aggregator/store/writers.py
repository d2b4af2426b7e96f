"""Find out what one writer's folder holds. `appender.py` writes it."""

import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Literal

from aggregator.store import files, journal, roster
from aggregator.store.journal import Unit

_SEGMENT = re.compile(r"\d{8}\.seg")
# Records written, records dropped, closed. Rewritten in place, which works on a full disk.
_STATE = struct.Struct("<QQ?")


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:08d}.seg"


def state(written: int, dropped: int, closed: bool) -> bytes:
    return journal.with_crc(_STATE.pack(written, dropped, closed))


class Writer:
    """What a writer has written so far. `refresh` reads only what is new."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = folder.name
        origin = roster.origin(folder)
        self.origin = origin or roster.Origin()
        self.missing = not folder.is_dir()
        self.fault = None if origin else "writer.json is missing or damaged"
        if self.missing:
            self.fault = "folder is missing"
        self.state: Literal["open", "closed", "gone"] = "gone" if self.missing else "open"
        self.written = self.dropped = 0
        self.torn: set[Path] = set()  # the segments that are
        self._latest = ""  # the name of the last segment that was read
        self._read: dict[Path, int] = {}  # how far each segment that is still there has been

    def _segments(self) -> list[str]:
        return sorted(filter(_SEGMENT.fullmatch, files.listing(self.folder)))

    def refresh(self) -> list[Unit]:
        """Return the units that have appeared since the last call."""
        if self.state != "open":
            return []
        running = False
        data = b""
        with suppress(*files.ABSENT):
            # The lock comes first: whatever is read after it was free is final.
            running = files.is_locked(self.folder / "state")
            data = (self.folder / "state").read_bytes()
        written, dropped, closed = _STATE.unpack_from(data.ljust(_STATE.size, b"\0"))
        whole = state(written, dropped, closed)
        if data in (whole, whole[: _STATE.size]):  # format 1 has no checksum
            self.written = max(self.written, written)
            self.dropped = dropped
        else:
            closed = False
            if not running:  # else it was read while it was written
                self.fault = "state file is missing or damaged" if self.folder.is_dir() else "folder is missing"
        ended = closed or not running
        units = list(self.origin.units)
        last = max(self._segments(), default="")
        # Listed again, since a listing may miss a file that is made meanwhile and yet show the next one.
        for name in self._segments():
            if self._latest <= name <= last:
                with suppress(*files.ABSENT):  # counted and deleted
                    path = self.folder / name
                    found = journal.scan(path, self.name, self._read.get(path, 0), ended or name < last)
                    units += found.units
                    if found.torn:
                        self.torn.add(path)
                    self.written = max(self.written, found.announced)
                    self._read[path] = found.offset
                    self._latest = name
        if ended:
            self.state = "closed" if closed else "gone"
        return units

    def delete_text(self, pending: list[Unit]) -> None:
        """Delete the segments of which nothing is left to count. A torn one keeps its header, which tells of it."""
        for path in self._read.keys() - {Path(unit.path) for unit in pending}:
            with suppress(FileNotFoundError):
                if not self._read[path] or files.is_locked(path):
                    continue  # its writer may add to it
                size = path.stat().st_size
                if size > self._read[path]:
                    continue
                if path not in self.torn:
                    path.unlink()
                elif size > journal.HEADER_SIZE:
                    os.truncate(path, journal.HEADER_SIZE)
            del self._read[path]
