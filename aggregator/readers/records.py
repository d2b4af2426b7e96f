"""Request records, Tokenlane's own input: JSON Lines, one request a line."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.record import Record, Status, Time, as_text
from aggregator.readers import base
from aggregator.readers.cursor import is_gzip
from aggregator.store.capture import as_json, as_tags
from aggregator.store.journal import LARGEST_UNIT, UNIT_BYTES, UNIT_RECORDS, Unit
from shards.errors import describe
from shards.inputs import MAX_BYTES
from shards.text import BAD_JSON, Json, loads, mend

# A whole file may be one line, and that is streamed.
_LONGEST_FIRST_LINE = 32 << 20
_WINDOW = 1 << 18


class _Chunk(msgspec.Struct, gc=False):
    t_ns: Time | float
    content: str | None = None
    sse: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Line(msgspec.Struct, gc=False):
    start_ns: Time | float
    end_ns: Time | float
    request: Json
    id: str | int | None = None
    status: Status | None = None
    tags: Json | None = None
    chunks: list[_Chunk] | None = None
    response: Any = None
    usage: Json | None = None
    finish_reason: str | None = None
    error: Any = None
    scheduled_ns: Time | float | None = None
    cancelled: bool | None = False


# Not strict: writers whose numbers are doubles put large times in strings.
_LINE = msgspec.json.Decoder(_Line, strict=False)


def _part(chunk: _Chunk) -> Any:
    if chunk.sse is not None:
        return base.utf8(chunk.sse)
    reasoning = chunk.reasoning or chunk.reasoning_content
    if reasoning or chunk.tool_calls:
        return {"content": chunk.content, "reasoning": reasoning, "tool_calls": chunk.tool_calls}
    return chunk.content or ""


def _parts(chunks: list[_Chunk]) -> list[Any]:
    if chunks and chunks[0].sse is not None:
        with suppress(AttributeError, UnicodeEncodeError):  # raw chunks alone take no Python call each
            return [chunk.sse.encode() for chunk in chunks]  # type: ignore[union-attr]
    return list(map(_part, chunks))


def decode(data: bytes | memoryview, seq: int) -> Record | None:
    """Return the record of line `seq + 1`, or None if the line is blank."""
    if data[:3] == codecs.BOM_UTF8:
        data = data[3:]
    if len(data) > MAX_BYTES:
        return base.unreadable(f"line {seq + 1}: it is longer than the limit of {MAX_BYTES:,} bytes")
    try:
        return _record(loads(data, _LINE))
    except BAD_JSON as error:
        text = bytes(data)
        return base.unreadable(f"line {seq + 1}: {_cause(error, text)}") if text.strip() else None


def _cause(error: Exception, text: bytes) -> str:
    if isinstance(error, UnicodeDecodeError) and error.reason != "unexpected end of data":
        return "it is not UTF-8 text; save the file as UTF-8"
    cut = isinstance(error, UnicodeDecodeError | json.JSONDecodeError) and not text.endswith(b"\n")
    return "the file is cut short" if cut else describe(error)


def _whole(times: list[Any]) -> list[int]:
    """Drop the fractions of times that were written as floats. Integers have been checked, and cost one sum."""
    if type(sum(times)) is int:
        return times
    try:
        return msgspec.convert(list(map(int, times)), list[Time])
    except (ValueError, OverflowError, msgspec.ValidationError):
        raise ValueError("a time is not a number of nanoseconds below 2^62") from None


def _record(line: _Line) -> Record:
    if line.end_ns < line.start_ns:
        raise ValueError("end_ns is before start_ns")
    chunks = line.chunks
    start, end, scheduled = _whole([line.start_ns, line.end_ns, line.scheduled_ns or 0])
    return Record(
        id=None if line.id is None else as_text(line.id),
        start_ns=start,
        end_ns=end,
        request=line.request,
        times=_whole([chunk.t_ns for chunk in chunks or ()]),
        parts=None if chunks is None else _parts(chunks),
        response=None if line.response is None else as_json(line.response),
        usage=None if line.usage is None else as_json(line.usage),
        status=line.status,
        finish_reason=line.finish_reason and mend(line.finish_reason),
        error=as_text(line.error) if line.error else None,
        cancelled=bool(line.cancelled),
        scheduled_ns=None if line.scheduled_ns is None else scheduled,
        tags=as_tags(line.tags) if line.tags else {},
    )


def is_lines(path: Path) -> bool:
    """Tell whether the file is plain JSON Lines, from the first line that looks like part of a record."""
    if is_gzip(path):
        return False
    with path.open("rb") as file:
        for line in islice(iter(partial(file.readline, _LONGEST_FIRST_LINE), b""), 1000):
            if line.removeprefix(codecs.BOM_UTF8).strip() == b"[":
                break
            if b'"start_ns"' in line:
                record = decode(line, 0)
                return bool(record and not record.unreadable)
    return False


def read(path: Path) -> Iterator[Record]:
    if not is_lines(path):
        yield from base.each(_Line, _record, path)
        return
    with path.open("rb") as file:
        for seq, line in enumerate(iter(partial(file.readline, MAX_BYTES + 1), b"")):
            rest = line
            while rest and not rest.endswith(b"\n"):
                rest = file.readline(_WINDOW)
            if record := decode(line, seq):
                record.id = record.id or str(seq + 1)
                yield record


def split(descriptor: int, unit: Unit) -> Iterator[memoryview]:
    """Yield a unit's lines, read a few at a time, so that they are decoded from the CPU's cache."""
    position = unit.offset
    end = unit.offset + unit.length
    window = _WINDOW
    while position < end:
        wanted = min(window, end - position)
        data = os.pread(descriptor, wanted, position)
        start = 0
        if len(data) < wanted:
            raise OSError(f"{unit.path} has become shorter while it was counted")
        # A line past the size limit ends its unit, and enough of it is read to refuse it.
        view = memoryview(data)
        if wanted > MAX_BYTES and b"\n" not in data:
            yield view
            return
        while stop := data.find(b"\n", start) + 1:
            yield view[start:stop]
            window = max(_WINDOW, (stop - start) * 9 // 8)
            start = stop
        if position + wanted == end:
            if start < wanted:  # the last line has no end
                yield view[start:]
            return
        position += start
        window = min(window if start else 2 * window, MAX_BYTES + 1)


def units(path: Path, writer: str, workers: int, slow: bool) -> Iterator[Unit]:
    """Divide a file at line ends, so that `workers` can read it in place and finish at about the same time."""
    buffer = bytearray(_WINDOW)
    share = LARGEST_UNIT if workers == 1 else path.stat().st_size // workers // 16
    limit = UNIT_BYTES if slow else min(max(share, UNIT_BYTES), LARGEST_UNIT)
    first = count = start = position = 0
    ended = True
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            at = 0
            while at := buffer.find(b"\n", at, size) + 1:
                count += 1
                if count == UNIT_RECORDS or position + at - start >= limit:
                    yield Unit(writer, first, count, str(path), start, position + at - start, lines=True)
                    first += count
                    count = 0
                    start = position + at
            position += size
            ended = buffer[size - 1] == ord("\n")
    if position > start:
        yield Unit(writer, first, count if ended else count + 1, str(path), start, position - start, lines=True)
