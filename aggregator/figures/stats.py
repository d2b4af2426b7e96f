"""Summaries of a metric: exact from its values, or from a histogram where they are too many to keep."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from aggregator.store.columns import Floats

Figures = dict[str, Any]  # a Summary, as JSON has it
_MANY = 100_000


class Summary:
    """One metric's statistics. All but `count` are None if no request has the metric.

    The four usual percentiles are attributes, unless the report was asked for others. `percentile` gives any.
    """

    count: int
    total: float | None
    mean: float | None
    std: float | None
    min: float | None
    max: float | None
    p50: float | None
    p90: float | None
    p95: float | None
    p99: float | None

    def __init__(self, figures: Figures) -> None:
        vars(self).update(figures)

    def percentile(self, percent: float) -> float | None:
        if (name := percentile_name(percent)) not in vars(self):
            raise KeyError(f"this report has no {name}; ask for it with percentiles=[{percent:g}]")
        value: float | None = getattr(self, name)
        return value

    def __repr__(self) -> str:
        return f"Summary({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def percentile_name(percentile: float) -> str:
    return f"p{percentile:.10f}".rstrip("0").rstrip(".")


def percentile_names(figures: Figures) -> list[str]:
    return [name for name in figures if re.fullmatch(r"p[\d.]+", name)]


def middle_and_tail(figures: Figures) -> list[str]:
    """Name the statistics that stand for a metric: its middle, and its highest percentile."""
    highest = max(percentile_names(figures), key=lambda name: float(name[1:]))
    return list(dict.fromkeys(["p50" if "p50" in figures else "mean", highest]))


def fewest_values(percentile: float) -> int:
    """Return the fewest values of which one lies beyond this percentile. 0 and 100 ask only for an extreme."""
    tail = min(percentile, 100 - percentile)
    return math.ceil(round(100 / tail, 6)) if tail else 0


def _shaped(count: int, figures: Sequence[float], percentiles: Sequence[float], whole: bool) -> Figures:
    names = ["total", "mean", "std", "min", "max", *map(percentile_name, percentiles)]
    if not count:
        return {"count": 0, **dict.fromkeys(names)}
    summary: Figures = {"count": count, **dict(zip(names, map(float, figures), strict=True))}
    return summary | {name: int(summary[name]) for name in ("total", "min", "max") if whole}


def summarize(
    values: Floats,
    percentiles: Sequence[float],
    method: Literal["linear", "lower", "inverted_cdf"] = "linear",
    whole: bool = False,
    weights: Floats | None = None,
) -> Figures:
    """NaN is a value that does not exist. `whole` says that the values are counts."""
    if weights is not None:
        return _weighted(values, weights, percentiles)
    if len(values) > _MANY and method == "linear" and values.min() >= 0:  # so none is NaN
        return _of_many(values, percentiles, whole)
    # Sorted first, so that the sums do not depend on the order in which writers were read.
    values = np.sort(values[~np.isnan(values)])
    if not len(values):
        return _shaped(0, (), percentiles, whole)
    ranks = np.percentile(values, percentiles, method=method)
    figures = [values.sum(), values.mean(), values.std(), values[0], values[-1], *ranks]
    return _shaped(len(values), figures, percentiles, whole)


def _of_many(values: Floats, percentiles: Sequence[float], whole: bool) -> Figures:
    """Sort only the values that lie near a percentile. The leading bits of a float that is not negative order it."""
    keys = np.clip(values, 2.0**-20, 2.0**44).view(np.int64) >> 40
    keys -= keys.min()
    counts = np.bincount(keys)
    places = np.array([0, 100, *percentiles]) / 100 * (len(values) - 1)
    ranks = np.array([np.floor(places), np.ceil(places)], np.int64)
    buckets = counts.cumsum().searchsorted(ranks, "right")
    wanted = np.zeros(len(counts), bool)
    wanted[buckets] = True
    low, high = np.sort(values[wanted[keys]])[ranks - np.where(wanted, 0, counts).cumsum()[buckets]]
    # The last digits of a sum depend on the order in which writers were read.
    sums = (float(f"{figure:.12g}") for figure in (values.sum(), values.mean(), values.std()))
    return _shaped(len(values), [*sums, *(low + (high - low) * (places - ranks[0]))], percentiles, whole)


def _weighted(values: Floats, weights: Floats, percentiles: Sequence[float]) -> Figures:
    """Weights leave `count` and `total` as they are. Only the inverse CDF has a weighted form."""
    kept = ~np.isnan(values) & (weights > 0)
    order = np.lexsort((weights[kept], values[kept]))
    values = values[kept][order]
    weights = weights[kept][order]
    if not len(values):
        return _shaped(0, (), percentiles, False)
    mean = np.average(values, weights=weights)
    spread = math.sqrt(np.average((values - mean) ** 2, weights=weights))
    ranks = values[((so_far := np.cumsum(weights)) / so_far[-1]).searchsorted(np.divide(percentiles, 100))]
    return _shaped(len(values), [values.sum(), mean, spread, values[0], values[-1], *ranks], percentiles, False)


class Histogram:
    """Each percentile is within `precision` of the nearest value's, as a ratio. The other figures are exact."""

    _LEAST = 1e-6
    _MOST = 1e13

    def __init__(self, precision: float) -> None:
        self.precision = precision
        self._step = 2 * math.log1p(precision)
        self._buckets = np.zeros(int(math.log(self._MOST / self._LEAST) / self._step) + 1, np.int64)
        self._count = 0
        self._total = 0.0
        self._spread = 0.0
        self._min = math.inf
        self._max = -math.inf

    def add(self, values: Floats) -> None:
        values = values[~np.isnan(values)]
        if not (count := len(values)):
            return
        buckets = np.log(values.clip(self._LEAST, self._MOST) / self._LEAST) / self._step
        self._buckets += np.bincount(buckets.astype(np.int64), minlength=len(self._buckets))
        total = float(values.sum())
        apart = total / count - self._total / (self._count or 1)
        self._spread += float(values.var()) * count + apart * apart * count * self._count / (count + self._count)
        self._count = self._count + count
        self._total = self._total + total
        self._min = min(self._min, values.min())
        self._max = max(self._max, values.max())

    def summarize(self, percentiles: Sequence[float], whole: bool = False) -> Figures:
        if not (count := self._count):
            return _shaped(0, (), percentiles, whole)
        buckets = self._buckets.cumsum().searchsorted([round(p / 100 * (count - 1)) + 1 for p in percentiles])
        ranks = np.where(buckets, self._LEAST * np.exp((buckets + 0.5) * self._step), 0).clip(self._min, self._max)
        figures = [self._total, self._total / count, math.sqrt(self._spread / count), self._min, self._max, *ranks]
        return _shaped(count, figures, percentiles, whole) | {"precision": self.precision}
