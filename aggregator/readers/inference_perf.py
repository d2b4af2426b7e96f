"""inference-perf's `per_request_lifecycle_metrics.json`: the raw stream, but times for its content chunks alone.

Up to release 0.4 it has a time for every frame, and not the stream.
"""

import re
from functools import partial

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, as_text
from aggregator.model.usage import inner
from aggregator.readers import base
from aggregator.store.capture import as_tags
from shards.text import Json, dumps

_BETWEEN_FRAMES = re.compile(r"(?<=\n\n)|(?<=\n\r\n)")
_STATUS = re.compile(r"(?:HTTP Error )?(\d{3})\b")


class _Reply(msgspec.Struct, frozen=True):
    output_tokens: base.Count | None = None
    server_usage: Json | None = None
    response_chunks: list[str] | None = None
    chunk_times: list[float] | None = None


class _Info(msgspec.Struct, frozen=True):
    input_tokens: base.Count | None = None
    request_metrics: dict[str, Json | None] | None = None
    response_metrics: _Reply | None = None
    response_info: _Reply | None = None  # its name in 0.5
    output_tokens: base.Count | None = None  # up to 0.4
    output_token_times: list[float] | None = None
    labels: Json | None = None
    lora_adapter: str | None = None


class _Entry(msgspec.Struct):
    start_time: float
    end_time: float
    request: str | None = None
    response: str | None = None
    info: _Info | None = None
    error: Json | None = None


def _time_by_content(record: Record, outline: Outline, frames: list[bytes], chunks: list[str]) -> None:
    """Give each content frame its time, and any other frame that of the content before it, or else the first's."""
    times = outline.times
    timed = 0
    untimed = False
    record.parts = frames
    for frame in frames:
        if timed < len(chunks) and base.utf8(chunks[timed]) in frame:
            timed += 1
        else:
            reply = base.reply_of(frame)
            if any(choice.content.texts for choice in reply.choices.values()):
                timed += 1
            elif reply.has_output():
                untimed = True
        record.times.append(times[min(max(timed, 1), len(times)) - 1] if times else record.end_ns)
    if timed and not times:
        outline.caveats.append(Code.NO_OUTPUT_TIMES)
    elif untimed or timed != len(times):
        outline.caveats.append(Code.UNTIMED_OUTPUT)


def _time_by_frame(record: Record, outline: Outline, frames: list[bytes], times: list[int]) -> None:
    """Take the times of all frames, whatever they held."""
    record.parts = frames or None
    if len(frames) == len(times):
        record.times = times
        record.outline = None
        return
    record.times = [record.end_ns] * len(frames)
    outline.times = [times[0], times[max(len(times) - 2, 0)]]  # the last is that of [DONE]
    outline.caveats += [Code.FRAME_TIMES_ONLY, Code.NO_FIRST_CHUNK_TEXT, Code.NO_CHUNK_TIMES]
    if not frames:
        outline.caveats.append(Code.NO_REPLY_TEXT)


def _record(entry: _Entry) -> Record:
    info = entry.info or _Info()
    reply = info.response_metrics or info.response_info or _Reply(info.output_tokens)
    record = Record(
        start_ns=base.ns(entry.start_time),
        end_ns=base.ns(entry.end_time),
        request=base.embedded("request", entry.request),
        usage=dumps(reply.server_usage) if reply.server_usage else None,
        tags=as_tags({**(info.labels or {}), "lora_adapter": info.lora_adapter}),
    )
    if error := entry.error:
        record.error = as_text(error.get("error_msg") or error.get("error_type") or error)
        if status := _STATUS.match(str(error.get("error_type"))):
            record.status = base.http_error(int(status[1]))
    times = list(map(base.ns, reply.chunk_times or ()))
    isl = inner(info.request_metrics or {}, "text").get("input_tokens", info.input_tokens)
    outline = record.outline = Outline(
        times=times,
        answer_ns=times[0] if times else None,
        caveats=[Code.NO_PROMPT_TEXT] if record.request is None else [],
        isl=msgspec.convert(isl, base.Count | None, strict=False),
        osl=reply.output_tokens,
    )
    chunks = reply.response_chunks or []
    text = entry.response or ""
    frames = [base.utf8(frame) for frame in _BETWEEN_FRAMES.split(text) if frame]
    if text.lstrip().startswith("{"):
        record.response = base.utf8(text)
    elif info.output_token_times:
        _time_by_frame(record, outline, frames, list(map(base.ns, info.output_token_times)))
    elif text:
        _time_by_content(record, outline, frames, chunks)
    elif chunks:
        frames = [base.utf8(f"data: {chunk}\n\n") for chunk in [*chunks, "[DONE]"]]
        _time_by_content(record, outline, frames, chunks)
        outline.caveats.append(Code.CONTENT_CHUNKS_ONLY)
    elif not error:
        outline.caveats += [Code.NO_REPLY_TEXT, Code.NO_FIRST_CHUNK_TEXT]
        if not entry.info:
            outline.caveats.append(Code.NO_OUTPUT_TIMES)
    return record


read = partial(base.each, _Entry, _record)
