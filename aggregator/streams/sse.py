"""Cut server-sent events out of a stream's bytes."""

import re

import msgspec

# A line's end, and the first byte of another. An event is whole at the second CR of CRLF CRLF.
_BLANK_LINE = re.compile(rb"\n[\r\n]|\r\r")


class Frames(msgspec.Struct):
    ends: list[int] = []  # how many of the bytes complete each frame
    data: list[bytes] = []  # may have white space at either end
    errors: list[bytes] = []  # the data of events that call themselves errors
    cut: bool = False  # the last frame lacks its blank line


def split(data: bytes) -> Frames:
    line, _, rest = data.partition(b"\n")
    if rest == b"\n" and data.startswith(b"data: {") and b"\r" not in data:  # as nearly all are
        return Frames([len(data)], [line.removeprefix(b"data: ")])
    frames = Frames()
    start = 0
    for blank in _BLANK_LINE.finditer(data):
        _event(frames, blank.end(), data[start : blank.start()])
        start = blank.end()
    if start < len(data):
        whole = len(frames.data)
        _event(frames, len(data), data[start:])
        frames.cut = len(frames.data) > whole
    return frames


def _event(frames: Frames, end: int, event: bytes) -> None:
    event = event.lstrip(b"\r\n")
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
        frames.ends.append(end)
        frames.data.append(b"\n".join(data))
