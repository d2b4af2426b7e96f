"""One side's figures, each with its interval or the reason why it has none."""

from collections.abc import Iterator

import msgspec
import numpy as np

from aggregator.comparison import gates, noise
from aggregator.comparison.noise import Estimate, Sample
from aggregator.figures.metrics import COSTS, METRICS, SHARES, THROUGHPUTS
from aggregator.figures.stats import fewest_values, percentile_name
from aggregator.report import flow, goodput
from aggregator.report.results import Figures
from aggregator.report.row_set import RowSet, chunks
from aggregator.store.columns import Ints, is_ok, timed, whole

# The intervals of a random million are a little wider than those of all, and take 50 MB.
_GAPS = 1_000_000
NOT_POOLED = "not_pooled"


class NoInterval(msgspec.Struct, frozen=True):
    code: str
    reason: str


_NO_STARTS = NoInterval("no_start_times", "the file has no start times, so its rates have no interval")
Estimated = tuple[float | None, Estimate | NoInterval]
Estimates = dict[str, Estimated]


def each(parts: list[RowSet], data: list[Figures]) -> list[Estimates]:
    """`data` has the figures of each part. Chunks are read once for all."""
    # Requests without a time keep the order of their file.
    orders = [np.argsort(whole(rows.table, "start_ns"), kind="stable") for rows in parts]
    return list(map(_of, parts, data, orders, _gaps(parts, orders)))


def _of(rows: RowSet, data: Figures, order: Ints, gaps: tuple[Sample | None, int]) -> Estimates:
    found: Estimates = {}
    for metric in (*gates.JUDGED, "isl", "osl"):
        summary = data.metrics[metric]
        sample, count = gaps if METRICS[metric].of_gaps else _sample(rows, metric, order)
        found[f"{metric}.mean"] = summary.mean, sample.mean(summary["mean"]) if sample else _few(count)
        for percent in rows.settings["percentiles"]:
            value = summary[percentile_name(percent)]
            needed = max(noise.FEWEST, fewest_values(percent))
            result: Estimate | NoInterval = _few(count, needed)
            if percent in (0, 100):
                result = NoInterval("extreme", "an extreme has no interval")
            elif sample and len(sample) >= needed:
                result = sample.percentile(percent, value)
            found[f"{metric}.{percentile_name(percent)}"] = value, result
    for name, share in SHARES.items():
        value = getattr(data, name)
        part, of, known = share.amounts(rows.table)
        at = order[known[order]]
        found[name] = value, Sample(part[at] / of[at], of[at]).mean(value) if len(at) >= noise.FEWEST else _few(len(at))
    return found | dict(_rates(rows, data))


def _few(count: int, needed: int = noise.FEWEST) -> NoInterval:
    if not count:
        return NoInterval("absent", "no request has this figure")
    return NoInterval("too_few", f"too few requests ({count:,} of the {needed:,} needed)")


def _sample(rows: RowSet, metric: str, order: Ints) -> tuple[Sample | None, int]:
    """Return also how many requests have the metric."""
    values = rows.values(metric)
    weights = rows.weights(metric)
    order = order[~np.isnan(values[order] if weights is None else (values + weights)[order])]
    if len(order) < noise.FEWEST:
        return None, len(order)
    return Sample(values[order], None if weights is None else weights[order]), len(order)


def _gaps(parts: list[RowSet], orders: list[Ints]) -> Iterator[tuple[Sample | None, int]]:
    oks = [is_ok(rows.table) for rows in parts]
    ranks = [np.argsort(order) for order in orders]
    share = _GAPS / max(1, parts[0].gap_count())
    random = np.random.default_rng(0)
    kept = [[(np.empty(0), np.empty(0, np.int64))] for _ in parts]
    wanted = [(rows.row_numbers, whole(rows.table, "chunks")) for rows in parts]
    for index, some in chunks(parts[0].members, wanted):
        gaps, owners = some.gaps(oks[index])
        drawn = random.random(len(gaps)) < share if share < 1 else slice(None)
        kept[index].append((gaps[drawn], ranks[index][owners[drawn]]))
    for pieces in kept:
        gaps, places = map(np.concatenate, zip(*pieces, strict=True))
        count = int(np.count_nonzero(np.bincount(places)))
        yield Sample(gaps[np.argsort(places, kind="stable")], requests=count) if count >= noise.FEWEST else None, count


def _rates(rows: RowSet, data: Figures) -> Iterator[tuple[str, Estimated]]:
    origin, window = flow.window(rows.table)
    parts = [rows]
    if rows.early:  # those of the warm-up that end in the window are part of its flow
        ends = flow.times(rows.early.table, origin)[1]
        parts.append(rows.early.take((ends > 0) & (ends <= window)))
    placed = np.concatenate([timed(part.table) for part in parts])
    starts, ends = np.hstack([flow.times(part.table, origin) for part in parts])[:, placed] / 1e9
    for figure in gates.RATES:
        section, _, name = figure.partition(".")
        holder = getattr(data, section)
        if not holder or (name in COSTS and not rows.settings["cost_per_hour"]):
            continue
        value = getattr(holder, name)
        if data.unpooled:
            yield figure, (None, NoInterval(NOT_POOLED, data.unpooled.message))
        elif value is None:
            yield figure, (value, _few(0))
        elif rows.table["start_ns"].null_count:
            yield figure, (value, _NO_STARTS)
        elif len(ends) < noise.FEWEST:
            yield figure, (value, _few(len(ends)))
        else:
            amounts = [
                np.nan_to_num(THROUGHPUTS[name].amount(part.table)) * (goodput.met(part) if section == "goodput" else 1)
                for part in parts
            ]
            yield figure, (value, noise.rate(value, starts, ends, np.concatenate(amounts)[placed]))
