"""The fastest path: reads that repeat the frame before them, byte for byte, but for its text."""

import re
from typing import Annotated

import msgspec

from aggregator.model.reply import Reply
from aggregator.streams import sse
from aggregator.streams.plain import Shape
from shards.text import BAD_JSON

_TEXTS = msgspec.json.Decoder(list[Annotated[str, msgspec.Meta(min_length=1)]])
_TEXT = re.compile(rb'"(?:content|reasoning|reasoning_content|text|thinking|delta)": ?"((?:[^"\\]|\\.)+)"')
# A batch with one odd read in it is work lost, about 0.1 µs a read.
_BATCH = 256


def add(reply: Reply, shape: Shape, times: list[int], reads: list[bytes], start: int) -> int:
    """Add reads from `start` on while they repeat the one before it, which is one frame. Return how many did."""
    channel, model = getattr(reply.choices[0], shape.channel), reads[start - 1]
    if not (found := _TEXT.search(model)):
        return 0
    before, after = model[: found.start(1)], model[found.end(1) :]
    if _text(shape, before + found[1] + b"?" + after) != channel.texts[-1] + "?":
        return 0  # that string is not the frame's text, or the frame has more to it
    at, size = start, _BATCH
    while size and (batch := reads[at : at + size]):
        if texts := _texts(batch, before, after):
            channel.texts += texts
            at += len(batch)
        else:
            size = len(batch) // 2
    channel.times += times[start:at]
    return at - start


def _text(shape: Shape, read: bytes) -> str | None:
    try:
        return next(shape.texts(map(shape.decode, sse.split([0], [read]).data)), None)
    except BAD_JSON:
        return None


def _texts(batch: list[bytes], before: bytes, after: bytes) -> list[str] | None:
    if not (batch[-1].startswith(before) and batch[-1].endswith(after) and batch[0].startswith(before)):
        return None
    middle = slice(len(before), -len(after))
    inner = [read[middle] for read in batch]
    if not b"".join(batch).startswith((after + before).join(inner), len(before)):
        return None
    try:
        # No JSON string holds a raw line end, so none can span two reads; equal counts then mean one in each.
        texts = _TEXTS.decode(b'["%b"]' % b'",\n"'.join(inner))
    except BAD_JSON:
        return None
    return texts if len(texts) == len(batch) else None
