"""The charts of requests: their distributions, their course in time, and latency against length."""

from bisect import bisect_right
from functools import partial
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from aggregator.figures.metrics import LATENCIES, METRICS, RATES, USER_SPEED
from aggregator.figures.words import number
from aggregator.render.page.canvas import DASHED, GREY, Chart, chart, colours, draw_limit, from_zero
from aggregator.render.page.sketch import DRAWN, Series, is_wide
from aggregator.store.columns import Floats

_DOTS = (4.5, 0.8), (3, 0.55), (2.4, 0.45)  # their size and opacity, as they get more
_ACROSS = {"start_s": "time (s)", "computed_tokens": "Prompt tokens that the server had to compute"}
_AGAINST_LENGTH = [("isl", "ttft_ms"), ("isl", "tpot_ms"), ("osl", "e2e_ms")]


def _limit(series: list[Series], metric: str) -> float | None:
    goodput = series[0].figures.goodput
    return goodput.slo.get(metric) if goodput else None


def _styled(series: list[Series]) -> list[tuple[Series, dict[str, Any]]]:
    """The second of two is dashed, so that it never hides a first that is the same."""
    return [
        (one, {"color": colour, "linestyle": DASHED if place == 1 == len(series) - 1 else "-"})
        for place, (one, colour) in enumerate(zip(series, colours(len(series)), strict=False))
    ]


def _histogram(one: Series, metric: str, axes: Axes) -> None:
    spread = one.spreads[metric]
    summary = one.figures.metrics[metric]
    width = np.diff(spread.edges)
    axes.bar(
        spread.edges[:-1] + width * 0.06, spread.shares, width * 0.88, align="edge", color=colours(1)[0], alpha=0.8
    )
    draw_limit(axes, _limit([one], metric), upright=True)
    if spread.log:
        axes.set_xscale("log")
    elif summary["min"] == summary["max"] and not _limit([one], metric):
        reach = max(abs(summary["max"]) / 4, 10 * width[0])
        axes.set_xlim(max(summary["max"] - reach, -width[0]), summary["max"] + reach)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0 if spread.shares.max() > 0.05 else None))
    marks = (
        {"p50": "left", "p1": "right"}
        if metric == USER_SPEED
        else dict(zip(summary.middle_and_tail, ("right", "left"), strict=False))
    )
    for name, side in marks.items():
        axes.axvline(summary[name], color=GREY, linewidth=0.8, linestyle=DASHED)
        nudge = -1.5 if side == "right" else 1.5, 3
        axes.annotate(name, (summary[name], 1), nudge, axes.get_xaxis_transform(), "offset points", ha=side)


def _cumulative(series: list[Series], metric: str, axes: Axes) -> None:
    drawn = [(one.spreads[metric], style) for one, style in _styled(series) if metric in one.spreads]
    for spread, style in drawn:
        axes.step(np.append(spread.values[0], spread.values), np.append(0, spread.below), where="post", **style)
    draw_limit(axes, _limit(series, metric), upright=True)
    if is_wide(np.concatenate([spread.values for spread, _ in drawn])):
        axes.set_xscale("log")
    axes.set_ylim(0, 1.02)
    axes.set_yticks([0, 0.25, 0.5, 0.75, 1])
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))


def distributions(series: list[Series]) -> list[Chart]:
    draw = partial(_histogram, series[0]) if len(series) == 1 else partial(_cumulative, series)
    varied = [name for name in DRAWN if name not in constant_lengths(series)]
    drawn = {name: METRICS[name] for name in varied if any(name in one.spreads for one in series)}
    return [chart(it.label, it.unit, partial(draw, name), whole_x=it.unit == "tokens") for name, it in drawn.items()]


def _one_clock(series: list[Series], axes: Axes) -> None:
    ends = [one.slices["edges"][-1] for one in series if one.slices]
    axes.set_xlim(0, np.nanmax([*ends, *_points(series, "start_s"), 0]) or 1)


