"""Cut server-sent events out of reads that may end anywhere. A frame takes the time of the read that completes it."""

from __future__ import annotations

from bisect import bisect_left
from io import BytesIO
from itertools import accumulate, repeat

import msgspec


class Frames(msgspec.Struct):
    times: list[int] = []
    data: list[bytes] = []  # may have white space at either end
    errors: list[bytes] = []  # the data of events that call themselves errors
    cut: bool = False  # the last frame lacks its blank line


def split_regular(times: list[int], reads: list[bytes], joined: bytes) -> Frames | None:
    """Split a stream whose every event is a `data` line, or an `event` and a `data` line; return None for any other.

    This equals `split`, with no Python statement a frame.
    """
    if b"\r" in joined:
        return None
    lines = BytesIO(joined).readlines()  # it finds line ends several times faster than `bytes.split`
    step = 3 if joined.startswith(b"event:") else 2
    count, odd = divmod(len(lines), step)
    if odd or lines[step - 1 :: step].count(b"\n") != count:
        return None
    if step == 3 and not all(map(_names_no_error, set(lines[::3]))):
        return None
    fields = lines[step - 2 :: step]
    data = list(map(bytes.removeprefix, fields, repeat(b"data:")))
    if sum(map(len, fields)) - sum(map(len, data)) != len(b"data:") * count:
        return None
    if len(reads) != count or not all(map(bytes.endswith, reads, repeat(b"\n\n"))):
        read_ends = list(accumulate(map(len, reads)))
        frame_ends = list(accumulate(map(len, lines)))[step - 1 :: step]
        times = list(map(times.__getitem__, map(bisect_left, repeat(read_ends), frame_ends)))
    return Frames(times, data)


def _names_no_error(line: bytes) -> bool:
    name, _, value = line.partition(b":")
    return name == b"event" and value.strip() != b"error"


def split(times: list[int], reads: list[bytes]) -> Frames:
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
    data, kind = [], b""
    for line in event.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        name, _, value = line.partition(b":")
        if name == b"event":
            kind = value.strip()
        elif name in (b"data", b"error"):
            data.append(value.removeprefix(b" "))
            kind = name if name == b"error" else kind  # llama.cpp has sent its errors in a field of their own
    if kind == b"error":
        frames.errors.append(b"\n".join(data))
    elif any(data):
        frames.times.append(time)
        frames.data.append(b"\n".join(data))
