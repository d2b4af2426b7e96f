"""Cut a stream that is not server-sent events into frames: lines of JSON, or the elements of one JSON array."""

import json
import re

from aggregator.streams.sse import Frames

_BETWEEN = re.compile(r"(?:\xef\xbb\xbf)?+[\s,\[\]]*+(?=.)")  # it fails where no value follows
_DECODER = json.JSONDecoder(strict=False)


def split(data: bytes) -> Frames:
    frames = Frames()
    text = data.decode("latin-1")  # a character for each byte, so that their places agree
    stop = 0
    while gap := _BETWEEN.match(text, stop):
        start = gap.end()
        try:
            stop = _DECODER.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            stop = text.find("\n{", start) + 1 or len(text)
            frames.cut = stop == len(text)
        frames.ends.append(stop)
        frames.data.append(data[start:stop])
    return frames
