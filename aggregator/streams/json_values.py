"""Cut a stream that is not server-sent events into frames: lines of JSON, or the elements of one JSON array."""

import json
import re
from bisect import bisect_left
from itertools import accumulate

from aggregator.streams.sse import Frames

_BETWEEN = re.compile(r"(?:\xef\xbb\xbf)?+[\s,\[\]]*+(?=.)")  # it fails where no value follows
_DECODER = json.JSONDecoder(strict=False)


def split(times: list[int], reads: list[bytes]) -> Frames:
    """A frame takes the time of the read that completes it."""
    joined = b"".join(reads)
    ends = list(accumulate(map(len, reads)))
    frames = Frames()
    text = joined.decode("latin-1")  # a character for each byte, so that their places agree
    stop = 0
    while gap := _BETWEEN.match(text, stop):
        start = gap.end()
        try:
            stop = _DECODER.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            stop = text.find("\n{", start) + 1 or len(text)
            frames.cut = stop == len(text)
        frames.times.append(times[bisect_left(ends, stop)])
        frames.data.append(joined[start:stop])
    return frames
