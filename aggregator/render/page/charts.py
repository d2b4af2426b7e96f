"""Charts as inline SVG, so that a page needs no script. The page's style sheet colours their text."""

import io
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
from markupsafe import Markup
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aggregator.model.metrics import LATENCIES, METRICS, RATES
from aggregator.model.stats import middle_and_tail
from aggregator.render.page.sketch import DRAWN, MOST_LEVELS, MOST_SERIES, Series, is_wide
from aggregator.render.terminal import printable

Data = dict[str, Any]
# Told apart by colour-blind readers, on white and on black.
COLOURS = ("#3b7be0", "#e8852a", "#1aa383", "#c760a8", "#8f9a2c", "#7d8794")
_GREY = "#8892a0"
_STYLE: Data = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": _GREY,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": _GREY,
    "grid.alpha": 0.22,
    "grid.linewidth": 0.6,
    "xtick.color": _GREY,
    "xtick.major.size": 2.5,
    "xtick.minor.size": 0,
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
    "lines.linewidth": 1.5,
}
_LABELLED_LEVELS, _LABEL_LENGTH = 12, 22


class Chart(msgspec.Struct):
    title: str
    svg: Markup


def _tick(value: float, _: object = None) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e3 if suffix == 'k' else size):.5g}{suffix}"
    return f"{round(value, 9) + 0.0:,.5g}"


def _chart(title: str, across: str, draw: Callable[[Axes], None]) -> Chart:
    file = io.StringIO()
    # "default" sets the user's matplotlibrc aside. The salt keeps a page the same from one run to the next.
    with style.context(["default", _STYLE, {"svg.hashsalt": title + across}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has the fonts
        figure = Figure((3.9, 2.35))
        axes = figure.add_axes((0.115, 0.18, 0.85, 0.74))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        draw(axes)
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":
                low, high = axis.get_view_interval()
                axis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high < 2000 * low else (1,), numticks=8))
                axis.set_minor_locator(ticker.NullLocator())
            if not isinstance(axis.get_major_formatter(), ticker.PercentFormatter):
                axis.set_major_formatter(_tick)
        axes.set_xlabel(across + ", log scale" * (axes.get_xscale() == "log"))
        figure.savefig(file, format="svg", transparent=True)
    svg = file.getvalue()
    box = re.findall(r'viewBox="[^"]*"', svg)[0]
    # Several charts share a page, and Matplotlib numbers the groups of each from one.
    body = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("</metadata>") + len("</metadata>") :])
    opening = Markup('<svg {} role="img" aria-label="{}, by {}">').format(Markup(box), title, across)
    return Chart(title + ", log scale" * (axes.get_yscale() == "log"), opening + Markup(re.sub(r"\n\s*", " ", body)))


def _from_zero(axes: Axes) -> None:
    axes.set_ylim(0, axes.dataLim.y1 * 1.08 if axes.dataLim.y1 > 0 else 1)


def _histogram(one: Series, metric: str, axes: Axes) -> None:
    spread, summary = one.spreads[metric], one.figures["metrics"][metric]
    width = np.diff(spread.edges)
    axes.bar(spread.edges[:-1] + width * 0.06, spread.shares, width * 0.88, align="edge", color=COLOURS[0], alpha=0.8)
    if spread.log:
        axes.set_xscale("log")
    elif summary["min"] == summary["max"]:
        reach = max(abs(summary["max"]) / 4, 10 * width[0])
        axes.set_xlim(max(summary["max"] - reach, -width[0]), summary["max"] + reach)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0 if spread.shares.max() > 0.05 else None))
    for name, side in zip(middle_and_tail(summary), ("right", "left"), strict=False):
        axes.axvline(summary[name], color=_GREY, linewidth=0.8, linestyle=(0, (3, 2)))
        nudge = -1.5 if side == "right" else 1.5, 3
        axes.annotate(name, (summary[name], 1), nudge, axes.get_xaxis_transform(), "offset points", ha=side)


def _cumulative(series: list[Series], metric: str, axes: Axes) -> None:
    drawn = [
        (one.spreads[metric], colour) for one, colour in zip(series, COLOURS, strict=False) if metric in one.spreads
    ]
    for spread, colour in drawn:
        axes.step(np.append(spread.values[0], spread.values), np.append(0, spread.below), where="post", color=colour)
    if is_wide(np.concatenate([spread.values for spread, _ in drawn])):
        axes.set_xscale("log")
    axes.set_ylim(0, 1.02)
    axes.set_yticks([0, 0.25, 0.5, 0.75, 1])
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))


def distributions(series: list[Series]) -> list[Chart]:
    draw = partial(_histogram, series[0]) if len(series) == 1 else partial(_cumulative, series)
    metrics = [metric for metric in DRAWN if any(metric in one.spreads for one in series)]
    return [_chart(METRICS[metric].label, METRICS[metric].unit, partial(draw, metric)) for metric in metrics]


def _slices(series: list[Series], name: str, axes: Axes) -> None:
    for one, colour in zip(series, COLOURS, strict=False):
        if one.slices:
            edges, values = one.slices["edges"], one.slices[name]
            axes.stairs(values, edges, baseline=None, color=colour, linewidth=1.4)
            axes.stairs(values, edges, fill=True, color=colour, alpha=0.1, linewidth=0)
    if len(series) == 1 and name != "failed" and (steady := series[0].figures["steady_state"]):
        ends = steady["start_s"], steady["start_s"] + steady["duration_s"]
        axes.plot(ends, [steady[name]] * 2, color=COLOURS[1], linewidth=1.2, linestyle=(0, (3, 2)))
    _from_zero(axes)
    axes.set_xlim(left=0)


