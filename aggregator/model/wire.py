"""A reply's raw bytes and their times, folded: of each frame, only what differs from the one before is kept.

native/fold.h does the work. A *frame* here ends at a blank line or, in a stream of JSON lines, at a line's end.
"""

from bisect import bisect_left
from itertools import pairwise
from typing import TYPE_CHECKING

import msgspec

from aggregator.model.record import Folded, Record

try:
    from shards._native import Fold, Unfold, times_and_ends
except ImportError:
    if not TYPE_CHECKING:
        from aggregator.model.without_extension import Fold, Unfold, times_and_ends

__all__ = ["BLOCK", "Fold", "Wire", "fold", "with_fold"]

# A long reply is unfolded about this many bytes at a time, since cumulative frames may come to gigabytes.
BLOCK = 1 << 20


def fold(times: list[int], reads: list[bytes]) -> Folded:
    folding = Fold()
    folding._feed_all(times, reads)
    return Folded(*folding._folded())


def with_fold(record: Record) -> Record:
    """Return it with the raw reads among its parts folded."""
    parts = record.parts or []
    kinds = set(map(type, parts))
    if bytes not in kinds:
        return record
    if kinds == {bytes}:
        return msgspec.structs.replace(record, times=[], parts=[], folded=fold(record.times, parts))
    raw = [at for at, part in enumerate(parts) if type(part) is bytes]
    parsed = [at for at, part in enumerate(parts) if type(part) is not bytes]
    return msgspec.structs.replace(
        record,
        times=[record.times[at] for at in parsed],
        parts=[parts[at] for at in parsed],
        folded=fold([record.times[at] for at in raw], [parts[at] for at in raw]),
    )


class Wire:
    """Reads a folded reply from its start."""

    def __init__(self, folded: Folded) -> None:
        times, ends = times_and_ends(folded.reads)
        self.times = memoryview(times).cast("q")  # of each read
        self.ends = memoryview(ends).cast("q")  # how many bytes had come with each
        self.frames = Unfold(folded.frames)
        self.at = 0
        self._folded = folded

    @property
    def left(self) -> int:
        return self._folded.size - self.at

    def start(self, least: int) -> bytes:
        """Return its first frames, and stay where it is."""
        return Unfold(self._folded.frames).read(least)

    def read(self, least: int) -> bytes:
        """Return whole frames, until there are this many bytes or no more frames."""
        data = self.frames.read(least)
        self.at += len(data)
        return data

    def time_at(self, size: int) -> int:
        """Return when this many bytes had come."""
        return self.times[bisect_left(self.ends, size)]

    def reads(self, start: int) -> tuple[list[int], list[int]]:
        """Return the time and the size of each read, or part of one, from `start` to where it is now."""
        first = bisect_left(self.ends, start + 1) if start else 0
        stop = bisect_left(self.ends, self.at) + 1 if self.left else len(self.ends)
        ends = [start, *self.ends[first : stop - 1], self.at]
        return self.times[first:stop].tolist(), [end - before for before, end in pairwise(ends)]
