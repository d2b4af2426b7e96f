"""Requests of forked children that have no journal yet. Their parent reports them as dropped until they have one."""

import mmap
import os

_SLOTS = 1024


class Strays:
    """Memory that a fork shares. Each process adds to the slot that its id picks."""

    def __init__(self) -> None:
        self._slots = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("q")
        self._mine = 0

    def set(self, count: int) -> None:
        self._slots[os.getpid() % _SLOTS] += count - self._mine
        self._mine = count

    def forked(self) -> None:
        self._mine = 0

    def total(self) -> int:
        return sum(self._slots)
