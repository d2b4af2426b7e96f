"""Read a record's reply. Frames are recognized by their own shape, whatever the request's."""

from __future__ import annotations

import msgspec

from aggregator.record import Record
from aggregator.streams import openai, sse
from aggregator.streams.reply import Reply
from shards.errors import describe
from shards.text import ANY, BAD_JSON, loads

_FRAME = msgspec.json.Decoder(openai.Frame)


def parse(record: Record) -> Reply:
    reply = Reply()
    parts = record.parts or []
    kinds = set(map(type, parts))
    if kinds == {str} and all(parts):
        content = reply.choices[0].content
        content.times, content.texts = record.times, parts
    elif kinds == {bytes}:
        _raw(reply, record, record.times, parts)
    elif parts:
        _mixed(reply, record, parts)
    if record.response is not None and not reply.choices:
        _response(reply, record.end_ns, record.response)
    elif record.response is not None:
        # A client's summary of a stream: its text has been counted, but its usage may be new.
        summary = Reply()
        _response(summary, record.end_ns, record.response)
        reply.usage = summary.usage if summary.usage.output is not None else reply.usage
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


def _mixed(reply: Reply, record: Record, parts: list[object]) -> None:
    times, reads = [], []
    for time, part in zip(record.times, parts, strict=True):
        if type(part) is bytes:
            times.append(time)
            reads.append(part)
        elif type(part) is str:
            if part:
                reply.choices[0].content.add(time, part)
        else:
            try:
                openai.add_delta(reply.choices[0], time, msgspec.convert(part, openai.Delta))
            except (msgspec.ValidationError, TypeError, AttributeError) as error:
                reply.problem = f"a chunk cannot be read: {describe(error)}"
    if reads:
        _raw(reply, record, times, reads)


def _raw(reply: Reply, record: Record, times: list[int], reads: list[bytes]) -> None:
    frames = sse.split(times, reads)
    if not frames.data and not frames.errors:
        body = b"".join(reads).strip()
        if body.startswith(b"{") or (body and (record.status or 0) >= 400):
            _response(reply, record.end_ns, body)
            return
    for time, data in zip(frames.times, frames.data, strict=True):
        try:
            _frame(reply, time, data)
        except (*BAD_JSON, TypeError, AttributeError) as error:
            if not (frames.cut and data is frames.data[-1]):
                reply.problem = f"a frame cannot be read ({describe(error)}): {data[:80]!r}"
    for error_data in frames.errors:
        reply.fail(error_data)
    if not (reply.ended or record.finish_reason or record.cancelled):
        reply.fail("the stream stopped with neither a finish reason nor [DONE]")


def _frame(reply: Reply, time: int, data: bytes) -> None:
    try:
        frame = _FRAME.decode(data)
    except BAD_JSON:
        if data.strip() == b"[DONE]":
            reply.ended = True
            return
        # A stream is decoded with replacement, as the SSE standard says.
        frame = loads(data.decode(errors="replace"), _FRAME)
    if frame.choices is None and not (frame.usage or frame.error or frame.message or frame.type == "ping"):
        if loads(data, ANY).keys() - {"id", "object", "created", "model", "choices", "usage", "system_fingerprint"}:
            raise ValueError("it has the shape of no known API")
    openai.add_frame(reply, time, frame)


def _response(reply: Reply, time: int, body: bytes) -> None:
    reply.streamed = False
    try:
        _frame(reply, time, body)
    except (*BAD_JSON, TypeError, AttributeError) as error:
        reply.problem = f"the response cannot be read ({describe(error)}): {body[:200]!r}"
    reply.has_text = bool(reply.choices)
