"""inference-perf's `per_request_lifecycle_metrics.json`: the raw stream, but times for its content chunks alone.

Up to release 0.4 it has a time for every frame, and not the stream.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, as_text
from aggregator.readers import base
from aggregator.store.capture import as_tags
from aggregator.streams.parse import parse
from shards.text import dumps

_BETWEEN_FRAMES = re.compile(r"(?<=\n\n)|(?<=\n\r\n)")
_STATUS = re.compile(r"(?:HTTP Error )?(\d{3})\b")


class _Reply(msgspec.Struct, frozen=True):
    output_tokens: base.Count | None = None
    server_usage: dict[str, Any] | None = None
    response_chunks: list[str] | None = None
    chunk_times: list[float] | None = None


class _Info(msgspec.Struct, frozen=True):
    input_tokens: base.Count | None = None
    request_metrics: dict[str, dict[str, Any] | None] | None = None
    response_metrics: _Reply | None = None
    response_info: _Reply | None = None  # its name in 0.5
    output_tokens: base.Count | None = None  # up to 0.4
    output_token_times: list[float] | None = None
    labels: dict[str, Any] | None = None
    lora_adapter: str | None = None


class _Entry(msgspec.Struct):
    start_time: float
    end_time: float
    request: str | None = None
    response: str | None = None
    info: _Info | None = None
    error: dict[str, Any] | None = None


def _carried(frame: bytes) -> tuple[bool, bool]:
    """Tell whether a frame has content, and whether it has other output."""
    choices = parse(Record(times=[0], parts=[frame])).choices.values()
    return any(c.content.texts for c in choices), any(c.reasoning.texts or c.calls for c in choices)


def _stream(record: Record, outline: Outline, text: str, chunks: list[str]) -> None:
    """Give each content frame its time, and any other frame that of the content before it, or else the first's."""
    times = outline.times
    timed = 0
    untimed = False
    record.parts = []
    for frame in filter(None, _BETWEEN_FRAMES.split(text)):
        record.parts.append(base.sse(frame))
        if timed < len(chunks) and chunks[timed] in frame:
            timed += 1
        else:
            content, other = _carried(record.parts[-1])
            timed = timed + content
            untimed = untimed or (other and not content)
        record.times.append(times[min(max(timed, 1), len(times)) - 1] if times else record.end_ns)
    if timed and not times:
        outline.caveats.append(Code.NO_OUTPUT_TIMES)
    elif untimed or timed != len(times):
        outline.caveats.append(Code.UNTIMED_OUTPUT)


def _frames(record: Record, outline: Outline, text: str, times: list[int]) -> None:
    """Take the times of all frames, whatever they held."""
    frames = list(filter(None, _BETWEEN_FRAMES.split(text)))
    if len(frames) == len(times):
        record.parts = list(map(base.sse, frames))
        record.times = times
        record.outline = None
        return
    outline.times = [times[0], times[max(len(times) - 2, 0)]]  # the last is that of [DONE]
    outline.caveats += [Code.FRAME_TIMES_ONLY, Code.NO_FIRST_CHUNK_TEXT, Code.NO_CHUNK_TIMES]
    if frames:
        record.parts = [base.sse(text)]
        record.times = [record.end_ns]
    else:
        outline.caveats.append(Code.NO_REPLY_TEXT)


def _record(entry: _Entry) -> Record:
    info = entry.info or _Info()
    reply = info.response_metrics or info.response_info or _Reply(info.output_tokens)
    record = Record(
        start_ns=base.ns(entry.start_time),
        end_ns=base.ns(entry.end_time),
        request=base.embedded("request", entry.request),
        usage=dumps(reply.server_usage) if reply.server_usage else None,
        error=as_text(entry.error.get("error_msg") or entry.error.get("error_type") or entry.error)
        if entry.error
        else None,
        tags=as_tags({**(info.labels or {}), "lora_adapter": info.lora_adapter}),
    )
    if status := _STATUS.match(str(base.under(entry.error, "error_type"))):
        record.status = base.http_error(int(status[1]))
    times = list(map(base.ns, reply.chunk_times or ()))
    isl = ((info.request_metrics or {}).get("text") or {}).get("input_tokens", info.input_tokens)
    outline = record.outline = Outline(
        times=times,
        answer_ns=times[0] if times else None,
        caveats=[Code.NO_PROMPT_TEXT] * (record.request is None),
        isl=None if isl is None else msgspec.convert(isl, base.Count, strict=False),
        osl=reply.output_tokens,
    )
    chunks = reply.response_chunks or []
    text = entry.response or ""
    if text.lstrip().startswith("{"):
        record.response = base.sse(text)
    elif info.output_token_times:
        _frames(record, outline, text, list(map(base.ns, info.output_token_times)))
    elif text or chunks:
        _stream(record, outline, text or "".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"]), chunks)
        outline.caveats += [Code.CONTENT_CHUNKS_ONLY] * (not text)
    elif not entry.error:
        outline.caveats += [Code.NO_REPLY_TEXT, Code.NO_FIRST_CHUNK_TEXT] + [Code.NO_OUTPUT_TIMES] * (not entry.info)
    return base.timed(record)


def read(path: Path) -> Iterator[Record]:
    return base.each(path, _Entry, _record)
