"""One side's figures, each with its interval or the reason why it has none."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from aggregator.comparison import gates, noise
from aggregator.comparison.noise import Estimate, Sample
from aggregator.report import figures, goodput
from aggregator.report.frame import Floats, Frame, Ints, equals, numbers

# The intervals of a random million are a little wider than those of all, and take 50 MB.
_GAPS = 1_000_000
Estimates = dict[str, tuple[float | None, Estimate | str]]


def of(frame: Frame, data: dict[str, Any]) -> Estimates:
    """`data` has the frame's figures."""
    order = np.argsort(pc.fill_null(frame.table["start_ns"], 0).to_numpy(), kind="stable")
    found: Estimates = {}
    for metric in (*gates.METRICS, "isl", "osl"):
        summary = data["metrics"][metric]
        sample, count = _sample(frame, metric, order) if summary["count"] else (None, 0)
        found[f"{metric}.mean"] = summary["mean"], sample.mean(summary["mean"]) if sample else _few(count)
        for percent in frame.settings.percentiles:
            value, tail = summary[f"p{percent:g}"], min(percent, 100 - percent)
            needed = max(noise.FEWEST, math.ceil(round(100 / tail, 6))) if tail else 0
            result: Estimate | str = "an extreme has no interval"
            if needed:
                result = sample.percentile(percent, value) if sample and len(sample) >= needed else _few(count, needed)
            found[f"{metric}.p{percent:g}"] = value, result
    return found | dict(_rates(frame, data))


def _few(count: int, needed: int = noise.FEWEST) -> str:
    return f"too few requests ({count:,} of the {needed:,} needed)" if count else "no request has this figure"


def _sample(frame: Frame, metric: str, order: Ints) -> tuple[Sample | None, int]:
    """Return also how many requests have the metric."""
    if metric == "chunk_gap_ms":
        values, count = _gaps(frame, order)
        return Sample(values, requests=count) if count >= noise.FEWEST else None, count
    values, weights = figures.values(frame, metric), figures.weights(frame, metric)
    order = order[~np.isnan(values[order] if weights is None else (values + weights)[order])]
    if len(order) < noise.FEWEST:
        return None, len(order)
    return Sample(values[order], None if weights is None else weights[order]), len(order)


def _gaps(frame: Frame, order: Ints) -> tuple[Floats, int]:
    ok, rank = equals(frame.table, "status", "ok"), np.argsort(order)
    share = _GAPS / max(1, np.nansum(numbers(frame.table, "chunks")[ok] - 1))
    random = np.random.default_rng(0)
    gaps, ranks = [np.empty(0)], [np.empty(0, np.int64)]
    for chunks in frame.chunks():
        [places] = np.nonzero((chunks.request[1:] == chunks.request[:-1]) & ok[chunks.request[1:]])
        if share < 1:
            places = places[random.random(len(places)) < share]
        gaps.append((chunks.time_ns[places + 1] - chunks.time_ns[places]) / 1e6)
        ranks.append(rank[chunks.request[places]])
    owners = np.concatenate(ranks)
    return np.concatenate(gaps)[np.argsort(owners, kind="stable")], int(np.count_nonzero(np.bincount(owners)))


def _rates(frame: Frame, data: dict[str, Any]) -> Iterator[tuple[str, tuple[float | None, Estimate | str]]]:
    table = frame.table
    timed = ~np.isnan(numbers(table, "e2e_ms"))
    starts, ends = (table[name].filter(timed).to_numpy() for name in ("start_ns", "end_ns"))
    origin = starts.min() if len(starts) else 0
    starts, ends = (starts - origin) / 1e9, (ends - origin) / 1e9
    ok, isl, osl = equals(table, "status", "ok"), *(np.nan_to_num(numbers(table, name)) for name in ("isl", "osl"))
    amounts = {
        "throughput.requests_per_s": ok,
        "throughput.input_tokens_per_s": isl * ok,
        "throughput.output_tokens_per_s": osl * ~equals(table, "status", "failed"),
    }
    if data["goodput"]:
        good = goodput.met(frame)
        amounts |= {"goodput.requests_per_s": good, "goodput.output_tokens_per_s": osl * good}
    for figure, amount in amounts.items():
        section, _, name = figure.partition(".")
        if (value := data[section][name]) is None or len(ends) < noise.FEWEST:
            yield figure, (value, _few(0 if value is None else len(ends)))
        else:
            yield figure, (value, noise.rate(value, starts, ends, amount[timed].astype(float)))