def _slices(series: list[Series], name: str, axes: Axes) -> None:
    for one, style in _styled(series):
        if one.slices:
            edges = one.slices["edges"]
            values = one.slices[name]
            axes.stairs(values, edges, baseline=None, linewidth=1.4, **style)
            axes.stairs(values, edges, fill=True, color=style["color"], alpha=0.1, linewidth=0)
    steady = series[0].figures.steady_state
    if steady and len(series) == 1 and name != "failed":
        ends = steady.start_s, steady.start_s + (steady.duration_s or 0)
        axes.plot(ends, [getattr(steady, name)] * 2, color=colours(2)[1], linewidth=1.2, linestyle=DASHED)
    from_zero(axes)
    _one_clock(series, axes)


def _points(series: list[Series], name: str) -> Floats:
    return np.concatenate([one.points[name] for one in series])


def _scatter(series: list[Series], across: str, up: str, axes: Axes) -> None:
    xs = _points(series, across)
    ys = _points(series, up)
    size, alpha = _DOTS[bisect_right((100, 500), len(xs))]
    for one, style in _styled(series):
        mark: dict[str, Any] = {"mew": 0, "ms": size}
        if style["linestyle"] == DASHED:
            mark = {"mew": 0.6, "ms": size + 1, "mfc": "none"}
        axes.plot(one.points[across], one.points[up], "o", color=style["color"], alpha=alpha, clip_on=False, **mark)
    draw_limit(axes, _limit(series, up))
    if across == "reusable_tokens":  # both axes have one scale, so that equal counts are a line
        most = np.nanmax([*xs, *ys, 1])
        axes.plot([0, most], [0, most], color=GREY, linewidth=0.8, linestyle=DASHED)
        return from_zero(axes)
    if across == "start_s":
        _one_clock(series, axes)
    elif is_wide(xs):
        axes.set_xscale("log")
    if is_wide(ys):
        axes.set_yscale("log")
    else:
        from_zero(axes)


def _scatters(series: list[Series], pairs: list[tuple[str, str]]) -> list[Chart]:
    return [
        chart(
            METRICS[up].heading,
            METRICS[across].heading if across in METRICS else _ACROSS[across],
            partial(_scatter, series, across, up),
            whole_x=across != "start_s",
        )
        for across, up in pairs
        if np.isfinite(_points(series, across) + _points(series, up)).any()
    ]


def timeline(series: list[Series]) -> list[Chart]:
    titles = {
        "output_tokens_per_s": RATES["output_tokens_per_s"].label,
        "concurrency": "Requests in flight",
        "requests_per_s": RATES["requests_per_s"].label,
    }
    slices = [one.slices for one in series if one.slices]
    if any(part["failed"].any() for part in slices):
        titles["failed"] = "Failed requests/s"
        del titles["requests_per_s"]
    rates = [
        chart(title, "time (s)", partial(_slices, series, name), whole_y=name == "concurrency")
        for name, title in titles.items()
        if any(part[name].any() for part in slices)
    ]
    return rates + _scatters(series, [("start_s", name) for name in LATENCIES])


def constant_lengths(series: list[Series]) -> dict[str, str]:
    """Return those that vary too little to plot anything against, each with its range."""
    found = {}
    for name in ("isl", "osl"):
        own = [one.figures.metrics[name] for one in series if name in one.spreads]
        low = min((it["min"] for it in own), default=0)
        high = max((it["max"] for it in own), default=0)
        if own and high - low <= max(1, 0.01 * high):
            found[name] = f"{number(low)} to {number(high)}" if high > low else number(low)
    return found


def lengths(series: list[Series]) -> list[Chart]:
    return _scatters(series, [pair for pair in _AGAINST_LENGTH if pair[0] not in constant_lengths(series)])


def cache(series: list[Series]) -> list[Chart]:
    return _scatters(series, [("reusable_tokens", "cached_tokens"), ("computed_tokens", "ttft_ms")])
