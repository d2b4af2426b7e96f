"""Cut server-sent events out of reads that may end anywhere. A frame takes the time of the read that completes it."""

import re
from bisect import bisect_left
from io import BytesIO
from itertools import accumulate, repeat
from operator import add

import msgspec

# A line's end, and the first byte of another. An event is whole at the second CR of CRLF CRLF.
_BLANK_LINE = re.compile(rb"\n[\r\n]|\r\r")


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
    joined = b"".join(reads)
    ends = list(accumulate(map(len, reads)))
    frames = Frames()
    start = 0
    for blank in _BLANK_LINE.finditer(joined):
        _event(frames, times[bisect_left(ends, blank.end())], joined[start : blank.start()])
        start = blank.end()
    whole = len(frames.data)
    _event(frames, times[-1], joined[start:])
    frames.cut = len(frames.data) > whole
    return frames


def _event(frames: Frames, time: int, event: bytes) -> None:
    data = []
    kind = b""
    for line in event.removeprefix(b"\xef\xbb\xbf").splitlines():
        name, _, value = line.partition(b":")
        if name == b"event":
            kind = value.strip()
        elif name == b"error":  # llama.cpp has sent its errors in a field of their own
            kind = name
        if name in (b"data", b"error"):
            data.append(value.removeprefix(b" "))
    if kind == b"error":
        frames.errors.append(b"\n".join(data))
    elif not data and event.lstrip().startswith(b"{") and b'"error"' in event:
        frames.errors.append(event)  # a server or a proxy has broken off with its usual error body
    elif any(data):
        frames.times.append(time)
        frames.data.append(b"\n".join(data))
