"""GuideLLM's `benchmarks.json`: one document, with a benchmark for each load level."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model import caveats
from aggregator.model.record import Outline, Record, as_tags, as_text
from aggregator.readers import base
from aggregator.readers.cursor import Cursor

_STATUSES = ("successful", "incomplete", "errored")
# These send when a slot is free, so their targeted start is no schedule.
_UNSCHEDULED = ("synchronous", "concurrent", "throughput")


class _Timings(msgspec.Struct):
    targeted_start: float | None = None
    resolve_start: float | None = None
    request_start: float | None = None
    first_token_iteration: float | None = None
    first_output_token_iteration: float | None = None
    last_token_iteration: float | None = None
    request_end: float | None = None
    resolve_end: float | None = None
    token_iterations: base.Count = 0


class _Info(msgspec.Struct):
    timings: _Timings
    error: str | None = None
    turn_index: int | None = None


class _Tokens(msgspec.Struct, frozen=True):
    total_tokens: base.Count | None = None
    text_tokens: base.Count | None = None
    cached_tokens: base.Count | None = None

    @property
    def count(self) -> int | None:
        return self.text_tokens if self.total_tokens is None else self.total_tokens


class _Request(msgspec.Struct):
    info: _Info
    request_id: str | None = None
    request_args: str | None = None
    output: str | None = None
    reasoning_output: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    input_metrics: _Tokens = _Tokens()
    output_metrics: _Tokens = _Tokens()


class _Level:
    """What a benchmark says of itself, partly after its requests."""

    def __init__(self, number: int) -> None:
        self.number, self.facts = number, dict[str, Any]()
        self.kept = 0

    def fact(self, *keys: str) -> Any:
        value: Any = self.facts
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def edge(self, name: str, otherwise: float) -> float:
        """Return an end of the measured window. The scheduler's copy comes first in a file, and so survives a cut."""
        times = self.fact(name), self.fact("scheduler_metrics", f"measure_{name}")
        return next((time for time in times if isinstance(time, int | float) and time >= 0), otherwise)

    def tags(self) -> dict[str, Any]:
        strategy = partial(self.fact, "config", "strategy")
        return {
            "run": self.number,
            "strategy": strategy("type_"),
            "rate": strategy("rate"),
            "streams": strategy("streams"),
        }


def _record(level: _Level, status: str, several: bool, request: _Request) -> Record | None:
    timings, opens = request.info.timings, level.edge("start_time", -math.inf)
    end = timings.resolve_end if timings.request_end is None else timings.request_end
    start = next((time for time in (timings.request_start, timings.resolve_start) if time is not None), end)
    # GuideLLM measures each request that overlaps its window.
    if start is None or end is None or end < opens or start > level.edge("end_time", math.inf):
        return None
    level.kept += 1
    outline = Outline(caveats=[caveats.LEVELS] * several)
    if (first := timings.first_token_iteration) is not None:
        outline.times = [base.ns(first), base.ns(timings.last_token_iteration or first)]
        outline.caveats += [caveats.NO_FIRST_TEXT, caveats.NO_GAPS] + [caveats.FROM_WARM_UP] * (first < opens)
    if (answer := timings.first_output_token_iteration) is not None:
        outline.answer_ns = base.ns(answer)
    paced = level.fact("config", "strategy", "type_") not in _UNSCHEDULED
    record = Record(
        id=request.request_id and as_text(request.request_id),
        start_ns=base.ns(start),
        end_ns=base.ns(end),
        scheduled_ns=base.ns(timings.targeted_start) if timings.targeted_start and paced else None,
        request=(base.embedded("request_args", request.request_args) or {}).get("body"),
        error=as_text(request.info.error or "GuideLLM lists it as errored") if status == "errored" else None,
        cancelled=status == "incomplete",
        tags=as_tags(level.tags() | {"turn": request.info.turn_index}),
        outline=outline,
    )
    # For a reply that did not end, no usage came, and the file's count is the one that was asked for.
    written = request.output_metrics.count if status == "successful" else None
    cached = {"cached_tokens": request.input_metrics.cached_tokens}
    record.usage = base.usage(request.input_metrics.count, written, prompt_tokens_details=cached)
    reply = {"content": request.output, "reasoning": request.reasoning_output, "tool_calls": request.tool_calls}
    if any(reply.values()):
        record.times, record.parts = [record.end_ns], [reply]
    elif written or timings.token_iterations:
        outline.osl = None if written else timings.token_iterations
        outline.caveats.append(caveats.NO_REPLY)
    else:
        record.parts = []
    outline.caveats += [caveats.NO_PROMPT] * (record.request is None)
    return base.timed(record)


def _under(cursor: Cursor, *names: str) -> Iterator[str]:
    """Stop before each item of an object's arrays of these names."""
    for key in cursor.fields():
        if key in names:
            yield from (key for _ in cursor.items())
        else:
            cursor.value()


def _survey(levels: list[_Level], cursor: Cursor) -> Iterator[Record]:
    for _ in _under(cursor, "benchmarks"):
        levels.append(level := _Level(len(levels) + 1))
        for key in cursor.fields():
            if key == "requests":
                for _ in _under(cursor, *_STATUSES):
                    yield from base.one(cursor, dict, lambda _: None)
            else:
                level.facts[key] = cursor.value()


def _requests(levels: Iterator[_Level], several: bool, cursor: Cursor) -> Iterator[Record]:
    for _ in _under(cursor, "benchmarks"):
        level = next(levels)
        for key in cursor.fields():
            if key == "requests":
                for status in _under(cursor, *_STATUSES):
                    yield from base.one(cursor, _Request, partial(_record, level, status, several))
            else:
                cursor.value()
        measured = level.fact("metrics", "request_totals", "total")
        if level.fact("config", "sample_size") is not None and isinstance(measured, int) and level.kept < measured:
            advice = "run GuideLLM without sample_size to keep them all"
            yield base.unreadable(f"benchmark {level.number} keeps {level.kept} of its {measured} requests; {advice}")


def read(path: Path) -> Iterator[Record]:
    """A benchmark's window follows its requests, so the file is read twice."""
    levels: list[_Level] = []
    for _ in base.walk(path, partial(_survey, levels)):
        pass
    yield from base.walk(path, partial(_requests, iter(levels), len(levels) > 1))
