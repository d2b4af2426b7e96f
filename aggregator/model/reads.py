"""A long stream's reads as three columns, which compress well and need no Python object for each read."""

from array import array
from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import Any

import msgspec

FEWEST = 16  # reads that are worth packing


class Packed(msgspec.Struct, array_like=True, gc=False):
    steps: bytes  # an int64 for each read: its time, less that of the one before
    sizes: bytes  # a uint32 for each read
    data: memoryview  # all of them, joined


def pack(times: list[int], reads: list[Any]) -> Packed | None:
    """Return None unless the reads are many, and all are bytes, and every time is one that a record may have."""
    import numpy as np

    if len(reads) < FEWEST or type(reads[0]) is not bytes or len(times) != len(reads):
        return None
    try:
        data, steps = b"".join(reads), np.frombuffer(array("q", times), np.int64)
    except (TypeError, OverflowError):
        return None
    if max(-int(steps.min()), int(steps.max())) >= 1 << 62:
        return None
    steps[1:] -= steps[:-1].copy()
    return Packed(steps.tobytes(), array("I", list(map(len, reads))).tobytes(), memoryview(data))


class Reads:
    __slots__ = ("data", "ends", "times")

    def __init__(self, packed: Packed) -> None:
        import numpy as np

        self.data = packed.data
        self.times = np.add.accumulate(np.frombuffer(packed.steps, np.int64)).data
        self.ends = np.add.accumulate(np.frombuffer(packed.sizes, np.uint32).astype(np.int64)).data

    def time_at(self, size: int) -> int:
        """Return when this many bytes had come."""
        return self.times[bisect_left(self.ends, size)]

    def after(self, size: int) -> tuple[list[int], list[bytes]]:
        """Return the times and the reads, without their first bytes."""
        first, rest = bisect_right(self.ends, size) if size else 0, bytes(self.data[size:])
        ends = [end - size for end in self.ends[first:].tolist()]
        return self.times[first:].tolist(), [rest[start:stop] for start, stop in pairwise([0, *ends])]
