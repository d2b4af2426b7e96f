"""What every chart is drawn on: inline SVG, so that a page needs no script. The page's style sheet colours its text."""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from markupsafe import Markup
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.figure import Figure

# Told apart by colour-blind readers, on white and on black.
_COLOURS = ("#3b7be0", "#e8852a", "#1aa383", "#c760a8", "#8f9a2c", "#7d8794")
# From little load to much. No stop is too pale for white, or too dark for black.
_SCALE = LinearSegmentedColormap.from_list("load", ["#35b8c9", "#3b7be0", "#9a5fd6", "#d9508f", "#ee8a22"])
GREY = "#8892a0"
LIMIT = "#dd4b3e"
GOOD = "#1aa383"
DASHED = (0, (3, 2))
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": GREY,
    "grid.alpha": 0.22,
    "grid.linewidth": 0.6,
    "xtick.color": GREY,
    "xtick.major.size": 2.5,
    "xtick.minor.size": 0,
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
    "lines.linewidth": 1.5,
}


class Chart(msgspec.Struct):
    title: str
    svg: Markup


def _tick(value: float, _: object = None) -> str:
    for least, size, suffix in ((1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= least:
            return f"{value / size:.5g}{suffix}"
    return f"{round(value, 9) + 0.0:,.5g}"


def _with_scale(label: str, scale: str) -> str:
    return f"{label}, log scale" if scale == "log" else label


def chart(title: str, across: str, draw: Callable[[Axes], None], whole_x: bool = False, whole_y: bool = False) -> Chart:
    """`whole_x` and `whole_y` say that the ticks of that axis are whole numbers."""
    file = io.StringIO()
    # "default" sets the user's matplotlibrc aside. The salt keeps a page the same from one run to the next.
    with style.context(["default", _STYLE, {"svg.hashsalt": title + across}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has the fonts
        figure = Figure((3.9, 2.35))
        axes = figure.add_axes((0.115, 0.18, 0.85, 0.74))
        for axis, whole in ((axes.xaxis, whole_x), (axes.yaxis, whole_y)):
            axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1))
        draw(axes)
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":
                low, high = axis.get_view_interval()
                axis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high < 2000 * low else (1,), numticks=8))
                axis.set_minor_locator(ticker.NullLocator())
            if not isinstance(axis.get_major_formatter(), ticker.PercentFormatter):
                axis.set_major_formatter(_tick)
        axes.set_xlabel(_with_scale(across, axes.get_xscale()))
        figure.savefig(file, format="svg", transparent=True)
    svg = file.getvalue()
    box = re.findall(r'viewBox="[^"]*"', svg)[0]
    # Several charts share a page, and Matplotlib numbers the groups of each from one.
    body = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("</metadata>") + len("</metadata>") :])
    opening = Markup('<svg {} role="img" aria-label="{}, by {}">').format(Markup(box), title, across)
    return Chart(_with_scale(title, axes.get_yscale()), opening + Markup(re.sub(r"\n\s*", " ", body)))


def from_zero(axes: Axes) -> None:
    axes.set_ylim(0, axes.dataLim.y1 * 1.08 if axes.dataLim.y1 > 0 else 1)


def colours(count: int) -> list[str]:
    """Many series cannot each have a colour that is easy to name, so they take an ordered scale."""
    return list(_COLOURS) if count <= len(_COLOURS) else list(map(to_hex, _SCALE(np.linspace(0, 1, count))))


def draw_limit(axes: Axes, limit: float | None, upright: bool = False) -> None:
    """Draw an SLO's limit, after the data. One that would flatten the data is only named."""
    if not limit:
        return
    low, high = axes.dataLim.intervalx if upright else axes.dataLim.intervaly
    text = f"limit {limit:,.10g}"
    if not low / 10 <= limit <= 4 * high:
        axes.annotate(
            f"{text}, far {'above' if limit > high else 'below'}", (1, 0.03), xycoords="axes fraction", ha="right"
        )
        return
    if upright:
        axes.axvline(limit, color=LIMIT, linewidth=1)
        axes.annotate(
            text,
            (limit, 0.5),
            (-2, 0),
            axes.get_xaxis_transform(),
            "offset points",
            ha="right",
            va="center",
            rotation=90,
        )
    else:
        axes.axhline(limit, color=LIMIT, linewidth=1)
        axes.annotate(text, (0, limit), (2, 2.5), axes.get_yaxis_transform(), "offset points")
    axes.update_datalim([(limit, limit)], upright, not upright)
    axes.autoscale_view()
