"""Cut server-sent events out of reads that may end anywhere. A frame takes the time of the read that completes it."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec


class Frames(msgspec.Struct):
    times: list[int] = []
    data: list[bytes] = []
    errors: list[bytes] = []  # the data of events that call themselves errors
    cut: bool = False  # the last frame lacks its blank line


def split(times: Sequence[int], reads: Sequence[bytes]) -> Frames:
    frames = Frames()
    add_time, add_data = frames.times.append, frames.data.append
    rest: list[bytes] = []
    after_cr = False
    for time, read in zip(times, reads, strict=True):
        if after_cr and read:
            after_cr, read = False, read.removeprefix(b"\n")
        if b"\r" in read:
            after_cr, read = read.endswith(b"\r"), read.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if rest:
            if b"\n" not in read:
                rest.append(read)
                continue
            read, rest = b"".join([*rest, read]), []
        events = read.split(b"\n\n")
        if last := events.pop():
            rest = [last]
        for event in events:
            if event.startswith(b"data: ") and b"\n" not in event:
                add_time(time)
                add_data(event[6:])
            else:
                _event(frames, time, event)
    if rest:
        whole = len(frames.data)
        _event(frames, times[-1], b"".join(rest))
        frames.cut = len(frames.data) > whole
    return frames


def _event(frames: Frames, time: int, event: bytes) -> None:
    data, failed = [], False
    for line in event.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        # llama.cpp has sent its errors in a field of their own.
        failed |= name == b"error" or (name, value) == (b"event", b"error")
        if name in (b"data", b"error"):
            data.append(value)
    if failed:
        frames.errors.append(b"\n".join(data))
    elif any(data):
        frames.times.append(time)
        frames.data.append(b"\n".join(data))
