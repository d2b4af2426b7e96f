"""Cut server-sent events out of reads that may end anywhere. A frame takes the time of the read that completes it."""

from io import BytesIO
from itertools import repeat
from operator import add

import msgspec


class Frames(msgspec.Struct):
    times: list[int] = []
    data: list[bytes] = []  # may have white space at either end
    errors: list[bytes] = []  # the data of events that call themselves errors
    cut: bool = False  # the last frame lacks its blank line


def split_regular(times: list[int], reads: list[bytes], joined: bytes) -> Frames | None:
    """Split a stream whose every event is a `data` line, or an `event` and a `data` line; return None for any other.

    This equals `split`, and is several times faster.
    """
    lines = BytesIO(joined).readlines()  # it finds line ends four times faster than `bytes.split`
    blank = b"\r\n" if b"\r" in joined else b"\n"
    step = 3 if joined.startswith(b"event:") else 2
    count, odd = divmod(len(lines), step)
    if odd or lines[step - 1 :: step].count(blank) != count:
        return None
    if blank != b"\n" and (joined.count(b"\r") != len(lines) or not all(map(bytes.endswith, lines, repeat(blank)))):
        return None
    data = list(map(bytes.removeprefix, lines[step - 2 :: step], repeat(b"data:")))
    framing = len(b"data:" + blank)
    sizes = [len(item) + framing for item in data]
    if step == 3:
        if not all(map(_names_no_error, set(lines[::3]))):
            return None
        sizes = list(map(add, sizes, map(len, lines[::3])))
    if sum(sizes) != len(joined):  # some line had no "data:" to remove
        return None
    read_sizes = list(map(len, reads))
    return Frames(times if read_sizes == sizes else _completed(times, read_sizes, sizes, len(blank) - 1), data)


def _completed(times: list[int], read_sizes: list[int], sizes: list[int], spare: int) -> list[int]:
    """Return the time at which each frame had come, but for its last `spare` bytes."""
    completed = []
    at = -1
    ahead = spare
    for size in sizes:
        ahead -= size
        while ahead < 0:
            at += 1
            ahead += read_sizes[at]
        completed.append(times[at])
    return completed


def _names_no_error(line: bytes) -> bool:
    name, _, value = line.partition(b":")
    return name == b"event" and value.strip() != b"error"


def split(times: list[int], reads: list[bytes]) -> Frames:
    frames = Frames()
    add_time = frames.times.append
    add_data = frames.data.append
    rest: list[bytes] = []
    after_cr = False
    for time, read in zip(times, reads, strict=True):
        if after_cr and read:
            after_cr = False
            read = read.removeprefix(b"\n")
        if b"\r" in read:
            after_cr = read.endswith(b"\r")
            read = read.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if rest:
            if b"\n" not in read:
                rest.append(read)
                continue
            read = b"".join([*rest, read])
            rest = []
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
    data = []
    kind = b""
    for line in event.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        name, _, value = line.partition(b":")
        if name == b"event":
            kind = value.strip()
        elif name in (b"data", b"error"):
            data.append(value.removeprefix(b" "))
            kind = name if name == b"error" else kind  # llama.cpp has sent its errors in a field of their own
    if kind == b"error":
        frames.errors.append(b"\n".join(data))
    elif not data and event.lstrip().startswith(b"{") and b'"error"' in event:
        frames.errors.append(event)  # a server or a proxy has broken off with its usual error body
    elif any(data):
        frames.times.append(time)
        frames.data.append(b"\n".join(data))
