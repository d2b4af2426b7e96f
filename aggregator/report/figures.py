"""The figures of a set of requests."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.model.columns import Floats, equals, numbers, present, timed, whole
from aggregator.model.stats import Histogram, Summary, summarize
from aggregator.report import outcomes
from aggregator.report.frame import Chunks, Frame, chunks
from aggregator.report.goodput import goodput
from aggregator.report.timeline import Timeline, rates

STATUSES = ("ok", "failed", "unfinished")
METRICS = ("isl", "osl", "ttft_ms", "tpot_ms", "e2e_ms")
ALL_METRICS = (
    *METRICS,
    *("first_answer_ms", "tokens_per_s_per_user"),
    *("reasoning_tokens", "hidden_reasoning_tokens", "tool_call_tokens", "cached_tokens", "requested_osl"),
    *("send_delay_ms", "scheduled_ttft_ms", "scheduled_e2e_ms"),
)
BRIEF = ("n", "source", "status", "problem", "start_ns", "end_ns", "window_ns", *METRICS)
# Forty megabytes of gaps.
_EXACT_GAPS = 5_000_000
_GAP_PRECISION = 0.001


def is_count(metric: str) -> bool:
    return metric.endswith(("isl", "osl", "_tokens"))


def requests(table: pa.Table) -> dict[str, int]:
    masks = {status: equals(table, "status", status) for status in STATUSES}
    lacking = np.isnan(numbers(table, "isl") + numbers(table, "osl")) & masks["ok"] & present(table, "problem")
    tally = {status: int(mask.sum()) for status, mask in masks.items()}
    return {"total": len(table), **tally, "uncounted": int(lacking.sum())}


def throughput(frame: Frame) -> dict[str, float | None]:
    table = frame.table
    ok, failed, placed = equals(table, "status", "ok"), equals(table, "status", "failed"), timed(table)
    start, end = (whole(table, name)[placed] for name in ("start_ns", "end_ns"))
    window, busy = int(end.max()) - int(start.min()) if len(start) else None, end - start
    if (unplaced := ~present(table, "start_ns")).any():
        # A file without start times gives the duration of each of its runs, and two may be equal.
        runs = table.select(["source", "window_ns"])
        runs = runs.append_column("run", frame.tag("run")) if "run" in frame.tag_names() else runs
        durations = runs.filter(unplaced).group_by(runs.column_names).aggregate([])["window_ns"].to_pylist()
        window = None if None in durations else (window or 0) + sum(durations)
        busy = np.append(busy, np.nan_to_num(numbers(table, "e2e_ms")[unplaced]) * 1e6)
    tokens_in, tokens_out = pc.sum(table["isl"].filter(ok)), pc.sum(table["osl"].filter(~failed))
    concurrency = float(np.sort(busy).sum(dtype=float)) / window if window else None
    return rates(window, int(ok.sum()), tokens_in.as_py(), tokens_out.as_py()) | {"concurrency": concurrency}


def values(frame: Frame, metric: str) -> Floats:
    """Return a metric for each request, with NaN for those that its statistics leave out."""
    counted = equals(frame.table, "status", "ok")
    if metric in frame.definition.with_failed:
        counted = counted | equals(frame.table, "status", "failed")
    return np.where(counted, numbers(frame.table, metric), np.nan)


def weights(frame: Frame, metric: str) -> Floats | None:
    return numbers(frame.table, "osl") if metric == "tpot_ms" and frame.definition.tpot_by_tokens else None


def metrics(frame: Frame, names: Sequence[str] = ALL_METRICS) -> dict[str, Summary]:
    percentiles, method = frame.settings.percentiles, frame.definition.percentiles
    return {n: summarize(values(frame, n), percentiles, method, is_count(n), weights(frame, n)) for n in names}


def brief(frame: Frame) -> dict[str, Any]:
    """Return the figures that a definition changes. They need only the columns in BRIEF."""
    table = frame.table
    return {"requests": requests(table), "metrics": metrics(frame, METRICS), "throughput": throughput(frame)}


class _Tally:
    """A frame's figures, some of which wait for its chunks. It lets go of the frame, which may be a large copy."""

    def __init__(self, frame: Frame, exact: bool) -> None:
        table = frame.table
        self._figures = found = brief(frame)
        found["metrics"] |= {"chunk_gap_ms": None} | metrics(frame, ALL_METRICS[len(METRICS) :])
        found["goodput"] = goodput(frame, found["throughput"]["duration_s"])
        found |= {"finish_reasons": outcomes.finish_reasons(table), "errors": outcomes.errors(table)}
        self.wanted = whole(table, "n"), whole(table, "chunks")
        self._timeline, self._ok = Timeline(frame), equals(table, "status", "ok")
        self._percentiles, self._method = frame.settings.percentiles, frame.definition.percentiles
        self._histogram = None if exact else Histogram(_GAP_PRECISION)
        self._gaps: list[Floats] = [np.empty(0)]

    def add(self, chunks: Chunks) -> None:
        self._timeline.add(chunks)
        within = np.repeat(self._ok[chunks.requests], chunks.counts)
        within[chunks.counts.cumsum() - 1] = False  # from a request's last chunk to the next one's first
        (self._histogram.add if self._histogram else self._gaps.append)(np.diff(chunks.time_ns)[within[:-1]] / 1e6)

    def figures(self) -> dict[str, Any]:
        if self._histogram:
            gaps = self._histogram.summarize(self._percentiles)
        else:
            gaps = summarize(np.concatenate(self._gaps), self._percentiles, self._method)
        self._figures["metrics"]["chunk_gap_ms"] = gaps
        return self._figures | self._timeline.figures()


def each(frames: Iterable[Frame]) -> list[dict[str, Any]]:
    """Return the figures of a frame and then of its parts, reading the chunks once."""
    first = next(frames := iter(frames))
    exact = bool(np.maximum(whole(first.table, "chunks") - 1, 0).sum() <= _EXACT_GAPS)
    tallies = [_Tally(frame, exact) for frame in chain([first], frames)]
    for index, some in chunks(first.members, [tally.wanted for tally in tallies]):
        tallies[index].add(some)
    return [tally.figures() for tally in tallies]


def figures(frame: Frame) -> dict[str, Any]:
    groups = frame.places(frame.settings.by)
    overall, *parts = each(chain([frame], (frame.take(at) for _, at in groups)))
    return overall | {"groups": [{"tags": tags, **own} for (tags, _), own in zip(groups, parts, strict=True)]}
