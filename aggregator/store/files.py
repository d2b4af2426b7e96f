"""Locks that die with their process, files that appear whole or not at all, and temporary folders."""

from __future__ import annotations

import fcntl
import functools
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_held: set[Lock] = set()


class Lock(AbstractContextManager[Any]):
    """An flock. The kernel frees it when its holder dies, however that happens."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        _held.add(self)

    @property
    def held(self) -> bool:
        return self in _held

    def release(self) -> None:
        if self.held:
            # Closing alone frees nothing while a child that was forked a moment ago still has the descriptor.
            with suppress(OSError):
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            self.disown()

    def __exit__(self, *_: object) -> None:
        self.release()

    def disown(self) -> None:
        _held.remove(self)
        os.close(self.descriptor)
        self.descriptor = -1  # its number may soon be another file's


def wait_for(path: Path, *, shared: bool = False, flags: int = 0) -> Lock:
    """Take a lock. A shared one needs only to read a file that exists."""
    taken = Lock(os.open(path, os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT, 0o666))
    try:
        fcntl.flock(taken.descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | flags)
    except BaseException:
        taken.release()
        raise
    return taken


def lock(path: Path, *, shared: bool = False) -> Lock | None:
    """Return the lock, or None if another holds it."""
    with suppress(BlockingIOError):
        return wait_for(path, shared=shared, flags=fcntl.LOCK_NB)
    return None


def is_locked(path: Path) -> bool:
    """Tell whether someone holds a file alone, as its writer does."""
    if free := lock(path, shared=True):
        free.release()
    return not free


def reading(path: Path) -> AbstractContextManager[object]:
    """Share a lock for a block, if its file exists."""
    with suppress(*ABSENT):
        return wait_for(path, shared=True)
    return nullcontext()


def _disown_all() -> None:
    """A forked child shares its parent's locks, and would make a dead parent look alive."""
    for held in list(_held):
        held.disown()


os.register_at_fork(after_in_child=_disown_all)


def listing(folder: Path) -> list[str]:
    with suppress(*ABSENT):
        return os.listdir(folder)
    return []


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` if the block succeeds."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        if durable:
            sync(scratch)
        scratch.replace(path)
        if durable:
            sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


class Scratch:
    """A temporary run directory, which lasts as long as this object, and which a forked child leaves alone."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tokenlane-"))
        self.remove = functools.partial(_remove, self.path, os.getpid())
        weakref.finalize(self, self.remove)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        moved = path.with_suffix(".tmp")
        with suppress(OSError):
            path.rename(moved)  # so that a drain which is still at work can add nothing
        for folder in (moved, path):
            shutil.rmtree(folder, ignore_errors=True)
