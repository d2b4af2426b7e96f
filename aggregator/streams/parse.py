"""Read a record's reply. Frames are recognized by their own shape, whatever the request's."""

import re
from functools import cached_property
from typing import Any

import msgspec

from aggregator.model.record import Record
from aggregator.model.reply import Reply
from aggregator.model.row import STREAM_CUT, STREAM_CUT_MESSAGE
from aggregator.streams import openai, plain, repeats, sse
from aggregator.streams.dialect import Dialect
from aggregator.streams.dialects import DIALECTS
from shards.errors import describe
from shards.text import ANY, BAD_JSON, loads

_FRAME = msgspec.json.Decoder(openai.Frame)
_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?=\{)")
# What reading JSON of another shape than its API's raises.
_UNREADABLE = (*BAD_JSON, TypeError, AttributeError, KeyError)
_ENVELOPE = frozenset({"id", "object", "created", "model", "choices", "usage", "error", "system_fingerprint"})
_KEEP_ALIVE = ("ping", "keepalive", "keep-alive", "heartbeat")
# Frames that hold no JSON and no output. The date is the ping of sse-starlette's older releases.
_IDLE = re.compile("|".join(("", *_KEEP_ALIVE, r"\d{4}-\d\d-\d\d [\d:.+]+")).encode())
# Looking for repeats costs about as much as decoding this many frames. It stops when it has not paid.
_LOOK, _CREDIT = 32, 128


def parse(record: Record) -> Reply:
    reader = _Reader()
    reply, parts = reader.reply, record.parts or []
    kinds = set(map(type, parts))
    if kinds == {str} and all(parts):
        content = reply.choices[0].content
        content.times, content.texts = record.times, parts
    elif kinds == {bytes}:
        reader.raw(record, record.times, parts)
    elif parts:
        reader.mixed(record, parts)
    if record.response is not None and not reply.choices:
        reader.response(record, record.response)
    elif record.response is not None:
        # A client's summary of a stream: its text has been counted, but its usage may be new.
        summary = _Reader()
        summary.response(record, record.response)
        reply.usage = summary.reply.usage if summary.reply.usage.output is not None else reply.usage
    if record.usage is not None:
        try:
            reply.usage.update(loads(record.usage, ANY))
        except BAD_JSON:
            reply.problem = "the usage is not JSON"
    if record.finish_reason:
        reply.finish(record.finish_reason)
    if not parts and record.response is None and (record.parts is None or reply.usage.output):
        reply.has_text = False
    return reply


def is_whole(received: bytes) -> bool:
    """Tell from its last frames whether a reply had come to its end, so that hanging up lost no output."""
    start = len(received)
    for _ in range(4):  # a finish reason, usage and [DONE], and one frame of any choice that goes on
        start = max(received.rfind(b"\ndata:", 0, start), 0)
    reply = parse(Record(times=[0], parts=[received[start:]], cancelled=True))
    if not reply.streamed:
        return not reply.problem
    return bool(reply.done or reply.error or (reply.ended and all(it.finished for it in reply.choices.values())))


