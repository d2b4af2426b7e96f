"""The figures of a set of requests."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from aggregator.model.columns import Floats, equals, numbers, present, timed, whole
from aggregator.model.metrics import MAIN, METRICS, OF_REQUESTS, RATES, rates, tally, total
from aggregator.model.stats import Figures, Histogram, summarize
from aggregator.report import outcomes
from aggregator.report.frame import Chunks, Frame, chunks
from aggregator.report.goodput import goodput
from aggregator.report.timeline import Timeline

BRIEF = ("n", "source", "status", "problem", "start_ns", "end_ns", "window_ns", *MAIN)
# Forty megabytes of gaps.
_EXACT_GAPS = 5_000_000
_GAP_PRECISION = 0.001


def throughput(frame: Frame) -> dict[str, float | None]:
    table = frame.table
    placed = timed(table)
    start, end = (whole(table, name)[placed] for name in ("start_ns", "end_ns"))
    window, busy = int(end.max()) - int(start.min()) if len(start) else None, end - start
    if (unplaced := ~present(table, "start_ns")).any():
        # A file without start times gives the duration of each of its runs, and two may be equal.
        runs = table.select(["source", "window_ns"])
        runs = runs.append_column("run", frame.tag("run")) if "run" in frame.tag_names() else runs
        durations = runs.filter(unplaced).group_by(runs.column_names).aggregate([])["window_ns"].to_pylist()
        window = None if None in durations else (window or 0) + sum(durations)
        busy = np.append(busy, np.nan_to_num(numbers(table, "e2e_ms")[unplaced]) * 1e6)
    concurrency = float(np.sort(busy).sum(dtype=float)) / window if window else None
    return rates(window, {name: total(rate.amount(table)) for name, rate in RATES.items()}) | {
        "concurrency": concurrency
    }


def values(frame: Frame, metric: str) -> Floats:
    """Return a metric for each request, with NaN for those that its statistics leave out."""
    counted = equals(frame.table, "status", "ok")
    if metric in frame.definition.with_failed:
        counted = counted | equals(frame.table, "status", "failed")
    return np.where(counted, numbers(frame.table, metric), np.nan)


def weights(frame: Frame, metric: str) -> Floats | None:
    return numbers(frame.table, "osl") if metric == "tpot_ms" and frame.definition.tpot_by_tokens else None


def metrics(frame: Frame, names: Sequence[str]) -> dict[str, Figures]:
    percentiles, method = frame.settings["percentiles"], frame.definition.percentiles
    return {
        name: summarize(values(frame, name), percentiles, method, METRICS[name].unit == "tokens", weights(frame, name))
        for name in names
    }


def brief(frame: Frame, names: Sequence[str] = MAIN) -> dict[str, Any]:
    """Return the figures that a definition changes. The main ones need only the columns in BRIEF."""
    return {"requests": tally(frame.table), "metrics": metrics(frame, names), "throughput": throughput(frame)}


class _Tally:
    """A frame's figures, some of which wait for its chunks. It lets go of the frame, which may be a large copy."""

    def __init__(self, frame: Frame, exact: bool) -> None:
        table = frame.table
        self._figures = found = brief(frame, OF_REQUESTS)
        found["metrics"] = dict.fromkeys(METRICS) | found["metrics"]
        found["goodput"] = goodput(frame, found["throughput"]["duration_s"])
        found |= {"finish_reasons": outcomes.finish_reasons(table), "errors": outcomes.errors(table)}
        self.wanted = whole(table, "n"), whole(table, "chunks")
        self._timeline, self._ok = Timeline(frame), equals(table, "status", "ok")
        self._percentiles, self._method = frame.settings["percentiles"], frame.definition.percentiles
        self._histogram = None if exact else Histogram(_GAP_PRECISION)
        self._gaps: list[Floats] = [np.empty(0)]

    def add(self, chunks: Chunks) -> None:
        self._timeline.add(chunks)
        (self._histogram.add if self._histogram else self._gaps.append)(chunks.gaps(self._ok)[0])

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
    for index, some in chunks(first.members, [one.wanted for one in tallies]):
        tallies[index].add(some)
    return [one.figures() for one in tallies]


def figures(frame: Frame) -> dict[str, Any]:
    groups = frame.places(frame.settings["by"])
    overall, *parts = each(chain([frame], (frame.take(at) for _, at in groups)))
    return overall | {"groups": [{"tags": tags, **own} for (tags, _), own in zip(groups, parts, strict=True)]}
