"""What a page draws of a report's rows. Its size does not grow with their number."""

import math
from typing import Any

import msgspec
import numpy as np
import pyarrow.compute as pc

from aggregator.figures.metrics import METRICS, prompt_tokens
from aggregator.figures.separation import FEW_LEVELS
from aggregator.figures.words import group_name, some
from aggregator.model.codes import Code, Notice
from aggregator.render.page import redact
from aggregator.report import build, groups, outcomes, separate
from aggregator.report.capacity import by_load, fastest
from aggregator.report.results import Errors, Figures, Group, Period, ReportData, Tags
from aggregator.report.row_set import RowSet
from aggregator.store.columns import Floats, as_column, is_ok, numbers

DRAWN = sorted((name for name, it in METRICS.items() if it.main or it.drawn), key=lambda n: METRICS[n].unit == "tokens")
POINTS = 1200  # in a scatter, over all its series
MOST_LEVELS = FEW_LEVELS
_STEPS, _FEWEST_STEPS = 800, 100  # of cumulative curves: over all series, and in one
_BINS = 40
_SLOWEST = 10
_PROBLEMS = 5
_A_SLICE = 5
_FEWEST_SLICES = 12
_MOST_SLICES = 500


class Spread(msgspec.Struct):
    """A metric's distribution, as a histogram and as a cumulative curve."""

    edges: Floats
    shares: Floats
    values: Floats
    below: Floats
    log: bool


class Series(msgspec.Struct):
    name: str
    figures: Figures
    spreads: dict[str, Spread]
    points: dict[str, Floats]  # of some requests: each metric in DRAWN, start_s, and their tokens in the cache
    sampled: bool
    slices: dict[str, Floats]  # their edges, and each figure that the timeline draws


class Sketch(msgspec.Struct):
    report: ReportData
    series: list[Series]
    levels: list[Group]
    slowest: list[dict[str, Any]]  # some columns of the slowest requests
    errors: list[Errors]
    warnings: list[Notice]

    @property
    def capacities(self) -> list[Tags | None]:
        return [sweep.capacity.tags for sweep in self.report.sweeps if sweep.capacity]

    @property
    def headline(self) -> tuple[str, Figures]:
        """Name the figures that lead the page. Separate tests have none in common, so one level's stand for them."""
        report = self.report
        if report.sweeps:
            best = report.sweeps[0]
            passes = best.capacity and best.capacity.tags
            [level] = (level for level in self.levels if level.tags == (passes or best.peak.tags))
            return "Capacity" if passes else "Peak", level
        return ("Peak", fastest(self.levels)) if report.unpooled and self.levels else ("Output throughput", report)


def is_wide(values: Floats) -> bool:
    """Tell whether values need a logarithmic axis."""
    values = values[~np.isnan(values)]
    return bool(len(values) and values.min() > 0 and values.max() > max(30 * values.min(), 5 * np.median(values)))


def _spread(values: Floats, weights: Floats | None, counts: bool, steps: int) -> Spread:
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    values = values[order]
    weights = np.ones(len(order)) if weights is None else np.nan_to_num(weights[order])
    weights = weights / (weights.sum() or 1)
    low = values[0]
    high = values[-1]
    log = is_wide(values)
    bins = int(np.clip(2 * np.sqrt(len(values)), 10, _BINS))
    if log:
        edges = np.geomspace(low * 0.999, high * 1.001, bins + 1)
    elif counts:  # bins of unequal numbers of integers would show teeth
        step = np.ceil((high - low + 1) / bins)
        edges = np.arange(low - 0.5, high + step, step)
    else:
        slack = max((high - low) * 1e-3, abs(high) * 0.01 if high - low < 1e-6 else 0, 1e-6)
        edges = np.linspace(low - slack, high + slack, bins + 1)
    kept = np.unique(np.linspace(0, len(values) - 1, steps).astype(int))
    return Spread(edges, np.histogram(values, edges, weights=weights)[0], values[kept], weights.cumsum()[kept], log)


def _start_s(rows: RowSet) -> Floats:
    """Return each request's start on the page's one clock, on which each separate test begins as the last ends."""
    starts = rows.starts
    ends = rows.ends
    found = np.full(len(starts), np.nan)
    tests = [at[rows.placed[at]] for at in separate.each(rows)]
    elapsed = 0
    for at in sorted(filter(len, tests), key=lambda at: starts[at].min()):
        origin = starts[at].min()
        found[at] = (starts[at] - origin + elapsed) / 1e9
        elapsed += ends[at].max() - origin
    return found


