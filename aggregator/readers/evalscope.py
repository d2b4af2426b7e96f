"""EvalScope's `benchmark_data.db`: a SQLite table of requests, with each reply's frames in a pickle.

The files beside it give the run's load and its summary.
"""

import base64
import gzip
import io
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record
from aggregator.readers import base, tool_summary
from aggregator.readers.cursor import GZIP_ERRORS, Cursor, Damage, is_gzip, opened
from aggregator.store.capture import as_tags
from aggregator.streams.parse import parse
from shards.errors import describe
from shards.text import dumps

_SCHEMA_BYTES = 1 << 16
_STATED = {
    "requests.ok": "Success Requests",
    "isl.mean": "Avg Input Tokens",
    "osl.mean": "Avg Output Tokens",
    "ttft_ms.mean": "Avg TTFT (ms)",
    "tpot_ms.mean": "Avg TPOT (ms)",
    "e2e_ms.mean": "Avg Latency (s)",
}


class _Row(msgspec.Struct):
    """Texts come as bytes, so that one that is not UTF-8 costs only its request."""

    start_time: float
    completed_time: float
    success: bool
    response_messages: bytes
    inter_token_latencies: bytes | None = None
    chunk_times: bytes | None = None  # in its place up to release 1.1.0
    request: bytes | None = None
    first_chunk_latency: float | None = None
    prompt_tokens: base.Count | None = None
    completion_tokens: base.Count | None = None
    request_id: bytes | None = None
    is_stream: bool | None = None


class _DataOnly(pickle.Unpickler):
    """A pickle can call only what it has looked up here, so this one builds nothing but lists, dicts and scalars."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and a file's code is never run")


def _unpickled(name: str, packed: bytes) -> Any:
    try:
        return _DataOnly(io.BytesIO(base64.b64decode(packed, validate=True))).load()
    except Exception as error:  # the unpickler has no one error for bad data
        raise ValueError(f"{name} cannot be read: {describe(error)}") from None


def _body(request: bytes | None) -> dict[str, Any] | None:
    """Older releases pickle it."""
    if request and not request.startswith(b"{"):
        request = dumps(_unpickled("request", request))
    return msgspec.convert(base.embedded("request", (request or b"").decode()), dict[str, Any] | None)


def _times(row: _Row, start_ns: int) -> list[int]:
    if row.chunk_times is not None:
        times = base.numbers("chunk_times", base.embedded("chunk_times", row.chunk_times.decode()))
        return list(map(base.ns, times))
    gaps = base.embedded("inter_token_latencies", (row.inter_token_latencies or b"").decode())
    gaps = base.numbers("inter_token_latencies", gaps)
    since = accumulate(gaps, initial=row.first_chunk_latency) if row.first_chunk_latency else ()
    return [start_ns + base.ns(seconds) for seconds in since]


def _messages(packed: bytes) -> list[bytes]:
    """Return each frame, or the whole response, as JSON."""
    kept = msgspec.convert(_unpickled("response_messages", packed), list[dict[str, Any] | str])
    return [base.sse(message) if isinstance(message, str) else dumps(message) for message in kept]


def _has_output(frame: bytes) -> bool:
    return any(choice.has_output() for choice in parse(Record(times=[0], parts=[frame])).choices.values())


def _stream(record: Record, frames: list[bytes], times: list[int]) -> None:
    """EvalScope times the frames that have output. Its older releases time every frame."""
    timed = [True] * len(frames) if len(frames) == len(times) else list(map(_has_output, frames))
    # It drops the closing frame, and keeps its time as the request's end.
    record.parts = [*frames, b"data: [DONE]\n\n"]
    record.times = [record.end_ns] * (len(frames) + 1)
    if sum(timed) != len(times):
        record.outline = Outline(times=times, caveats=[Code.NO_FIRST_CHUNK_TEXT] * bool(times))
        return
    for index, before in enumerate(accumulate(timed)):
        if timed[index] or before < len(times):
            record.times[index] = times[max(before, 1) - 1]


def _record(row: _Row, latest_ns: int) -> Record:
    """A request that failed may lack its end, or both its times. Rows are in the order in which requests ended."""
    start = base.ns(row.start_time) if row.start_time > 0 else latest_ns
    body = _body(row.request)
    record = Record(
        id=(row.request_id or b"").decode() or None,
        start_ns=start,
        end_ns=base.ns(row.completed_time) if row.completed_time > 0 else start,
        request=body,
        error=None if row.success else "EvalScope lists it as failed, and does not keep the reason",
    )
    streamed = bool((body or {}).get("stream")) if row.is_stream is None else row.is_stream
    messages = _messages(row.response_messages)
    if streamed:
        _stream(record, [b"data: %s\n\n" % message for message in messages], _times(row, start))
    elif messages:
        record.response = messages[-1]
    if row.completed_time <= 0:
        record.outline = Outline(caveats=[Code.NO_LATENCY])
    # Where the server sent no usage, these are EvalScope's own counts.
    if row.success and (not streamed or base.under(body, "stream_options", "include_usage")):
        record.usage = base.usage(row.prompt_tokens, row.completion_tokens)
    return base.timed(record)


def _connect(path: Path) -> sqlite3.Connection:
    if not is_gzip(path):
        return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
    data = gzip.decompress(path.read_bytes())
    database = sqlite3.connect(":memory:")
    database.deserialize(data)
    return database


def _records(path: Path, tags: dict[str, str]) -> Iterator[Record]:
    try:
        with closing(_connect(path)) as database:
            database.text_factory = bytes
            database.row_factory = sqlite3.Row
            # A view could run for ever.
            if not database.execute("select 1 from sqlite_master where name = 'result' and type = 'table'").fetchone():
                raise sqlite3.DatabaseError("it has no table named result")
            (first,) = database.execute("select min(start_time) from result where start_time > 0").fetchone()
            latest = base.ns(first) if isinstance(first, float) and first < 4e9 else 0
            for number, row in enumerate(database.execute("select * from result"), 1):
                try:
                    record = _record(msgspec.convert(dict(row), _Row, strict=False), latest)
                    record.tags = tags
                    latest = max(latest, record.end_ns)
                except base.MISSHAPEN as error:
                    record = base.unreadable(f"row {number}: {describe(error)}")
                yield record
    except (sqlite3.Error, *GZIP_ERRORS) as error:
        yield base.unreadable(f"the database is cut short or damaged ({describe(error)}); copy it again")


def _beside(path: Path) -> Any:
    if not path.is_file():
        return None
    with opened(path) as file:
        return Cursor(file).value()


def read(path: Path) -> Iterator[Record]:
    facts: dict[str, Any] = {}
    for name in ("args", "summary"):
        try:
            facts[name] = _beside(path.with_name(f"benchmark_{name}.json"))
        except (Damage, ValueError) as error:
            yield base.unreadable(f"benchmark_{name}.json, which is beside it: {error}")
    rate = base.under(facts, "args", "rate")
    tags = as_tags({"concurrency": base.under(facts, "args", "parallel"), "rate": None if rate == -1 else rate})
    stated = {ours: base.under(facts, "summary", theirs) for ours, theirs in _STATED.items()}
    summary = tool_summary.encode("evalscope", 1, stated, {"e2e_ms.mean": 1e3})
    yield from base.headed(lambda: summary, _records(path, tags))


def is_its(path: Path) -> bool:
    """Tell by the first bytes, which a damaged database has too."""
    start = b""
    with opened(path) as file, suppress(*GZIP_ERRORS):
        start = file.read(16)
        start += file.read(_SCHEMA_BYTES) if start == b"SQLite format 3\0" else b""
    return b"response_messages" in start
