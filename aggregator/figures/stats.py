"""Summaries of a metric: exact from its values, or from a histogram where they are too many to keep."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from aggregator.store.columns import Floats

Method = Literal["linear", "lower", "inverted_cdf"]  # NumPy's ways to take a percentile


class Summary(dict[str, Any]):
    """One metric's statistics, as keys and as attributes. All but `count` are None if no request has the metric.

    It has the four usual percentiles, unless the report was asked for others. `percentile` gives any.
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

    if not TYPE_CHECKING:  # or a checker would accept any name

        def __getattr__(self, name: str) -> Any:
            if name not in self:
                raise AttributeError(f"this summary has no {name}")
            return self[name]

    def percentile(self, percent: float) -> float | None:
        name = percentile_name(percent)
        if name not in self:
            raise KeyError(f"this report has no {name}; ask for it with percentiles=[{percent:g}]")
        return self.get(name)

    @property
    def percentile_names(self) -> list[str]:
        return [name for name in self if re.fullmatch(r"p[\d.]+", name)]

    @property
    def middle_and_tail(self) -> list[str]:
        """The names of the statistics that stand for a metric: its middle, and its highest percentile."""
        highest = max(self.percentile_names, key=lambda name: float(name[1:]))
        return list(dict.fromkeys(["p50" if "p50" in self else "mean", highest]))


def percentile_name(percentile: float) -> str:
    return f"p{percentile:.10f}".rstrip("0").rstrip(".")


def fewest_values(percentile: float) -> int:
    """Return the fewest values of which one lies beyond this percentile. 0 and 100 ask only for an extreme."""
    tail = min(percentile, 100 - percentile)
    return math.ceil(round(100 / tail, 6)) if tail else 0


def _summary(count: int, figures: Sequence[float], percentiles: Sequence[float], whole: bool) -> Summary:
    names = ["total", "mean", "std", "min", "max", *map(percentile_name, percentiles)]
    summary = Summary(count=count, **dict.fromkeys(names))
    for name, figure in zip(names, figures, strict=False):
        summary[name] = int(figure) if whole and name in ("total", "min", "max") else float(figure)
    return summary


def summarize(
    values: Floats, percentiles: Sequence[float], method: Method, whole: bool = False, weights: Floats | None = None
) -> Summary:
    """NaN is a value that does not exist. `whole` says that the values are counts.

    Weights leave `count` and `total` as they are. Only the inverse CDF has a weighted form.
    """
    kept = ~np.isnan(values) if weights is None else ~np.isnan(values) & (weights > 0)
    values = values[kept]
    if not len(values):
        return _summary(0, (), percentiles, whole)
    # Sorted first, so that the sums do not depend on the order in which writers were read.
    if weights is None:
        values.sort()
        ranks = np.percentile(values, percentiles, method=method)
    else:
        order = np.lexsort((weights[kept], values))
        values = values[order]
        weights = weights[kept][order]
        so_far = weights.cumsum()
        ranks = values[(so_far / so_far[-1]).searchsorted(np.divide(percentiles, 100))]
    mean = np.average(values, weights=weights)
    spread = math.sqrt(np.average((values - mean) ** 2, weights=weights))
    return _summary(len(values), [values.sum(), mean, spread, values[0], values[-1], *ranks], percentiles, whole)


class Histogram:
    """Each percentile is within `precision` of the nearest value's, as a ratio. The other figures are exact."""

    _LEAST = 1e-6
    _MOST = 1e13

    def __init__(self, precision: float) -> None:
        self.precision = precision
        self._step = 2 * math.log1p(precision)
        self._buckets = np.zeros(int(math.log(self._MOST / self._LEAST) / self._step) + 1, np.int64)
        self._count = 0
        self._total = self._spread = 0.0
        self._min = math.inf
        self._max = -math.inf

    def add(self, values: Floats) -> None:
        values = values[~np.isnan(values)]
        count = len(values)
        if not count:
            return
        buckets = np.log(values.clip(self._LEAST, self._MOST) / self._LEAST) / self._step
        self._buckets += np.bincount(buckets.astype(np.int64), minlength=len(self._buckets))
        total = float(values.sum())
        apart = total / count - self._total / (self._count or 1)
        self._spread += float(values.var()) * count + apart * apart * count * self._count / (count + self._count)
        self._count += count
        self._total += total
        self._min = min(self._min, values.min())
        self._max = max(self._max, values.max())

    def summarize(self, percentiles: Sequence[float], whole: bool = False) -> Summary:
        count = self._count
        if not count:
            return _summary(0, (), percentiles, whole)
        buckets = self._buckets.cumsum().searchsorted([round(p / 100 * (count - 1)) + 1 for p in percentiles])
        ranks = np.where(buckets, self._LEAST * np.exp((buckets + 0.5) * self._step), 0).clip(self._min, self._max)
        figures = [self._total, self._total / count, math.sqrt(self._spread / count), self._min, self._max, *ranks]
        summary = _summary(count, figures, percentiles, whole)
        summary["precision"] = self.precision
        return summary
