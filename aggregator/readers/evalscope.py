"""EvalScope's `benchmark_data.db`: a SQLite table of requests, with each reply's frames in a pickle.

The files beside it give the run's load and its summary.
"""

import base64
import gzip
import io
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record
from aggregator.model.reply import under
from aggregator.readers import base, tool_summary
from aggregator.readers.cursor import GZIP_ERRORS, Cursor, Damage, head, is_gzip, opened
from aggregator.store.capture import as_tags
from shards.errors import describe
from shards.text import Json, dumps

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


def _seconds(name: str, text: bytes | None) -> list[float]:
    return base.numbers(name, base.embedded(name, text))


def _times(row: _Row, start_ns: int) -> list[int]:
    if row.chunk_times is not None:
        return list(map(base.ns, _seconds("chunk_times", row.chunk_times)))
    gaps = _seconds("inter_token_latencies", row.inter_token_latencies)
    since = accumulate(gaps, initial=row.first_chunk_latency) if row.first_chunk_latency else ()
    return [start_ns + base.ns(seconds) for seconds in since]


def _stream(record: Record, frames: list[bytes], times: list[int]) -> None:
    """EvalScope times the frames that have output. Its older releases time every frame."""
    timed = [len(frames) == len(times) or base.reply_of(frame).has_output() for frame in frames]
    # It drops the closing frame, and keeps its time as the request's end.
    record.parts = [*frames, b"data: [DONE]\n\n"]
    record.times = [record.end_ns] * (len(frames) + 1)
    if sum(timed) != len(times):
        record.outline = Outline(times=times, caveats=[Code.NO_FIRST_CHUNK_TEXT] if times else [])
        return
    for index, before in enumerate(accumulate(timed)):
        if timed[index] or before < len(times):
            record.times[index] = times[max(before, 1) - 1]


def _record(fields: sqlite3.Row, latest_ns: int, tags: dict[str, str]) -> Record:
    """A request that failed may lack its end, or both its times. Rows are in the order in which requests ended."""
    row = msgspec.convert(dict(fields), _Row, strict=False)
    start = base.ns(row.start_time) if row.start_time > 0 else latest_ns
    request = row.request
    if request and not request.startswith(b"{"):  # older releases pickle it
        request = dumps(_unpickled("request", request))
    body = msgspec.convert(base.embedded("request", request), Json | None)
    record = Record(
        id=(row.request_id or b"").decode() or None,
        start_ns=start,
        end_ns=base.ns(row.completed_time) if row.completed_time > 0 else start,
        request=body,
        tags=tags,
        error=None if row.success else "EvalScope lists it as failed, and does not keep the reason",
    )
    streamed = under(body, "stream") if row.is_stream is None else row.is_stream
    kept = msgspec.convert(_unpickled("response_messages", row.response_messages), list[Json | str])
    messages = [base.utf8(message) if isinstance(message, str) else dumps(message) for message in kept]
    if streamed:
        _stream(record, [b"data: %s\n\n" % message for message in messages], _times(row, start))
    elif messages:
        record.response = messages[-1]
    if row.completed_time <= 0:
        record.outline = Outline(caveats=[Code.NO_LATENCY])
    # Where the server sent no usage, these are EvalScope's own counts.
    if row.success and (not streamed or under(body, "stream_options", "include_usage")):
        record.usage = base.usage(row.prompt_tokens, row.completion_tokens)
    return record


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
                for record in base.attempt(f"row {number}", partial(_record, row, latest, tags)):
                    latest = max(latest, record.end_ns)
                    yield record
    except (sqlite3.Error, *GZIP_ERRORS) as error:
        yield base.unreadable(f"the database is cut short or damaged ({describe(error)}); copy it again")


def read(path: Path) -> Iterator[Record]:
    facts: Json = {}
    for name in ("args", "summary"):
        beside = path.with_name(f"benchmark_{name}.json")
        try:
            if beside.is_file():
                with opened(beside) as file:
                    facts[name] = Cursor(file).value()
        except (Damage, ValueError) as error:
            yield base.unreadable(f"{beside.name}, which is beside it: {error}")
    rate = under(facts, "args", "rate")
    tags = as_tags({"concurrency": under(facts, "args", "parallel"), "rate": None if rate == -1 else rate})
    stated = {ours: under(facts, "summary", theirs) for ours, theirs in _STATED.items()}
    summary = tool_summary.encode("evalscope", 1, stated, {"e2e_ms.mean": 1e3})
    yield from base.headed(summary, _records(path, tags))


def is_its(path: Path) -> bool:
    start = head(path)
    return start.startswith(b"SQLite format 3\0") and b"response_messages" in start
