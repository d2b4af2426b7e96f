"""Fill the templates. Every value passes through `_as_text` and is escaped; only charts are markup."""

import functools
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from aggregator.figures import audit
from aggregator.figures.definitions import DEFINITIONS
from aggregator.figures.metrics import LATENCIES, METRICS
from aggregator.figures.stats import middle_and_tail
from aggregator.figures.words import group_name, number, percent, share
from aggregator.render import comparison_text, conclusions, conversation_text, report_text, terminal
from aggregator.render.page import canvas, charts, curves, sketch
from aggregator.render.page.sketch import Data, Sketch
from aggregator.report.build import Built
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


def _bar(change: Data, reach: float) -> dict[str, float]:
    """Place a change and its interval on a track from -reach to +reach percent, and say which ends go past it."""
    values = (*change["interval_pct"], change["change_pct"])
    low, high, point = (round(50 + 50 * max(-1, min(1, value / reach)), 1) for value in values)
    return {
        "left": low,
        "width": round(high - low, 1),
        "point": point,
        "under": values[0] < -reach,
        "over": values[1] > reach,
    }


def _reach(changes: dict[str, Data]) -> float:
    """A track shows every change, and most intervals, whole. Nothing falls by over 100%, so it ends there."""
    judged = [change for change in changes.values() if change["interval_pct"]]
    ends = sorted(max(map(abs, change["interval_pct"])) for change in judged) or [0]
    return float(min(100, max(5, ends[len(ends) * 3 // 4], *(1.1 * abs(change["change_pct"]) for change in judged))))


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
    environment.filters |= {"ranks": middle_and_tail, "short": _short}
    environment.globals |= {
        "words": comparison_text,
        "no_rates": report_text.no_rates,
        "bar": _bar,
        "reach": _reach,
        "version": version("tokenlane"),
        "METRICS": METRICS,
        "LATENCIES": LATENCIES,
        "CAUSES": audit.CAUSES,
        "DEFINITIONS": DEFINITIONS,
        "colours": canvas.colours,
        "conclusions": conclusions,
        "conversation_tables": lambda found: map(terminal.cells, conversation_text.tables(found)),
        "MOST_LEVELS": sketch.MOST_LEVELS,
    }
    return environment


def _fill(template: str, sketches: list[Sketch], **values: Any) -> str:
    series = [one for side in sketches for one in side.series]
    drawn = {
        "distributions": charts.distributions(series),
        "timeline": charts.timeline(series),
        "lengths": charts.lengths(series),
        "load": curves.load(sketches),
        "constant": charts.constant_lengths(series),
    }
    return _templates().get_template(template).render(sketches=sketches, series=series, charts=drawn, **values)


def report(result: Built) -> str:
    return _fill("report.html", [sketch.of(result)], data=result.data)


def comparison(data: Data, a: Built, b: Built) -> str:
    return _fill("comparison.html", [sketch.of(a, "A"), sketch.of(b, "B")], data=data)


def write(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).expanduser().write_text(text, "utf-8")
    except OSError as error:
        raise CannotWrite(f"cannot write the page {path}: {error.strerror}; choose another file") from None
