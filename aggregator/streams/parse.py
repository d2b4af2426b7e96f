"""Read a record's reply. Frames are recognized by their own shape, whatever the request's."""

import re
from typing import TypeVar, cast

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Folded, Record
from aggregator.model.reply import Channel, Reply
from aggregator.model.wire import BLOCK, Wire, with_fold
from aggregator.streams import account, in_content, json_values, openai, plain, sse
from aggregator.streams.dialect import Dialect, choices_asked
from aggregator.streams.dialects import DIALECTS
from aggregator.streams.repeats import Repeats
from aggregator.streams.unread import Unread, layout
from shards.errors import describe
from shards.text import ANY, BAD_JSON, Json, loads

D = TypeVar("D", bound=Dialect)

_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?=\{|\[\s*\{)")
# JSON that comes piece by piece: a line for each frame, or Gemini's one array of them.
_STREAMED = re.compile(rb'\{[^\n]*(?:\}\r?\n\s*\{|"done": ?false)|\[\s*\{\s*"(?:candidates|usageMetadata)"')
_EVENTS = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:$|:|data|event|id:|retry|error|d?a?t?$)")
_SHOWN = 60  # bytes of a frame that no dialect knows
# What reading JSON of another shape than its API's raises.
_UNREADABLE = (*BAD_JSON, TypeError, AttributeError, KeyError)
_ENVELOPE = frozenset({"id", "object", "created", "model", "choices", "usage", "error", "system_fingerprint"})
_ENVELOPE_FIELDS = layout(" ".join(_ENVELOPE) + " obfuscation p")
_KEEP_ALIVE = ("ping", "keepalive", "keep-alive", "heartbeat")
# Frames that hold no JSON and no output. The date is the ping of sse-starlette's older releases.
_IDLE = re.compile("|".join(("", *_KEEP_ALIVE, r"\d{4}-\d\d-\d\d [\d:.+]+")).encode())


def parse(record: Record, body: Json | None = None) -> Reply:
    """`body` is the request's. Without it, a prompt that the server echoes stays in the content."""
    body = body or {}
    reader = _Reader(record, body)
    reader.stream()
    if body and _index_drifts(reader.reply, body):
        reader = _Reader(record, body, one_choice=True)
        reader.stream()
    reply = reader.reply
    if record.response is not None and not reply.choices:
        reader.response(record.response)
    elif record.response is not None:
        # A client's summary of a stream: its text has been counted, but its usage may be new.
        summary = _Reader(record, {})
        summary.response(record.response)
        if summary.reply.usage.output is not None:
            reply.usage = summary.reply.usage
        if reply.account.id is None:
            reply.account = summary.reply.account
    if reply.by_choice:
        reply.usage.take(None, sum(choice.running or 0 for choice in reply.choices.values()))
    if record.usage is not None:
        try:
            reply.usage.update(loads(record.usage, ANY))
        except BAD_JSON:
            reply.problem = "the usage is not JSON"
    for choice in reply.choices.values():
        choice.content = in_content.only_new(choice.content, reply.usage.output)
        choice.reasoning = in_content.only_new(choice.reasoning, reply.usage.output)
        for call in choice.calls.values():
            call.arguments = in_content.only_new(call.arguments, None)
    if body.get("echo"):
        in_content.remove_echo(reply, body)
    if record.finish_reason:
        reply.finish(record.finish_reason)
    if not (record.parts or record.folded) and record.response is None:
        _judge_silence(record, reply)
    if reply.usage.output == 0 and reply.has_output():
        reply.usage.output = None  # from before the first token
    return reply


def _index_drifts(reply: Reply, body: Json) -> bool:
    """Some servers raise a choice's index with each chunk. Real choices would each have finished."""
    if len(reply.choices) < 2 or choices_asked(body) > 1:
        return False
    return sum(choice.finish_ns is not None for choice in reply.choices.values()) < 2


def _judge_silence(record: Record, reply: Reply) -> None:
    """The record has nothing of a reply. Either that was not kept, or the server sent a status and no more."""
    is_explained = reply.ended or record.cancelled or record.outline
    if record.parts is None or reply.usage.output:
        reply.has_text = False
    elif 200 <= (record.status or 0) < 400 and not is_explained:
        reply.fail(code=Code.STREAM_CUT)


def is_whole(folded: Folded) -> bool:
    """Tell from its last frames whether a reply had come to its end, so that hanging up lost no output."""
    wire = Wire(folded)
    received = wire.read(BLOCK)
    is_lines = received.startswith(b"{") and b"}\n{" in received
    opening = b"\n{" if is_lines else b"\ndata:"
    if opening not in received:
        received += wire.read(wire.left)
    while wire.left:
        received = received[-BLOCK:] + wire.read(BLOCK)
    start = len(received)
    for _ in range(4):  # a finish reason, usage and [DONE], and one frame of any choice that goes on
        start = max(received.rfind(opening, 0, start), 0)
    reply = parse(Record(times=[0], parts=[received[start:]], cancelled=True))
    if not reply.streamed:
        return not reply.problem
    all_finished = reply.ended and all(choice.finish_ns is not None for choice in reply.choices.values())
    return bool(reply.done or reply.error or all_finished)


class _Reader:
    """Hands each frame to the API whose shape it has."""

    def __init__(self, record: Record, body: Json, one_choice: bool = False) -> None:
        self.reply = Reply()
        self._record = record
        self._body = body
        self._one_choice = one_choice
        self._refused = (record.status or 0) >= 400
        self._unread = Unread(self.reply)
        self._cut = False  # within its last frame
        self._errors: list[bytes] = []
        self._dialects: dict[type[Dialect], Dialect] = {}

    def _dialect(self, kind: type[D]) -> D:
        if kind not in self._dialects:
            self._dialects[kind] = kind(self.reply, self._body)
            self.reply.api = self.reply.api or kind.name
        return cast(D, self._dialects[kind])

    def stream(self) -> None:
        """Add the chunks that the runner has parsed, and then the raw reads."""
        record = self._record
        if record.parts and set(map(type, record.parts)) == {str} and all(record.parts):
            self.reply.choices[0].content = Channel(record.times.copy(), record.parts.copy())
        elif record.parts:
            record = with_fold(record)
            self._parts(record)
        if record.folded:
            self._raw(Wire(record.folded))

    def _parts(self, record: Record) -> None:
        reply = self.reply
        for time, part in zip(record.times, record.parts or (), strict=True):
            if type(part) is not str:
                try:
                    self._dialect(openai.Chat).delta(reply.choices[0], time, msgspec.convert(part, openai.Delta))
                    self._unread.check(time, part, openai.DELTA_FIELDS)
                except _UNREADABLE as error:
                    reply.cannot_read(time, f"a chunk cannot be read: {describe(error)}")
            elif part:
                reply.choices[0].content.add(time, part)
            elif not record.folded:
                reply.choices[0].empty_chunks.append(time)
        reply.api = None  # the runner has parsed these, and cannot say which choice each is of

    def _raw(self, wire: Wire) -> None:
        reply = self.reply
        record = self._record
        start = wire.start(1)
        if not start.startswith((b"data:", b"event:")):
            start = wire.start(BLOCK)
        opening = _JSON.match(start)
        if opening and _STREAMED.match(start, opening.end()):
            while data := wire.read(BLOCK):
                self._frames(wire, len(data), json_values.split(data))
        elif opening:
            return self.response(wire.read(wire.left)[opening.end() :])
        elif self._refused and b"data:" not in start:
            return self.response(wire.read(wire.left))
        else:
            self._events(wire)
            if not (reply.choices or _EVENTS.match(start)):
                self._foreign(start)
        for error in self._errors:
            reply.fail(error)
        self._close()
        # An ending may be in what could not be read.
        may_have_ended = reply.unread_ns is not None or not all(dialect.has_ending for dialect in self._dialects)
        just_stops = may_have_ended and not self._cut
        ended = reply.ended or record.finish_reason or record.cancelled
        if not (ended or just_stops or reply.foreign):
            reply.fail(code=Code.STREAM_CUT)

    def response(self, body: bytes) -> None:
        reply = self.reply
        reply.streamed = False
        try:
            # SGLang answers a batch with a list.
            responses = json_values.split(body).data if body.startswith(b"[") else [body]
            for each in responses:
                self._frame(self._record.end_ns, each)
        except _UNREADABLE as error:
            reply.problem = f"the response cannot be read ({describe(error)})"
        if self._refused and (reply.problem or reply.foreign):
            reply.problem = reply.foreign = None
            reply.fail(body.strip())
        reply.ended = True
        self._close()
        reply.has_text &= bool(reply.choices)

    def _close(self) -> None:
        """Let each dialect finish, and judge a reply that has no choice."""
        reply = self.reply
        for dialect in self._dialects.values():
            dialect.close()
        if reply.choices:
            self._unread.close()
        if reply.choices or not reply.generates:
            reply.foreign = None  # an event of the server's own, beside the reply
        elif reply.foreign:
            reply.problem = Code.UNKNOWN_API.message
        elif reply.ended and not (reply.problem or self._record.cancelled):
            response_follows = reply.streamed and self._record.response
            if not response_follows:
                reply.fail(code=Code.NO_CHOICE)

    def _events(self, wire: Wire) -> None:
        repeats = Repeats(self.reply, wire)
        while data := wire.read(1):
            frames = sse.split(data)
            if shape := self._frames(wire, len(data), frames):
                repeats.add(shape, frames.data[-1])

    def _frames(self, wire: Wire, size: int, frames: sse.Frames) -> plain.Shape | None:
        """Add the frames of the last `size` bytes that were read. Return the shape of a run that may follow them."""
        shape = None
        self._errors += frames.errors
        for end, data in zip(frames.ends, frames.data, strict=True):
            time = wire.time_at(wire.at - size + end)  # of the read that completes it
            try:
                shape = self._frame(time, data)
            except _UNREADABLE as error:
                shape = None
                self._cut = frames.cut and end == size and not wire.left
                if not self._cut:
                    self.reply.cannot_read(time, f"a frame cannot be read ({describe(error)})")
        return shape

    def _frame(self, time: int, data: bytes) -> plain.Shape | None:
        """Add a frame or a whole response, and return the shape of a run that may follow it."""
        reply = self.reply
        data = data.strip()
        if data == b"[DONE]":
            reply.close()
            return None
        if reply.streamed and _IDLE.fullmatch(data):
            return None
        if not data.startswith(b"{" if reply.streamed else (b"{", b"[")):
            self._foreign(data or b"(nothing)")
            if not reply.done:  # it may be what is left of a frame with output
                reply.cannot_read(time, "a frame cannot be read: it is not a JSON object")
            return None
        value = loads(data.decode(errors="replace"), ANY)  # with replacement, as the SSE standard says
        frame = msgspec.convert(value, openai.Frame)
        account.take(reply.account, value)
        if frame.choices is not None:
            if self._one_choice:
                for item in frame.choices:
                    item.index = 0
            self._dialect(openai.Chat).frame(time, frame)
            self._unread.check(time, value, openai.Chat.fields)
            return openai.shape(frame, value)
        for dialect in DIALECTS:
            if dialect.owns(value):
                if frame.error:
                    reply.fail(frame.error)
                shape = self._dialect(dialect).add(time, value)
                self._unread.check(time, value, dialect.fields)
                return shape
        self._other(time, data, value, frame)
        return None

    def _other(self, time: int, data: bytes, value: Json, frame: openai.Frame) -> None:
        """Add a frame that has no API's output: an error, a usage, a keep-alive, or one of an unknown API."""
        reply = self.reply
        kind = value.get("type")
        bare = value.keys() <= _ENVELOPE
        if frame.error or "error" in (kind, value.get("object")):
            reply.fail(frame.error or value)
            return
        if openai.has_failed(frame) or (frame.usage and (bare or reply.streamed)):
            self._dialect(openai.Chat).frame(time, frame)
        only_usage = bare and frame.usage
        idle = reply.streamed and (bare or kind in _KEEP_ALIVE)
        if not (reply.error or only_usage or idle):
            self._foreign(data)
            self._unread.check(time, value, _ENVELOPE_FIELDS)

    def _foreign(self, data: bytes) -> None:
        self.reply.foreign = self.reply.foreign or data.strip()[:_SHOWN].decode(errors="replace")
