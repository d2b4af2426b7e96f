"""Who has written to a run. Each writer is described twice: in its own folder, and in the run's `roster`."""

import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from aggregator.store import files, seal
from aggregator.store.about import About
from aggregator.store.journal import Unit

_NAME = re.compile(r"[0-9a-f]{32}|file")  # the second is of a temporary run's only input


class Origin(msgspec.Struct):
    source: str | None = None  # an imported file's name
    host: str | None = None
    pid: int | None = None
    clock: str | None = None  # writers with one clock have one time axis
    wall_offset_ns: int | None = None  # wall-clock time less monotonic time
    session: str | None = None  # shared by writers that had the run open together; a run that is used again has several
    ancestors: list[int] = []  # the process ids of its parent, of the parent of that, and so on
    units: list[Unit] = []  # of a file that is counted in place
    failure: str | None = None  # how the command that a proxy ran has failed
    about: About = msgspec.field(default_factory=About)


def here(session: str | None, about: About) -> Origin:
    clock = socket.gethostname()
    # Containers on one machine have different names and the same clock, unless a time namespace shifts it.
    with suppress(FileNotFoundError, PermissionError):
        clock = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        clock += " " + " ".join(Path("/proc/self/timens_offsets").read_text().split())
    offset = time.time_ns() - time.monotonic_ns()
    return Origin(None, socket.gethostname(), os.getpid(), clock, offset, session, _ancestors(), about=about)


def _ancestors() -> list[int]:
    with suppress(psutil.Error, OSError):
        return [process.pid for process in psutil.Process(os.getpid()).parents()]
    return [os.getppid()]


class Session:
    """Writers that have a run open share a lock on its `session` file. One that finds itself alone writes a new id."""

    def __init__(self, run: Path, about: About) -> None:
        self._about = about
        self.id: str | None = None  # a forked child keeps it, even if its parent has left
        self._path = run / "session"
        self._lock: files.Lock | None = None
        self._origins: dict[str, Origin | None] = {}  # each is read once, though every drain and `get` asks

    def join(self) -> Origin:
        if not (self._lock and self._lock.held):
            if alone := files.lock(self._path):
                with alone:
                    os.pwrite(alone.descriptor, (self.id or uuid.uuid4().hex).encode(), 0)
            # Another may have been alone meanwhile, so the id is settled only under the shared lock.
            self._lock = files.wait_for(self._path, shared=True)
            self.id = self.id or os.pread(self._lock.descriptor, 32, 0).decode(errors="replace")
        return here(self.id, self._about)

    def children(self) -> Iterator[str]:
        """Name the writers of this session whose processes descend from this one."""
        run = self._path.parent
        for name in names(run, run / "writers"):
            found = self._origins.get(name) or origin(run / "writers" / name)
            self._origins[name] = found
            if (
                found
                and (found.session, found.host) == (self.id, socket.gethostname())
                and os.getpid() in found.ancestors
            ):
                yield name

    def leave(self) -> None:
        if self._lock:
            self._lock.release()


def entry(folder: Path) -> Path:
    return folder.parent.parent / "roster" / f"{folder.name}.json"


def describe(folder: Path, origin: Origin) -> None:
    (folder / "writer.json").write_bytes(seal.sealed_json(origin))


def enrol(folder: Path, origin: Origin) -> None:
    """Call this once the folder has its name, so that the roster never lists one that is yet to come."""
    entry(folder).parent.mkdir(exist_ok=True)
    with files.replacing(entry(folder)) as scratch:
        scratch.write_bytes(seal.sealed_json(origin))


def amend(folder: Path, origin: Origin) -> None:
    """Describe a writer anew. While one copy is being written, the other stands."""
    enrol(folder, origin)
    describe(folder, origin)


def origin(folder: Path) -> Origin | None:
    for path in (folder / "writer.json", entry(folder)):
        with suppress(*files.ABSENT, msgspec.DecodeError, UnicodeDecodeError):
            data = path.read_bytes()
            if seal.is_intact(data) is not False:
                found = msgspec.json.decode(data, type=Origin)
                if found.source or (found.clock and found.wall_offset_ns is not None):
                    return found
    return None


def names(run: Path, rows: Path) -> list[str]:
    """Name every writer of which there is a trace. Whatever else has strayed among them is passed over."""
    traces = {name.removesuffix(".json") for name in files.listing(run / "roster")}
    for folder in (rows, run / "writers"):
        traces |= {name for name in set(files.listing(folder)) - traces if not (folder / name).is_file()}
    return sorted(filter(_NAME.fullmatch, traces))
