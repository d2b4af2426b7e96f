"""The figures of a set of requests."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow.compute as pc

from aggregator.figures.metrics import (
    MAIN,
    METRICS,
    OF_REQUESTS,
    RATES,
    cache_hit_rate,
    error_rate,
    rates,
    tally,
    total,
)
from aggregator.figures.stats import Figures, Histogram, summarize
from aggregator.report import conversations, flow, outcomes, separate, timeline
from aggregator.report.frame import Chunks, Frame, Tags, chunks
from aggregator.report.goodput import goodput
from aggregator.store.columns import Floats, equals, numbers, present, timed, whole

BRIEF = ("n", "source", "status", "problem", "start_ns", "end_ns", "window_ns", *MAIN)
# Forty megabytes of gaps.
_EXACT_GAPS = 5_000_000
_GAP_PRECISION = 0.001


def throughput(frame: Frame) -> dict[str, float | None]:
    table = frame.table
    placed = timed(table)
    start, end = (whole(table, name)[placed] for name in ("start_ns", "end_ns"))
    window = int(end.max()) - int(start.min()) if len(start) else None
    busy = end - start
    if (unplaced := ~present(table, "start_ns")).any():
        # A file without start times gives the duration of its run.
        durations = pc.unique(table["window_ns"].filter(unplaced)).to_pylist()
        window = None if None in durations else (window or 0) + sum(durations)
        busy = np.append(busy, np.nan_to_num(numbers(table, "e2e_ms")[unplaced]) * 1e6)
    more = flow.carried_totals(frame, frame.early)
    totals = {name: own + more[name] for name, rate in RATES.items() if (own := total(rate.amount(table))) is not None}
    concurrency = (float(np.sort(busy).sum(dtype=float)) + more["busy_ns"]) / window if window else None
    return rates(window, totals) | {"concurrency": concurrency}


def values(frame: Frame, metric: str) -> Floats:
    """Return a metric for each request, with NaN for those that its statistics leave out."""
    counted = equals(frame.table, "status", "ok")
    if metric in frame.definition.with_failed:
        counted = counted | equals(frame.table, "status", "failed")
    return np.where(counted, numbers(frame.table, metric), np.nan)


def weights(frame: Frame, metric: str) -> Floats | None:
    return numbers(frame.table, "osl") if metric == "tpot_ms" and frame.definition.tpot_by_tokens else None


def metrics(frame: Frame, names: Sequence[str]) -> dict[str, Figures]:
    percentiles = frame.settings["percentiles"]
    method = frame.definition.percentiles
    return {
        name: summarize(values(frame, name), percentiles, method, METRICS[name].unit == "tokens", weights(frame, name))
        for name in names
    }


def brief(frame: Frame, names: Sequence[str] = MAIN) -> dict[str, Any]:
    """Return the figures that a definition changes. The main ones need only the columns in BRIEF."""
    why = separate.unpooled(frame)
    speed = rates(None, {}) | {"concurrency": None} if why else throughput(frame)
    tokens_in = speed["input_tokens_per_s"]
    tokens_out = speed["output_tokens_per_s"]
    gpus = frame.settings["gpus"]
    speed["total_tokens_per_s"] = None if tokens_in is None or tokens_out is None else tokens_in + tokens_out
    speed["output_tokens_per_s_per_gpu"] = tokens_out / gpus if gpus and tokens_out is not None else None
    return {
        "requests": tally(frame.table),
        "metrics": metrics(frame, names),
        "throughput": speed,
        "unpooled": msgspec.to_builtins(why),
    }


def _estimated(frame: Frame) -> dict[str, int]:
    ok = equals(frame.table, "status", "ok")
    sources = {"isl": "isl_source", "osl": "osl_source", "tpot_ms": "tpot_source"}
    return {name: int((ok & equals(frame.table, source, "estimate")).sum()) for name, source in sources.items()}


class _Tally:
    """A frame's figures, some of which wait for its chunks. It lets go of the frame, which may be a large copy."""

    def __init__(self, frame: Frame, exact: bool) -> None:
        table = frame.table
        self._figures = found = brief(frame, OF_REQUESTS)
        found["metrics"] = dict.fromkeys(METRICS) | found["metrics"]
        found["goodput"] = goodput(frame, found["throughput"]["duration_s"])
        found |= {"finish_reasons": outcomes.finish_reasons(table), "errors": outcomes.errors(table)}
        found |= {"error_rate": error_rate(found["requests"]), "cache_hit_rate": cache_hit_rate(table)}
        found |= {"estimated": _estimated(frame), "conversations": conversations.figures(frame)}
        self.wanted = whole(table, "n"), whole(table, "chunks")
        self._timeline = None if found["unpooled"] else timeline.Timeline(frame)
        self._ok = equals(table, "status", "ok")
        self._percentiles = frame.settings["percentiles"]
        self._method = frame.definition.percentiles
        self._histogram = None if exact else Histogram(_GAP_PRECISION)
        self._gaps: list[Floats] = [np.empty(0)]

    def add(self, chunks: Chunks) -> None:
        if self._timeline:
            self._timeline.add(chunks)
        (self._histogram.add if self._histogram else self._gaps.append)(chunks.gaps(self._ok)[0])

    def figures(self) -> dict[str, Any]:
        if self._histogram:
            gaps = self._histogram.summarize(self._percentiles)
        else:
            gaps = summarize(np.concatenate(self._gaps), self._percentiles, self._method)
        self._figures["metrics"]["chunk_gap_ms"] = gaps
        return self._figures | (self._timeline.figures() if self._timeline else timeline.absent())


def each(frames: Iterable[Frame]) -> list[dict[str, Any]]:
    """Return the figures of a frame and then of its parts, reading the chunks once."""
    first = next(frames := iter(frames))
    exact = bool(np.maximum(whole(first.table, "chunks") - 1, 0).sum() <= _EXACT_GAPS)
    tallies = [_Tally(frame, exact) for frame in chain([first], frames)]
    for index, some in chunks(first.members, [one.wanted for one in tallies]):
        tallies[index].add(some)
    return [one.figures() for one in tallies]


def figures(frame: Frame) -> dict[str, Any]:
    """Separate tests are shown apart, as `levels`, even where no groups were asked for."""
    by = frame.settings["by"]
    names: list[dict[str, Tags]] = []

    def parts() -> Iterator[Frame]:
        for own, part in frame.parts(by or separate.levels(frame)):
            names.append({"tags": own, "load": separate.stated_load(part)})
            yield part

    overall, *others = each(chain([frame], parts()))
    found = [own | part for own, part in zip(names, others, strict=True)]
    return overall | {"groups": found if by else [], "levels": [] if by else found}


def with_emptied(frame: Frame, data: dict[str, Any]) -> dict[str, Any]:
    """Add the groups that the warm-up emptied, so that no capacity or gate passes them over."""
    if not frame.emptied:
        return data
    (nothing,) = each([msgspec.structs.replace(frame.take(np.zeros(0, int)), early=None)])
    kind = "groups" if frame.settings["by"] else "levels"
    return data | {kind: data[kind] + [{"tags": tags, "load": {}, **nothing} for tags in frame.emptied]}
