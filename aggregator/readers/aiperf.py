"""AIPerf: `profile_export_raw.jsonl` has every frame, and `profile_export.jsonl` has figures alone."""

import re
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, Status, Time, as_text
from aggregator.readers import base
from aggregator.store.capture import as_tags
from shards.text import Json

# By AIPerf's names for its units.
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "sec": 1.0, "s": 1.0}
# An HTTP error's type is its reason phrase. Under an exception's name, the code is one that AIPerf made up.
_EXCEPTION = re.compile(r"\w+Error")


class _Metadata(msgspec.Struct):
    request_start_ns: Time
    request_end_ns: Time
    x_request_id: str | None = None
    benchmark_phase: str | None = None
    phase_name: str | None = None
    x_correlation_id: str | None = None  # one playing of a conversation, which a test may play several times
    conversation_id: str | None = None
    turn_index: int | None = None
    was_cancelled: bool | None = None


class _Line(msgspec.Struct, kw_only=True):
    metadata: _Metadata
    error: Json | None = None


class _Packet(msgspec.Struct):
    name: str
    value: str | None = None


class _Response(msgspec.Struct):
    perf_ns: Time
    packets: list[_Packet] | None = None
    text: str | None = None


class _Raw(_Line, kw_only=True):
    start_perf_ns: Time
    responses: list[_Response]
    payload: Json | None = None
    status: Status | None = None


class _Metric(msgspec.Struct):
    value: Any
    unit: str = ""


class _Figures(_Line, kw_only=True):
    metrics: dict[str, _Metric]


def _record(line: _Raw | _Figures) -> Record | None:
    about = line.metadata
    if about.benchmark_phase == "warmup":
        return None
    conversation = about.x_correlation_id or about.conversation_id
    record = Record(
        id=about.x_request_id and as_text(about.x_request_id),
        start_ns=about.request_start_ns,
        end_ns=about.request_end_ns,
        error=as_text(line.error.get("message") or line.error) if line.error else None,
        cancelled=bool(about.was_cancelled),
        tags=as_tags({"phase": about.phase_name, "conversation": conversation, "turn": about.turn_index}),
    )
    if isinstance(line, _Raw):
        _add_frames(record, line)
    else:
        _add_figures(record, line)
    return record


def _add_frames(record: Record, line: _Raw) -> None:
    record.request = line.payload
    # A request that AIPerf cancelled is unfinished, whatever status it made up for it.
    record.status = None if record.cancelled else line.status
    record.parts = []
    for response in line.responses:
        if response.packets is not None:
            frame = "".join(f"{packet.name}: {packet.value or ''}\n" for packet in response.packets)
            record.times.append(record.start_ns + response.perf_ns - line.start_perf_ns)
            record.parts.append(base.utf8(frame + "\n"))
        elif response.text is not None:
            record.response = base.utf8(response.text)
        else:
            record.parts = None  # binary
            break


def _add_figures(record: Record, line: _Figures) -> None:
    def count(tag: str) -> int | None:
        return msgspec.convert(line.metrics[tag].value, base.Count, strict=False) if tag in line.metrics else None

    def spans(tag: str) -> list[int]:
        metric = line.metrics.get(tag, _Metric([], "s"))
        if metric.unit not in _SECONDS:
            raise ValueError(f"{tag} has the unknown unit {metric.unit!r}")
        values = base.numbers(tag, metric.value if isinstance(metric.value, list) else [metric.value])
        return [base.ns(value * _SECONDS[metric.unit]) for value in values]

    if line.error and not record.cancelled and not _EXCEPTION.fullmatch(str(line.error.get("type"))):
        record.status = base.http_error(line.error.get("code"))
    outline = record.outline = Outline(
        caveats=[Code.NO_PROMPT_TEXT, Code.NO_REPLY_TEXT, Code.NO_FIRST_CHUNK_TEXT],
        isl=count("error_isl" if line.error else "input_sequence_length"),
        osl=count("output_sequence_length"),
        reasoning=count("reasoning_token_count"),
    )
    if first := spans("time_to_first_token"):
        outline.times = list(accumulate(spans("inter_chunk_latency"), initial=record.start_ns + first[0]))
        last = spans("request_latency")
        if len(outline.times) == 1 and last and last != first:
            outline.times.append(record.start_ns + last[0])
            outline.caveats.append(Code.NO_CHUNK_TIMES)
    if answer := spans("time_to_first_output_token"):
        outline.answer_ns = record.start_ns + answer[0]
    record.usage = base.usage(
        count("usage_prompt_tokens"),
        count("usage_completion_tokens"),
        total_tokens=count("usage_total_tokens"),
        cache_creation_input_tokens=count("usage_prompt_cache_write_tokens"),
        prompt_tokens_details={"cached_tokens": count("usage_prompt_cache_read_tokens")},
        completion_tokens_details={"reasoning_tokens": count("usage_reasoning_tokens")},
    )


read_raw = partial(base.each, _Raw, _record)
read_figures = partial(base.each, _Figures, _record)
