"""Take a run of frames straight from their folded slots, where they differ only in their text and in what does not
matter.

A *probe* is the frame before the run with a mark in each slot. If the shape's narrow decoder takes the probe, it would
take any frame of the run, and the mark that comes out as the text tells which slot has the text.
"""

import secrets

import msgspec

from aggregator.model.reply import Reply
from aggregator.model.wire import Wire
from aggregator.streams import sse
from aggregator.streams.plain import Shape
from shards.text import BAD_JSON

# Digits pass as a string and as a number. With a slot's number after them, they are still a possible count.
_MARK = str(10**8 + secrets.randbelow(10**8))
_MOST_SLOTS = 1000


class Repeats(msgspec.Struct):
    _reply: Reply
    _wire: Wire
    _refused: list[bytes] = []

    def add(self, shape: Shape, model: bytes) -> None:
        """Add the frames that repeat the one that was just read. `model` is its data."""
        wire = self._wire
        channel = getattr(self._reply.choices[0], shape.channel)
        stretches = wire.frames.stretches()
        if not 0 < len(stretches) <= _MOST_SLOTS or stretches == self._refused or channel.so_far:
            return
        plan = _plan(shape, model, stretches)
        if not plan:
            self._refused = stretches
            return
        text, times, sizes, wire.at = wire.frames.run(*plan, wire.at, wire.times, wire.ends)
        if text:
            channel.add_packed(text, times, sizes)
            if shape.has_usage:
                usage = shape.decode(sse.split(wire.frames.last()).data[0]).usage
                self._reply.usage.update(msgspec.structs.asdict(usage))
                self._reply.run_to(0, usage.completion_tokens, True)


def _plan(shape: Shape, model: bytes, stretches: list[bytes]) -> tuple[int, bytes, int] | None:
    """Return the first arguments of `Unfold.run`."""
    marked = [b"%b%b%03d" % (stretch, _MARK.encode(), slot) for slot, stretch in enumerate(stretches[:-1])]
    probe = b"".join([*marked, stretches[-1]])
    frames = sse.split(probe)
    if len(frames.data) != 1 or frames.errors or frames.cut or frames.ends[0] < len(probe) - 1:
        return None
    try:
        shape.decode(model)
        text = shape.text(shape.decode(frames.data[0]))
    except BAD_JSON:
        return None
    spare = len(probe) - frames.ends[0]
    if _MARK not in text:
        return -1, text.encode(), spare
    is_whole = len(text) == len(_MARK) + 3
    return (int(text[-3:]), b"", spare) if is_whole else None
