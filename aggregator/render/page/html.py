"""Fill the templates. Every value passes through `_as_text` and is escaped; only charts are markup."""

import functools
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from msgspec.structs import asdict

from aggregator.comparison.results import Change
from aggregator.figures import audit
from aggregator.figures.definitions import DEFINITIONS
from aggregator.figures.metrics import LATENCIES, METRICS
from aggregator.figures.words import group_name, number, percent, share
from aggregator.render import comparison_text, conclusions, conversation_text, terminal
from aggregator.render.page import canvas, charts, curves, sketch, wording
from aggregator.render.page.sketch import Sketch
from aggregator.report.build import Order
from aggregator.report.results import ReportData
from shards.errors import CannotWrite

_LONGEST = 1000


def _as_text(value: Any) -> Any:
    if isinstance(value, Markup):
        return value
    text = "-" if value is None else str(value)
    return terminal.printable(text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…")


def _short(source: str) -> str:
    """A title needs only the end of a long path."""
    return source if len(source) <= 30 else "/".join(source.rstrip("/").split("/")[-2:])


def _place(percent: float, reach: float) -> float:
    """Place a change on a track from -reach to +reach percent."""
    return round(50 + 50 * max(-1, min(1, percent / reach)), 1)


def _reach(changes: list[Change]) -> float:
    """A track shows every change, and most intervals, whole. Nothing falls by over 100%, so it ends there."""
    ends = sorted(max(map(abs, change.interval_pct)) for change in changes if change.interval_pct) or [0]
    points = [1.1 * abs(change.change_pct or 0) for change in changes if change.interval_pct]
    return min(100, max(5, ends[len(ends) * 3 // 4], *points))


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("aggregator.render.page"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "share": share, "percent": percent, "group_name": group_name}
    environment.filters |= {
        "level_name": sketch.level_name,
        "short": _short,
        "fields": asdict,
        "in_words": wording.in_words,
    }
    environment.globals |= {
        "words": comparison_text,
        "place": _place,
        "reach": _reach,
        "version": version("tokenlane"),
        "METRICS": METRICS,
        "LATENCIES": LATENCIES,
        "CAUSES": audit.CAUSES,
        "DEFINITIONS": DEFINITIONS,
        "colours": canvas.colours,
        "conclusions": conclusions,
        "conversation_tables": conversation_text.tables,
        "cells": terminal.cells,
        "MOST_LEVELS": sketch.MOST_LEVELS,
    }
    return environment


def _fill(template: str, sketches: list[Sketch], **values: Any) -> str:
    series = [one for side in sketches for one in side.series]
    lines = curves.lines(sketches)
    drawn = {
        "distributions": charts.distributions(series),
        "timeline": charts.timeline(series),
        "lengths": charts.lengths(series),
        "cache": charts.cache(series),
        "load": curves.load(lines),
        "constant": charts.constant_lengths(series),
    }
    return (
        _templates()
        .get_template(template)
        .render(sketches=sketches, series=series, lines=lines, charts=drawn, **values)
    )


def report(data: ReportData, order: Order) -> str:
    return _fill("report.html", [sketch.of(data, order)], data=data)


def comparison(each: comparison_text.Comparisons, orders: list[Order]) -> str:
    sketches = [
        sketch.of(report, order, _short(name) if each[1:] else letter, len(orders))
        for (letter, name, report), order in zip(comparison_text.sides(each), orders, strict=True)
    ]
    return _fill("comparison.html", sketches, each=each)


def write(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).expanduser().write_text(text, "utf-8")
    except OSError as error:
        raise CannotWrite(f"cannot write the page {path}: {error.strerror}; choose another file") from None
