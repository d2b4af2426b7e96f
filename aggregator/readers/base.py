"""What readers share."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from aggregator.model.record import Record
from aggregator.model.reply import Reply
from aggregator.readers.cursor import Cursor, Damage, opened
from aggregator.streams.parse import parse
from shards.errors import describe
from shards.text import ANY, BAD_JSON, Json, dumps, loads, mend

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]
# What a value of the wrong shape raises on its way to a record.
MISSHAPEN = (*BAD_JSON, TypeError, LookupError, AttributeError, OverflowError)


def unreadable(reason: object) -> Record:
    return Record(unreadable=mend(str(reason)))


def walk(path: Path, read: Callable[[Cursor], Iterator[T]]) -> Iterator[T | Record]:
    """Read each entry of a file. Damage becomes a record that says where it is."""
    with opened(path) as file:
        for item in Cursor(file).entries(read):
            yield unreadable(item) if isinstance(item, Damage) else item


def attempt(where: str, make: Callable[[], Record | None]) -> Iterator[Record]:
    """Yield the record that `make` returns, if any, or one that says what is wrong with the input at `where`."""
    try:
        record = make()
        if record and record.end_ns < record.start_ns:
            raise ValueError("the request ends before it starts")
    except MISSHAPEN as error:
        record = unreadable(f"{where}: {describe(error)}")
    if record:
        yield record


def one(kind: type[T], make: Callable[[T], Record | None], cursor: Cursor) -> Iterator[Record]:
    """Read the next value as a `kind`, and yield the record that `make` returns, if any."""
    cursor.peek()
    return attempt(f"line {cursor.line}", lambda: make(msgspec.convert(cursor.value(), kind, strict=False)))


def each(kind: type[T], make: Callable[[T], Record | None], path: Path) -> Iterator[Record]:
    return walk(path, partial(one, kind, make))


def items_of(cursor: Cursor, names: Collection[str], others: Json) -> Iterator[str]:
    """Stop before each item of an object's arrays of these names. Its other fields go into `others`."""
    for key in cursor.fields():
        if key in names:
            for _ in cursor.items():
                yield key
        else:
            others[key] = cursor.value()


def headed(summary: str | None, records: Iterator[Record]) -> Iterator[Record]:
    """Give a run's summary to its first request."""
    for record in records:
        if not record.unreadable:
            record.summary = summary
            summary = None
        yield record


def ns(seconds: float) -> int:
    if not abs(seconds) < 4e9:
        raise ValueError(f"{seconds} is no time in seconds")
    # Apart, since a float cannot hold the nanoseconds of a Unix time.
    return int(seconds) * 10**9 + round((seconds - int(seconds)) * 1e9)


def numbers(name: str, values: Any) -> list[float]:
    try:
        return msgspec.convert(values, list[float], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}") from None


def duration_ns(seconds: Any) -> int | None:
    """Return a run's duration, or None if the file has no usable one. Its requests lose only their rates by that."""
    try:
        return max(ns(msgspec.convert(seconds, float, strict=False)), 0) or None
    except MISSHAPEN:
        return None


def usage(prompt: int | None, completion: int | None, **more: Any) -> bytes:
    return dumps({"prompt_tokens": prompt, "completion_tokens": completion, **more})


def http_error(code: Any) -> int | None:
    return code if isinstance(code, int) and 400 <= code < 600 else None


def reply_of(frame: bytes) -> Reply:
    """Read one frame of a stream by itself."""
    return parse(Record(times=[0], parts=[frame]))


def embedded(name: str, text: str | bytes | None) -> Any:
    """Decode JSON that a tool has kept in a string."""
    try:
        return loads(text, ANY) if text else None
    except BAD_JSON as error:
        raise ValueError(f"the text of {name} is not JSON ({error})") from None


def utf8(text: str) -> bytes:
    """Inside a frame's JSON, a surrogate means the same as its escape."""
    return text.encode(errors="backslashreplace")
