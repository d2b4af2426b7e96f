"""What stands in for the C extension's `Fold` and `Unfold`. It reads any folded stream, and writes its own unfolded."""

from array import array
from collections import deque
from collections.abc import Iterator
from io import BytesIO
from itertools import accumulate
from time import monotonic_ns
from typing import Any

from aggregator.model.record import TIME_LIMIT


def _written(*numbers: int) -> bytes:
    data = bytearray()
    for number in numbers:
        while number > 127:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    return bytes(data)


def _numbers(stream: BytesIO) -> Iterator[int]:
    number = shift = 0
    while byte := stream.read(1):
        number |= (byte[0] & 127) << shift
        shift += 7
        if byte[0] < 128:
            yield number
            number = shift = 0


class Fold:
    __slots__ = ("_reads",)

    def __init__(self) -> None:
        self._reads: Any = []  # times and reads by turns. One `+=` adds both at once, from any thread.

    def feed(self, data: bytes | bytearray | memoryview | str, t_ns: int | None = None) -> None:
        """Record raw bytes of the reply, cut anywhere."""
        now = monotonic_ns() if t_ns is None else t_ns
        if type(data) is bytes and type(now) is int and abs(now) < TIME_LIMIT:
            self._reads += (now, data)
        else:
            self._feed_other(data, now)  # type: ignore[attr-defined]

    def _feed_all(self, times: list[int], reads: list[bytes]) -> None:
        for pair in zip(times, reads, strict=True):
            self._reads += pair

    def _folded(self) -> tuple[bytes, bytes, int]:
        """All the bytes are one frame."""
        events = list(self._reads)
        data = b"".join(events[1::2])
        events[1::2] = map(len, events[1::2])
        steps = [now - before for now, before in zip(events, [0, 0, *events], strict=False)]
        reads = _written(*[step << 1 ^ step >> 63 for step in steps])
        return reads, _written(0, 1, 0, 0, len(data) + 1) + data, len(data)

    def _close(self) -> None:
        self._reads = deque(maxlen=0)


def times_and_ends(reads: bytes) -> tuple[bytes, bytes]:
    steps = [number >> 1 ^ -(number & 1) for number in _numbers(BytesIO(reads))]
    sizes = accumulate(steps[1::2])
    return array("q", accumulate(steps[::2])).tobytes(), array("q", accumulate(sizes)).tobytes()


def _frames(stream: BytesIO) -> Iterator[bytes]:
    numbers = _numbers(stream)
    parts = [b""]  # of the latest frame: the bytes that stay and those of a slot, by turns
    for number in numbers:
        if not number:
            before = BytesIO(b"".join(parts))
            parts = [before.read(next(numbers)) for _ in range(2 * next(numbers))]
            parts.append(before.read())
            number = next(numbers)
        parts[1] = stream.read(number - 1)
        for slot in range(3, len(parts), 2):
            parts[slot] = stream.read(next(numbers) - 1)
        yield b"".join(parts)


class Unfold:
    def __init__(self, frames: bytes) -> None:
        self._frames = _frames(BytesIO(frames))

    def read(self, least: int) -> bytes:
        found = []
        for frame in self._frames:
            found.append(frame)
            least -= len(frame)
            if least <= 0:
                break
        return b"".join(found)

    def stretches(self) -> list[bytes]:
        """It takes no runs."""
        return []