class _Reader:
    """Hands each frame to the API whose shape it has."""

    def __init__(self) -> None:
        self.reply = Reply()
        self._errors: list[bytes] = []
        self._dialects: dict[type[Dialect], Dialect] = {}

    @cached_property
    def _chat(self) -> openai.Chat:
        return openai.Chat(self.reply)

    def mixed(self, record: Record, parts: list[object]) -> None:
        reply, times, reads = self.reply, [], []
        for time, part in zip(record.times, parts, strict=True):
            if type(part) is bytes:
                times.append(time)
                reads.append(part)
            elif type(part) is str:
                if part:
                    reply.choices[0].content.add(time, part)
            else:
                try:
                    self._chat.delta(reply.choices[0], time, msgspec.convert(part, openai.Delta))
                except _UNREADABLE as error:
                    reply.problem = f"a chunk cannot be read: {describe(error)}"
        if reads:
            self.raw(record, times, reads)

    def raw(self, record: Record, times: list[int], reads: list[bytes]) -> None:
        reply, joined = self.reply, b"".join(reads)
        if body := _JSON.match(joined):
            self.response(record, joined[body.end() :])
            return
        if (record.status or 0) >= 400 and b"data:" not in joined:
            self.response(record, joined)
            return
        if at := self._repeated(times, reads):
            times, reads = times[at:], reads[at:]
            joined = b"".join(reads)
        self._frames(sse.split_regular(times, reads, joined) or sse.split(times, reads))
        for error in self._errors:
            reply.fail(error)
        if not (reply.ended or record.finish_reason or record.cancelled):
            reply.fail(STREAM_CUT_MESSAGE, STREAM_CUT)

    def response(self, record: Record, body: bytes) -> None:
        reply = self.reply
        reply.streamed = False
        try:
            self._frame(record.end_ns, body)
        except _UNREADABLE as error:
            if (record.status or 0) >= 400:
                reply.fail(body.strip())
            else:
                reply.problem = f"the response cannot be read ({describe(error)})"
        reply.has_text &= bool(reply.choices)

    def _repeated(self, times: list[int], reads: list[bytes]) -> int:
        """Add reads from the first on, while they are whole frames that mostly repeat. Return how many."""
        at, credit = 0, _CREDIT
        while credit > 0 and len(reads) - at > _LOOK and reads[at].endswith((b"\n\n", b"\n\r\n")):
            frames = sse.split(times[at : at + 1], reads[at : at + 1])
            shape, at = self._frames(frames), at + 1
            alone = len(frames.data) == 1 and not frames.errors
            count = repeats.add(self.reply, shape, times, reads, at) if shape and alone else 0
            at, credit = at + count, credit + count - _LOOK
        return at

    def _frames(self, frames: sse.Frames) -> plain.Shape | None:
        """Add frames, and return the shape of a run that may follow them."""
        times, data, at, shape = frames.times, frames.data, 0, None
        self._errors += frames.errors
        rest = iter(data)  # it stays one frame ahead of `at`
        next(rest, None)
        while at < len(data):
            try:
                shape = self._frame(times[at], data[at])
            except _UNREADABLE as error:
                shape = None
                if not (frames.cut and at == len(data) - 1):
                    self.reply.problem = f"a frame cannot be read ({describe(error)})"
            at += 1
            if shape:
                at += plain.add_run(self.reply, shape, frames, rest, at)
            else:
                next(rest, None)
        return shape

    def _frame(self, time: int, data: bytes) -> plain.Shape | None:
        """Add a frame or a whole response, and return the shape of a run that may follow it."""
        data = data.strip()
        if data == b"[DONE]":
            self.reply.close()
            return None
        if not data.startswith(b"{") and self.reply.streamed and _IDLE.fullmatch(data):
            return None
        frame = _decode(data, _FRAME)
        if frame.choices is not None:
            self._chat.frame(time, frame)
            return openai.shape(frame)
        value = _decode(data, ANY)
        for dialect in DIALECTS:
            if dialect.owns(value):
                if frame.error:
                    self.reply.fail(frame.error)
                if dialect not in self._dialects:
                    self._dialects[dialect] = dialect(self.reply)
                return self._dialects[dialect].add(time, value)
        kind = value.get("type")
        if frame.error or "error" in (kind, value.get("object")):
            self.reply.fail(frame.error or value)
        elif frame.usage:
            self._chat.frame(time, frame)
        elif not (self.reply.streamed and (kind in _KEEP_ALIVE or value.keys() <= _ENVELOPE)):
            raise ValueError("it has the shape of no known API")
        return None


def _decode(data: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
    try:
        return decoder.decode(data)
    except BAD_JSON:
        # A stream is decoded with replacement, as the SSE standard says.
        return loads(data.decode(errors="replace"), decoder)
