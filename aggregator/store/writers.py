"""One writer's folder: the side that appends to it, and the side that finds out what it holds."""

import os
import re
import shutil
import socket
import struct
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from aggregator.store import files, journal, packing
from aggregator.store.journal import Unit
from shards.errors import BadRun, describe

_SEGMENT_BYTES = 256 << 20
_PLACES = 1 << 16  # blocks that a segment remembers, in about 14 MB
_SEGMENT = re.compile(r"(\d{8})\.seg")
# Records written, records dropped, closed. Rewritten in place, which works on a full disk.
_STATE = struct.Struct("<QQ?")


class Origin(msgspec.Struct, omit_defaults=True):
    source: str | None = None  # an imported file's name
    host: str | None = None
    pid: int | None = None
    clock: str | None = None  # writers with one clock have one time axis
    wall_offset_ns: int | None = None  # wall-clock time less monotonic time
    units: list[Unit] = []  # of a file that is counted in place


def here() -> Origin:
    clock = socket.gethostname()
    # Containers on one machine have different names and the same clock, unless a time namespace shifts it.
    with suppress(OSError):
        clock = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        clock += " " + " ".join(Path("/proc/self/timens_offsets").read_text().split())
    return Origin(None, socket.gethostname(), os.getpid(), clock, time.time_ns() - time.monotonic_ns())


def _segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:08d}.seg"


class Appender:
    """Holds the writer's lock while it lives. Others see the folder only after `publish`."""

    def __init__(self, writers: Path, origin: Origin, unit_a_file: bool) -> None:
        self.folder = writers / f".{uuid.uuid4().hex}.tmp"
        self.folder.mkdir(parents=True)
        try:
            self.describe(origin)
            (self.folder / "state").write_bytes(_STATE.pack(0, 0, False))
            state = files.lock(self.folder / "state")
        except OSError:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise
        assert state
        self._state = state
        # Text that is deleted once counted goes by the file.
        self._limit = 0 if unit_a_file else _SEGMENT_BYTES
        self._segment, self._size = 0, 0
        self._places: packing.Places = {}
        self.written = self.dropped = 0

    def describe(self, origin: Origin) -> None:
        (self.folder / "writer.json").write_bytes(msgspec.json.encode(origin))

    def publish(self, name: str) -> None:
        self.folder = self.folder.rename(self.folder.with_name(name))

    def append(self, batch: journal.Batch) -> None:
        """Add one unit, or raise OSError and add nothing."""
        try:
            self._write(batch, self._size > self._limit or len(self._places) > _PLACES)
        except OSError:
            if not self._size:
                raise
            self._write(batch, True)  # a limit on a file's size need not stop the next file
        self.written += len(batch.records)

    def _write(self, batch: journal.Batch, roll: bool) -> None:
        if roll:
            self._segment, self._size, self._places = self._segment + 1, 0, {}
        # Kept only if the unit is written, since later ones may point into it.
        places, self._places = self._places, {}
        unit = batch.seal(self.written, self._size, places)
        path = _segment_path(self.folder, self._segment)
        try:
            with path.open("ab") as file:
                file.write(unit)
        except OSError:
            with suppress(OSError):
                os.truncate(path, self._size)
            raise
        self._size, self._places = self._size + len(unit), places

    def save(self, closed: bool = False) -> None:
        os.pwrite(self._state.descriptor, _STATE.pack(self.written, self.dropped, closed), 0)

    def close(self, durable: bool) -> None:
        try:
            for path in (*self.folder.iterdir(), self.folder, self.folder.parent) if durable else ():
                with suppress(FileNotFoundError):  # counted and deleted
                    files.sync(path)
            self.save(closed=True)
            if durable:
                os.fsync(self._state.descriptor)
        finally:
            self._state.release()


class Writer:
    """What a writer has written so far. `refresh` reads only what is new."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, folder.name
        try:
            self.origin = msgspec.json.decode((folder / "writer.json").read_bytes(), type=Origin)
        except (OSError, msgspec.DecodeError) as error:
            raise BadRun(f"cannot read {folder / 'writer.json'} ({describe(error)}); restore it") from None
        self.state: Literal["open", "closed", "gone"] = "open"
        self.written = self.dropped = 0
        self.torn: list[Path] = []  # the segments that are
        self._segment = self._offset = 0

    def refresh(self) -> list[Unit]:
        """Return the units that have appeared since the last call."""
        if self.state != "open":
            return []
        # The lock comes first: whatever is read after it was free is final.
        free = files.lock(self.folder / "state", shared=True)
        if free:
            free.release()
        state = (self.folder / "state").read_bytes()
        written, self.dropped, closed = _STATE.unpack_from(state.ljust(_STATE.size, b"\0"))
        self.state = "closed" if closed else "gone" if free else "open"
        units = list(self.origin.units)
        # By number, since a listing may miss a file that is made meanwhile and yet show the next one.
        last = max((int(match[1]) for match in map(_SEGMENT.fullmatch, os.listdir(self.folder)) if match), default=-1)
        for number in range(self._segment, last + 1):
            with suppress(FileNotFoundError):  # counted and deleted
                path, offset = _segment_path(self.folder, number), self._offset if number == self._segment else 0
                found = journal.scan(path, self.name, offset, self.state != "open" or number < last)
                self._segment, self._offset = number, found.offset
                self.torn += [path] * found.torn
                written = max(written, found.announced)
                units += found.units
        self.written = max(self.written, written)
        return units

    def delete_text(self, spent: list[Unit], pending: list[Unit]) -> None:
        """Delete the segments of which nothing is left to count. A torn one keeps its header, which tells of it."""
        done = {Path(unit.path) for unit in spent if not unit.lines}.union(self.torn)
        for path in done and done - {Path(unit.path) for unit in pending}:
            if path not in self.torn:
                path.unlink(missing_ok=True)
            elif path.stat().st_size > journal.HEADER_SIZE:
                os.truncate(path, journal.HEADER_SIZE)
