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
from aggregator.render.page.sketch import MOST_LEVELS, Sketch, level_name
from aggregator.render.terminal import printable
from aggregator.report.capacity import configurations
from aggregator.report.results import Group, Tags

Reading = Callable[[Group], float | None]
_LABELLED_LEVELS = 12
_LABEL_LENGTH = 22
# Where a name may stand, in order of choice: its offset in points, and the side of it that is nearest its point.
_PLACES = [
    ((reach * x, reach * y), {-1: "right", 0: "center", 1: "left"}[x], {-1: "top", 0: "center", 1: "bottom"}[y])
    for reach, (x, y) in product((5, 11), ((0, -1), (1, -1), (1, 0), (-1, 1), (0, 1), (-1, 0), (1, 1), (-1, -1)))
]


class Line(msgspec.Struct):
    """The levels of one configuration, on one side."""

    name: str
    tags: Tags
    levels: list[Group]
    side: Sketch


def lines(sides: list[Sketch]) -> list[Line]:
    found = []
    for side in sides:
        run = [side.series[0].name] if sides[1:] else []
        for tags, levels in configurations(side.levels[:MOST_LEVELS]):
            found.append(Line(" ".join([*run, level_name(tags)]), tags, levels, side))
    return found


class _Plot(msgspec.Struct):
    across: Reading
    up: Reading
    tail: Reading | None = None
    limit: float | None = None

    def placed(self, line: Line) -> list[Group]:
        return [level for level in line.levels if self.across(level) and self.up(level) is not None]

    def point(self, level: Group) -> tuple[float, float]:
        return self.across(level) or 0, self.up(level) or 0


def _curve(each: list[Line], plot: _Plot, axes: Axes) -> None:
    # The levels of a lone line keep the colours that they have elsewhere on the page.
    by_level = len(each) == 1 and len(each[0].side.series) > 1
    for line, colour in zip(each, [GREY] if by_level else colours(len(each)), strict=False):
        levels = plot.placed(line)
        if not levels:
            continue
        xs, ys = zip(*map(plot.point, levels), strict=True)
        # A baseline is drawn thicker, so that it shows where another is the same.
        is_baseline = line.side is each[0].side is not each[-1].side
        width, size = (2.8, 7) if is_baseline else (1.4, 4.2)
        if plot.tail:
            tails = [plot.tail(level) or 0 for level in levels]
            axes.plot(xs, tails, "o", color=colour, ls=DASHED, lw=width * 0.7, ms=size - 1, mfc="none", mew=0.8)
        axes.plot(xs, ys, "o-", color=colour, lw=width, ms=size, mew=0)
        if by_level:
            own = [colours(len(line.side.levels))[line.side.levels.index(level)] for level in levels]
            axes.scatter(xs, ys, 36, own, linewidths=0, zorder=3)
        for level in levels:
            if level.tags in line.side.capacities:
                axes.scatter(*plot.point(level), 150, "none", edgecolors=GOOD if by_level else colour, zorder=4)
    draw_limit(axes, plot.limit)
    axes.set_xlim(0, axes.dataLim.x1 * 1.1)
    if 0 < 30 * axes.dataLim.y0 < axes.dataLim.y1:
        axes.set_yscale("log")
        axes.margins(y=0.15)
    else:
        from_zero(axes)
    axes.autoscale_view()
    for line in each:
        if line.side is each[0].side:
            _name_points(line, plot, axes)


def _name_points(line: Line, plot: _Plot, axes: Axes) -> None:
    """A name stands clear of the lines and of other names. One that finds no room is left to the table."""
    paths = [drawn.get_transform().transform_path(drawn.get_path()) for drawn in axes.lines]
    taken: list[Any] = [text.get_window_extent() for text in axes.texts]
    levels = plot.placed(line)
    best = line.side.capacities
    frame = axes.bbox.padded(8)
    ranked = sorted(levels, key=lambda it: it.tags in best)[::-1]  # the capacity, then from the highest load down
    for level in ranked if len(levels) <= _LABELLED_LEVELS else ():
        name = printable(", ".join(str(value) for tag, value in level.tags.items() if tag not in line.tags))
        name = name if len(name) <= _LABEL_LENGTH else f"…{name[1 - _LABEL_LENGTH :]}"
        places = _PLACES
        if level.tags in best:
            name += " (capacity)"
            places = _PLACES[len(_PLACES) // 2 :]  # clear of its ring
        for offset, ha, va in places:
            label = axes.annotate(name, plot.point(level), offset, textcoords="offset points", ha=ha, va=va)
            box = label.get_window_extent().padded(1)
            inside = frame.contains(*box.p0) and frame.contains(*box.p1)
            if inside and not (box.count_overlaps(taken) or any(path.intersects_bbox(box, False) for path in paths)):
                taken.append(box)
                break
            label.remove()


def _statistic(metric: str, name: str) -> Reading:
    return lambda level: level.metrics[metric][name]


def load(each: list[Line]) -> list[Chart]:
    levels = [level for line in each for level in line.levels]
    if not levels:
        return []
    report = each[0].side.report
    loads = ", ".join(tag for tag in levels[0].tags if tag not in each[0].tags)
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
    speed, unit = ("output_tokens_per_s_per_gpu", " per GPU") if report.gpus else ("output_tokens_per_s", "")
    trade = f"Output tokens/s{unit}", "mean tokens/s per user"
    plots = {trade: _Plot(_statistic("tokens_per_s_per_user", "mean"), attrgetter(f"throughput.{speed}")), **plots}
    return [
        chart(f"{title} at each {loads}", label, partial(_curve, each, plot))
        for (title, label), plot in plots.items()
        if any(map(plot.placed, each))
    ]