def _slices(data: Figures, start_s: Floats, smooth: bool) -> dict[str, Floats]:
    """A slice in which only a request or two end shows their timing and not the load, so `smooth` joins slices."""
    slices = data.slices
    if not slices:
        return {}
    most = max(_FEWEST_SLICES, data.requests.total // _A_SLICE) if smooth else _MOST_SLICES
    joins = np.arange(0, len(slices), math.ceil(len(slices) / most))
    column = {name: np.array([getattr(part, name) or 0 for part in slices], float) for name in Period.__struct_fields__}
    seconds = np.add.reduceat(column["duration_s"], joins)
    rates = ("output_tokens_per_s", "concurrency", "requests_per_s")
    return {
        "edges": np.nanmin(start_s) + np.append(0, seconds.cumsum()),
        "failed": np.add.reduceat(column["failed"], joins) / seconds,
        **{name: np.add.reduceat(column[name] * column["duration_s"], joins) / seconds for name in rates},
    }


def _series(name: str, rows: RowSet, data: Figures, start_s: Floats, room: int) -> Series:
    [ok] = np.nonzero(is_ok(rows.table))
    shown = ok if len(ok) <= room else np.random.default_rng(0).choice(ok, room, replace=False)
    steps = max(_FEWEST_STEPS, _STEPS * room // POINTS)
    spreads = {}
    points = {"start_s": start_s[shown]}
    for metric in ("reusable_tokens", "cached_tokens"):
        points[metric] = rows.values(metric)[shown]
    points["computed_tokens"] = prompt_tokens(rows.table)[shown] - points["cached_tokens"]
    for metric in DRAWN:
        values = rows.values(metric)
        points[metric] = values[shown]
        if not np.isnan(values).all():
            spreads[metric] = _spread(values, rows.weights(metric), METRICS[metric].unit == "tokens", steps)
    slices = _slices(data, start_s, rows.settings["slice"] is None)
    return Series(name, data, spreads, points, len(shown) < len(ok), slices)


def _levels(rows: RowSet, report: ReportData) -> list[Group]:
    """The report's groups or levels; else its sources."""
    if not report.parts and 1 < len(pc.unique(rows.tag("source"))) <= MOST_LEVELS:
        return groups.of_parts(rows, rows.parts(["source"]))
    return by_load(report.parts) if report.sweeps else report.parts


def level_name(tags: Tags) -> str:
    return str(tags["source"]) if list(tags) == ["source"] else group_name(tags)


def _slowest(rows: RowSet, start_s: Floats) -> list[dict[str, Any]]:
    table = rows.table
    times = np.where(is_ok(table), numbers(table, "e2e_ms"), np.nan)
    order = np.argsort(-times, kind="stable")[:_SLOWEST]
    shown = table.select(["id", "source", "isl", "osl", "ttft_ms", "tpot_ms", "e2e_ms", "finish_reason"])
    shown = shown.append_column("start_s", as_column(start_s))
    return list(shown.take(order[times[order] >= 0]).to_pylist())


def _vetted(error: Errors, rows: RowSet) -> Errors:
    at = pc.index(rows.table["error"], error.message).as_py()
    return msgspec.structs.replace(error, message=redact.vetted(error.message, rows, at) if at >= 0 else "")


def _warnings(rows: RowSet, data: ReportData) -> list[Notice]:
    """Those about single records may quote them, and are written afresh."""
    found = []
    there = "whoever ran the test can see why in the full report"
    if unreadable := data.requests.unreadable:
        found.append(Code.UNREADABLE(what=f"{some(unreadable, 'record')} cannot be read", why=there))
    problems = rows.table["problem"]
    causes = outcomes.commonest(problems.filter(is_ok(rows.table)))
    for cause, count in causes[:_PROBLEMS]:
        why = redact.vetted(cause, rows, pc.index(problems, cause).as_py()) or there
        found.append(Code.UNCOUNTED(what=f"{some(count)} without a figure", why=why))
    if len(causes) > _PROBLEMS:
        found.append(Code.UNCOUNTED(what="more requests lack a figure", why=there))
    return [it for it in data.warnings if it.code not in (Code.UNREADABLE, Code.UNCOUNTED)] + found


def of(report: ReportData, order: build.Order, name: str = "", sides: int = 1) -> Sketch:
    """A side of a comparison has a `name`, and is one series. A report has one for each level, up to MOST_LEVELS."""
    rows = build.load(order)
    levels = _levels(rows, report)
    start_s = _start_s(rows)
    series = []
    if not name and 1 < len(levels) <= MOST_LEVELS:
        by = list(levels[0].tags)
        separate.derive(rows, by)
        places = rows.places(by)
        for level in levels:
            at = places[tuple(level.tags.values())]
            series.append(_series(level_name(level.tags), rows.take(at), level, start_s[at], POINTS // len(levels)))
    else:
        series.append(_series(name, rows, report, start_s, POINTS // sides))
    errors = [_vetted(error, rows) for error in report.errors]
    return Sketch(report, series, levels, _slowest(rows, start_s), errors, _warnings(rows, report))
