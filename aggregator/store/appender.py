"""The side that writes a writer's folder. `writers.py` reads it."""

import os
import shutil
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from aggregator.store import files, journal, packing, roster, writers
from aggregator.store.roster import Origin

_SEGMENT_BYTES = 256 << 20
_PLACES = 1 << 16  # blocks that a segment remembers, in about 14 MB
_WAITING_FILES = 64


class Appender:
    """Holds the writer's lock while it lives. Others see the folder only after `publish`.

    It always holds a second descriptor, its segment's or a spare, so that a runner which has used up the rest loses
    nothing.
    """

    def __init__(self, parent: Path, origin: Origin, deleted: bool) -> None:
        """`deleted` says that text goes once it is counted, which it does by the file."""
        self.folder = parent / f".{uuid.uuid4().hex}.tmp"
        self._origin = origin
        self._deleted = deleted
        parent.mkdir(exist_ok=True)
        self.folder.mkdir()
        try:
            roster.describe(self.folder, origin)
            (self.folder / "state").write_bytes(writers.state(0, 0, False))
            self._state = files.wait_for(self.folder / "state")
        except OSError:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise
        self._second = ExitStack()  # holds the spare or the segment, which is locked so that nobody deletes it
        self._number = self._size = 0  # of the segment
        self._enrolled = True
        self._places: packing.Places = {}
        self.written = self.dropped = 0

    def publish(self, name: str) -> None:
        self.folder = self.folder.rename(self.folder.with_name(name))
        self._enrolled = False
        self._enrol()
        if self._state.held:
            self._end_segment()

    def _enrol(self) -> None:
        with suppress(OSError):
            if not self._enrolled:
                roster.enrol(self.folder, self._origin)
                self._enrolled = True

    def append(self, batch: journal.Batch) -> None:
        """Add one unit, or raise OSError and add nothing."""
        try:
            self._write(batch)
        except OSError:
            if not self._size:
                raise
            self._end_segment()  # a limit on a file's size need not stop the next file
            self._write(batch)
        self.written += len(batch.records)
        self._end_if_due()

    def _write(self, batch: journal.Batch) -> None:
        if not self._size:
            self._second.close()
            self._segment = self._second.enter_context(files.wait_for(writers.segment_path(self.folder, self._number)))
        # Kept only if the unit is written, since later ones may point into it.
        places = self._places
        self._places = {}
        unit = memoryview(batch.seal(self.written, self._size, places))
        done = 0
        try:
            while done < len(unit):
                done += os.pwrite(self._segment.descriptor, unit[done:], self._size + done)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._segment.descriptor, self._size)
            raise
        self._size += len(unit)
        self._places = places

    def _end_if_due(self) -> None:
        """Text that is to be deleted gets a file for each unit, unless nothing is counting and the files pile up."""
        piling = self._deleted and writers.segment_path(self.folder, self._number - _WAITING_FILES).exists()
        is_full = self._size > _SEGMENT_BYTES or len(self._places) > _PLACES
        if is_full or (self._size and self._deleted and not piling):
            self._end_segment()

    def _end_segment(self) -> None:
        self._number += bool(self._size)
        self._size = 0
        self._places = {}
        self._second.close()
        with suppress(OSError):
            self._second.enter_context(files.Lock(os.open(os.devnull, os.O_RDONLY)))

    def save(self, closed: bool = False) -> None:
        os.pwrite(self._state.descriptor, writers.state(self.written, self.dropped, closed), 0)
        if not closed:
            self._enrol()
            self._end_if_due()

    def close(self, durable: bool) -> None:
        with self._state:
            self._second.close()
            self._enrol()
            paths = (*self.folder.iterdir(), self.folder, self.folder.parent)
            for path in paths if durable else ():
                with suppress(FileNotFoundError):  # counted and deleted
                    files.sync(path)
            self.save(closed=True)
            if durable:
                os.fsync(self._state.descriptor)
