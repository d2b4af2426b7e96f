"""One side's figures, each with its interval or the reason why it has none."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from aggregator.comparison import gates, noise
from aggregator.comparison.noise import Estimate, Sample
from aggregator.figures.metrics import METRICS, RATES
from aggregator.figures.stats import fewest_values, percentile_name
from aggregator.report import figures, flow, goodput
from aggregator.report.frame import Frame, chunks
from aggregator.store.columns import Ints, equals, timed, whole

# The intervals of a random million are a little wider than those of all, and take 50 MB.
_GAPS = 1_000_000
NOT_POOLED = "not_pooled"


class NoInterval(msgspec.Struct, frozen=True):
    code: str
    reason: str


Estimated = tuple[float | None, Estimate | NoInterval]
Estimates = dict[str, Estimated]


def each(frames: list[Frame], data: list[dict[str, Any]]) -> list[Estimates]:
    """`data` has the figures of each frame. Chunks are read once for all."""
    # Requests without a time keep the order of their file.
    orders = [np.argsort(whole(frame.table, "start_ns"), kind="stable") for frame in frames]
    return list(map(_of, frames, data, orders, _gaps(frames, orders)))


def _of(frame: Frame, data: dict[str, Any], order: Ints, gaps: tuple[Sample | None, int]) -> Estimates:
    found: Estimates = {}
    for metric in (*gates.JUDGED, "isl", "osl"):
        summary = data["metrics"][metric]
        sample, count = gaps if METRICS[metric].of_gaps else _sample(frame, metric, order)
        found[f"{metric}.mean"] = summary["mean"], sample.mean(summary["mean"]) if sample else _few(count)
        for percent in frame.settings["percentiles"]:
            value = summary[percentile_name(percent)]
            needed = max(noise.FEWEST, fewest_values(percent))
            result: Estimate | NoInterval = NoInterval("extreme", "an extreme has no interval")
            if 0 < percent < 100:
                result = sample.percentile(percent, value) if sample and len(sample) >= needed else _few(count, needed)
            found[f"{metric}.{percentile_name(percent)}"] = value, result
    return found | dict(_rates(frame, data))


def _few(count: int, needed: int = noise.FEWEST) -> NoInterval:
    if not count:
        return NoInterval("absent", "no request has this figure")
    return NoInterval("too_few", f"too few requests ({count:,} of the {needed:,} needed)")


def _sample(frame: Frame, metric: str, order: Ints) -> tuple[Sample | None, int]:
    """Return also how many requests have the metric."""
    values = figures.values(frame, metric)
    weights = figures.weights(frame, metric)
    order = order[~np.isnan(values[order] if weights is None else (values + weights)[order])]
    if len(order) < noise.FEWEST:
        return None, len(order)
    return Sample(values[order], None if weights is None else weights[order]), len(order)


def _gaps(frames: list[Frame], orders: list[Ints]) -> Iterator[tuple[Sample | None, int]]:
    oks = [equals(frame.table, "status", "ok") for frame in frames]
    ranks = [np.argsort(order) for order in orders]
    share = _GAPS / max(1, np.maximum(whole(frames[0].table, "chunks") - 1, 0).sum())
    random = np.random.default_rng(0)
    kept = [[(np.empty(0), np.empty(0, np.int64))] for _ in frames]
    wanted = [(whole(frame.table, "n"), whole(frame.table, "chunks")) for frame in frames]
    for index, some in chunks(frames[0].members, wanted):
        gaps, owners = some.gaps(oks[index])
        drawn = random.random(len(gaps)) < share if share < 1 else slice(None)
        kept[index].append((gaps[drawn], ranks[index][owners[drawn]]))
    for pieces in kept:
        gaps, places = map(np.concatenate, zip(*pieces, strict=True))
        count = int(np.count_nonzero(np.bincount(places)))
        yield Sample(gaps[np.argsort(places, kind="stable")], requests=count) if count >= noise.FEWEST else None, count


def _rates(frame: Frame, data: dict[str, Any]) -> Iterator[tuple[str, Estimated]]:
    origin, window = flow.window(frame.table) or (0, 0)
    frames = [frame]
    if frame.early:  # those of the warm-up that end in the window are part of its flow
        ends = flow.times(frame.early.table, origin)[1]
        frames.append(frame.early.take((ends > 0) & (ends <= window)))
    placed = np.concatenate([timed(part.table) for part in frames])
    starts, ends = np.hstack([flow.times(part.table, origin) for part in frames])[:, placed] / 1e9
    for figure in gates.RATES:
        section, _, name = figure.partition(".")
        if not data[section]:
            continue
        if data["unpooled"]:
            yield figure, (None, NoInterval(NOT_POOLED, data["unpooled"]["message"]))
        elif (value := data[section][name]) is None:
            yield figure, (value, _few(0))
        elif frame.table["start_ns"].null_count:
            yield (
                figure,
                (value, NoInterval("no_start_times", "the file has no start times, so its rates have no interval")),
            )
        elif len(ends) < noise.FEWEST:
            yield figure, (value, _few(len(ends)))
        else:
            amounts = [
                np.nan_to_num(RATES[name].amount(part.table)) * (goodput.met(part) if section == "goodput" else 1)
                for part in frames
            ]
            yield figure, (value, noise.rate(value, starts, ends, np.concatenate(amounts)[placed]))