def _scatter(series: list[Series], across: str, up: str, axes: Axes) -> None:
    xs, ys = (np.concatenate([one.points[name] for one in series]) for name in (across, up))
    size, alpha = (4.5, 0.8) if len(xs) < 100 else (3, 0.55) if len(xs) < 500 else (2.4, 0.4)
    for one, colour in zip(series, COLOURS, strict=False):
        axes.plot(one.points[across], one.points[up], "o", color=colour, ms=size, alpha=alpha, mew=0, clip_on=False)
    if across != "start_s" and is_wide(xs):
        axes.set_xscale("log")
    if is_wide(ys):
        axes.set_yscale("log")
    else:
        _from_zero(axes)


def _scatters(series: list[Series], pairs: list[tuple[str, str]]) -> list[Chart]:
    return [
        _chart(
            METRICS[up].heading,
            METRICS[across].heading if across in METRICS else "start (s)",
            partial(_scatter, series, across, up),
        )
        for across, up in pairs
        if any(np.isfinite(one.points[across] + one.points[up]).any() for one in series)
    ]


def timeline(series: list[Series]) -> list[Chart]:
    titles = {
        "output_tokens_per_s": RATES["output_tokens_per_s"].label,
        "concurrency": "Requests in flight",
        "requests_per_s": RATES["requests_per_s"].label,
    }
    slices = [one.slices for one in series if one.slices]
    if any(part["failed"].any() for part in slices):
        titles["failed"] = "Failed requests"
        del titles["requests_per_s"]
    shown = [name for name in titles if any(part[name].any() for part in slices)]
    rates = [_chart(titles[name], "time (s)", partial(_slices, series, name)) for name in shown]
    return rates + _scatters(series, [("start_s", name) for name in LATENCIES])


def lengths(series: list[Series]) -> list[Chart]:
    return _scatters(series, [("isl", "ttft_ms"), ("isl", "tpot_ms"), ("osl", "e2e_ms")])


def _placed(levels: list[Data], metric: str, rate: str) -> list[Data]:
    """In order of load, which a saturated server's throughput is not."""
    placed = [level for level in levels if level["throughput"][rate] and level["metrics"][metric]["count"]]
    return sorted(placed, key=lambda level: level["throughput"]["concurrency"] or 0)


def _curve(sides: list[list[Data]], metric: str, rate: str, axes: Axes) -> None:
    # Levels that have a colour elsewhere on the page keep it here.
    by_level = len(sides) == 1 and len(sides[0]) <= MOST_SERIES
    for side, colour in zip(sides, [_GREY] if by_level else COLOURS, strict=False):
        if not (levels := _placed(side, metric, rate)):
            continue
        xs, names = [level["throughput"][rate] for level in levels], middle_and_tail(levels[0]["metrics"][metric])
        middle, tail = ([level["metrics"][metric][name] for level in levels] for name in (names[0], names[-1]))
        axes.plot(xs, tail, "o", color=colour, linestyle=(0, (3, 2)), linewidth=1, ms=3.5, mfc="none", mew=0.8)
        axes.plot(xs, middle, "o-", color=colour, ms=4.5, mew=0)
        if by_level:
            axes.scatter(xs, middle, 36, [COLOURS[side.index(level)] for level in levels], linewidths=0, zorder=3)
    axes.set_xlim(0, axes.dataLim.x1 * 1.08)
    if 0 < 30 * axes.dataLim.y0 < axes.dataLim.y1:
        axes.set_yscale("log")
        axes.margins(y=0.15)
    else:
        _from_zero(axes)
    axes.autoscale_view()
    _name_points(_placed(sides[0], metric, rate)[::-1], metric, rate, axes)


def _name_points(levels: list[Data], metric: str, rate: str, axes: Axes) -> None:
    """A name that would lie on another is left to the table."""
    taken: list[Any] = []
    for level in levels if len(levels) <= _LABELLED_LEVELS else ():
        point = level["throughput"][rate], level["metrics"][metric][middle_and_tail(level["metrics"][metric])[0]]
        name = printable(", ".join(str(value) for value in level["tags"].values()))
        name = name if len(name) <= _LABEL_LENGTH else f"…{name[1 - _LABEL_LENGTH :]}"
        x, y = axes.transAxes.inverted().transform(axes.transData.transform(point))
        side = "right" if x > 0.7 else "left" if x < 0.3 else "center"
        label = axes.annotate(name, point, (0, -12 if y > 0.14 else 6), textcoords="offset points", ha=side, size=8)
        if (box := label.get_window_extent()).count_overlaps(taken):
            label.remove()
        else:
            taken.append(box)


def load(sides: list[list[Data]]) -> list[Chart]:
    sides = [levels[:MOST_LEVELS] for levels in sides]
    counted = any(level["throughput"]["output_tokens_per_s"] for levels in sides for level in levels)
    rate, across = ("output_tokens_per_s", "output tokens/s") if counted else ("requests_per_s", "requests/s")
    metrics = [name for name in LATENCIES if any(_placed(side, name, rate) for side in sides)]
    return [_chart(METRICS[metric].heading, across, partial(_curve, sides, metric, rate)) for metric in metrics]
