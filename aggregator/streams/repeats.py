"""The fastest path: events that repeat the one before but for its text are read in C, by native/frames.c."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import pairwise

from aggregator.model.record import Packed
from aggregator.model.reply import Reply
from aggregator.streams import plain, sse
from shards.text import BAD_JSON

try:
    from shards import _native
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = True

# One comment, or one line of data with or without a name.
_EVENT = re.compile(rb"(?:(?:event: ?(?!error\r?\n)[\w.]+\r?\n)?data: ?([^\r\n]*)|:[^\r\n]*)\r?\n(\r?)\n")
# An event that is read here, alone, costs as much as this many on the general path. It stops when that has not paid.
_COST = 8
_CREDIT = 64


class Reads:
    def __init__(self, packed: Packed) -> None:
        import numpy as np  # which `import tokenlane` must not load

        self.data = packed.data
        self.times = np.add.accumulate(np.frombuffer(packed.steps, np.int64)).data
        self.ends = np.add.accumulate(np.frombuffer(packed.sizes, np.uint32).astype(np.int64)).data

    def time_at(self, size: int) -> int:
        """Return when this many bytes had come."""
        return self.times[bisect_left(self.ends, size)]

    def after(self, size: int) -> tuple[list[int], list[bytes]]:
        """Return the times and the reads, without their first bytes."""
        first = bisect_right(self.ends, size) if size else 0
        rest = bytes(self.data[size:])
        ends = [end - size for end in self.ends[first:].tolist()]
        return self.times[first:].tolist(), [rest[start:stop] for start, stop in pairwise([0, *ends])]


def add(reply: Reply, reads: Reads, add_frames: Callable[[sse.Frames], plain.Shape | None]) -> int:
    """Add events from the first on, while they mostly repeat. Return how many bytes they were."""
    at = 0
    credit = _CREDIT
    data = reads.data
    while credit > 0:
        event = _EVENT.match(data, at)
        if not event:
            break
        start = at
        at = event.end()
        credit -= _COST
        shape = add_frames(sse.Frames([reads.time_at(at - len(event[2]))], [event[1]])) if event[1] else None
        if not (shape and _fits(shape, event[1])):
            continue
        if run := _native.scan(data, reads.ends, reads.times, start, at, shape.key, shape.loose):
            last, at, text, times, sizes = run
            getattr(reply.choices[0], shape.channel).add_packed(text, times, sizes)
            if shape.has_usage:
                plain.end_run(reply, shape, bytes(data[last + event.start(1) - start : at]))
            credit += len(times) // 8
    return at


def _fits(shape: plain.Shape, frame: bytes) -> bool:
    try:
        return bool(shape.decode(frame))
    except BAD_JSON:
        return False
