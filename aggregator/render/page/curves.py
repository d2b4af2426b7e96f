"""The charts of a sweep, with a point for each level."""

from collections.abc import Callable
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any

import msgspec
from matplotlib.axes import Axes

from aggregator.figures.metrics import LATENCIES, METRICS
from aggregator.render.page.canvas import DASHED, GOOD, GREY, Chart, chart, colours, draw_limit, from_zero
from aggregator.render.page.sketch import MOST_LEVELS, Sketch
from aggregator.render.terminal import printable
from aggregator.report.capacity import by_load
from aggregator.report.results import Group

Reading = Callable[[Group], float | None]
_LABELLED_LEVELS = 12
_LABEL_LENGTH = 22
# Where a name may stand, in order of choice: its offset in points, and the side of it that is nearest its point.
_PLACES = [
    ((reach * x, reach * y), {-1: "right", 0: "center", 1: "left"}[x], {-1: "top", 0: "center", 1: "bottom"}[y])
    for reach, (x, y) in product((5, 11), ((0, -1), (1, -1), (1, 0), (-1, 1), (0, 1), (-1, 0), (1, 1), (-1, -1)))
]


class _Plot(msgspec.Struct):
    across: Reading
    up: Reading
    tail: Reading | None = None
    limit: float | None = None

    def placed(self, side: Sketch) -> list[Group]:
        return [it for it in by_load(side.levels[:MOST_LEVELS]) if self.across(it) and self.up(it) is not None]

    def point(self, level: Group) -> tuple[float, float]:
        return self.across(level) or 0, self.up(level) or 0


def _curve(sides: list[Sketch], plot: _Plot, axes: Axes) -> None:
    # Levels that have a colour elsewhere on the page keep it here.
    by_level = len(sides) == 1 and len(sides[0].series) > 1
    for place, (side, colour) in enumerate(zip(sides, [GREY] if by_level else colours(2), strict=False)):
        levels = plot.placed(side)
        if not levels:
            continue
        xs, ys = zip(*map(plot.point, levels), strict=True)
        # B is drawn finer than A, so that A shows where the two are the same.
        width, size = ((2.6, 6.5), (1.1, 3.5))[place] if len(sides) > 1 else (1.5, 4.5)
        if plot.tail:
            tails = [plot.tail(level) or 0 for level in levels]
            axes.plot(xs, tails, "o", color=colour, ls=DASHED, lw=width * 0.7, ms=size - 1, mfc="none", mew=0.8)
        axes.plot(xs, ys, "o-", color=colour, lw=width, ms=size, mew=0)
        if by_level:
            own = [colours(len(side.levels))[side.levels.index(level)] for level in levels]
            axes.scatter(xs, ys, 36, own, linewidths=0, zorder=3)
        for level in levels:
            if level.tags == side.capacity_tags:
                axes.scatter(*plot.point(level), 150, "none", edgecolors=GOOD if by_level else colour, zorder=4)
    draw_limit(axes, plot.limit)
    axes.set_xlim(0, axes.dataLim.x1 * 1.1)
    if 0 < 30 * axes.dataLim.y0 < axes.dataLim.y1:
        axes.set_yscale("log")
        axes.margins(y=0.15)
    else:
        from_zero(axes)
    axes.autoscale_view()
    _name_points(sides[0], plot, axes)


def _name_points(side: Sketch, plot: _Plot, axes: Axes) -> None:
    """A name stands clear of the lines and of other names. One that finds no room is left to the table."""
    lines = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]
    taken: list[Any] = [text.get_window_extent() for text in axes.texts]
    levels = plot.placed(side)
    best = side.capacity_tags
    frame = axes.bbox.padded(8)
    ranked = sorted(levels, key=lambda it: it.tags == best)[::-1]  # the capacity, then from the highest load down
    for level in ranked if len(levels) <= _LABELLED_LEVELS else ():
        name = printable(", ".join(str(value) for value in level.tags.values()))
        name = name if len(name) <= _LABEL_LENGTH else f"…{name[1 - _LABEL_LENGTH :]}"
        places = _PLACES
        if level.tags == best:
            name += " (capacity)"
            places = _PLACES[len(_PLACES) // 2 :]  # clear of its ring
        for offset, ha, va in places:
            label = axes.annotate(name, plot.point(level), offset, textcoords="offset points", ha=ha, va=va, size=8)
            box = label.get_window_extent().padded(1)
            inside = frame.contains(*box.p0) and frame.contains(*box.p1)
            if inside and not (box.count_overlaps(taken) or any(line.intersects_bbox(box, False) for line in lines)):
                taken.append(box)
                break
            label.remove()


def _statistic(metric: str, name: str) -> Reading:
    return lambda level: level.metrics[metric][name]


def load(sides: list[Sketch]) -> list[Chart]:
    report = sides[0].report
    levels = [level for side in sides for level in side.levels]
    if not levels:
        return []
    counted = any(level.throughput.output_tokens_per_s for level in levels)
    rate, across = ("output_tokens_per_s", "output tokens/s") if counted else ("requests_per_s", "requests/s")
    ranks = report.metrics.isl.middle_and_tail
    slo = report.goodput.slo if report.goodput else {}
    plots = {
        (METRICS[it].heading, across): _Plot(
            attrgetter(f"throughput.{rate}"), _statistic(it, ranks[0]), _statistic(it, ranks[-1]), slo.get(it)
        )
        for it in LATENCIES
    }
    each, unit = ("output_tokens_per_s_per_gpu", " per GPU") if report.gpus else ("output_tokens_per_s", "")
    trade = f"Output tokens/s{unit}", "mean tokens/s per user"
    plots = {trade: _Plot(_statistic("tokens_per_s_per_user", "mean"), attrgetter(f"throughput.{each}")), **plots}
    return [
        chart(f"{title} at each {', '.join(levels[0].tags)}", label, partial(_curve, sides, plot))
        for (title, label), plot in plots.items()
        if any(map(plot.placed, sides))
    ]
