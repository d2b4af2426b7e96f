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
from aggregator.store.columns import Floats, Ints

# The intervals of a random million are a little wider than those of all, and take 50 MB.
_GAPS = 1_000_000
NOT_POOLED = "not_pooled"


class NoInterval(msgspec.Struct, frozen=True):
    code: str
    reason: str


Estimates = dict[str, tuple[float | None, Estimate | NoInterval]]
_Series = tuple[Floats, Floats | None, int]  # values in order of time, their weights, and how many requests gave them


def each(parts: list[RowSet], data: list[Figures]) -> Iterator[Estimates]:
    """`data` has the figures of each part. Chunks are read once for all."""
    return map(_of, parts, data, _gaps(parts))


def _of(rows: RowSet, data: Figures, gaps: _Series) -> Estimates:
    order = rows.starts.argsort(kind="stable")  # requests without a time keep the order of their file
    found: Estimates = {}
    for metric in (*gates.JUDGED, "isl", "osl"):
        summary = data.metrics[metric]
        values, weights, count = gaps if METRICS[metric].of_gaps else _series(rows, metric, order)
        sample = Sample(values, weights, count) if count >= noise.FEWEST else None
        found[f"{metric}.mean"] = summary.mean, sample.mean(summary["mean"]) if sample else _few(count)
        for percent in rows.settings["percentiles"]:
            name = percentile_name(percent)
            needed = max(noise.FEWEST, fewest_values(percent))
            result: Estimate | NoInterval = _few(count, needed)
            if percent in (0, 100):
                result = NoInterval("extreme", "an extreme has no interval")
            elif sample and len(values) >= needed:
                result = sample.percentile(percent, summary[name])
            found[f"{metric}.{name}"] = summary[name], result
    for name, share in SHARES.items():
        value = getattr(data, name)
        part, of, known = share.amounts(rows.table)
        at = order[known[order]]
        found[name] = value, Sample(part[at] / of[at], of[at]).mean(value) if len(at) >= noise.FEWEST else _few(len(at))
    return found | _rates(rows, data)


def _few(count: int, needed: int = noise.FEWEST) -> NoInterval:
    if not count:
        return NoInterval("absent", "no request has this figure")
    return NoInterval("too_few", f"too few requests ({count:,} of the {needed:,} needed)")


def _series(rows: RowSet, metric: str, order: Ints) -> _Series:
    values = rows.values(metric)
    weights = rows.weights(metric)
    weights = np.ones_like(values) if weights is None else weights
    at = order[~np.isnan(values + weights)[order]]
    return values[at], weights[at], len(at)


def _gaps(parts: list[RowSet]) -> Iterator[_Series]:
    share = _GAPS / max(1, parts[0].gap_count())
    random = np.random.default_rng(0)
    kept = [[(np.empty(0), np.empty(0, np.int64))] for _ in parts]
    for index, some in chunks(parts[0].members, [rows.row_numbers for rows in parts]):
        gaps, owners = some.gaps(parts[index].ok)
        drawn = random.random(len(gaps)) < share
        kept[index].append((gaps[drawn], owners[drawn]))
    for rows, pieces in zip(parts, kept, strict=True):
        gaps, owners = map(np.concatenate, zip(*pieces, strict=True))
        yield gaps[rows.starts[owners].argsort(kind="stable")], None, len(np.unique(owners))


def _rates(rows: RowSet, data: Figures) -> Estimates:
    both, times = flow.in_flight(rows)
    placed = both.placed & (times[1] <= rows.window_ns)  # one of the warm-up may end after the window
    starts, ends = times[:, placed] / 1e9
    found: Estimates = {}
    for figure in gates.RATES:
        section, _, name = figure.partition(".")
        holder = getattr(data, section)
        if not holder or (name in COSTS and not rows.settings["cost_per_hour"]):
            continue
        value = getattr(holder, name)
        result: Estimate | NoInterval
        if data.unpooled:
            result = NoInterval(NOT_POOLED, data.unpooled.message)
        elif value is None:
            result = _few(0)
        elif rows.table["start_ns"].null_count:
            result = NoInterval("no_start_times", "the file has no start times, so its rates have no interval")
        elif len(ends) < noise.FEWEST:
            result = _few(len(ends))
        else:
            amounts = np.nan_to_num(THROUGHPUTS[name].amount(both.table))
            if section == "goodput":
                amounts *= goodput.met(both)
            result = noise.rate(value, starts, ends, amounts[placed])
        found[figure] = value, result
    return found
