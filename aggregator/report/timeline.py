"""Throughput and concurrency over time: the slices of a window, and its steady part."""

import math
from itertools import pairwise

import numpy as np

from aggregator.figures.metrics import RATES, rates
from aggregator.model.options import Settings, nanoseconds
from aggregator.report import flow
from aggregator.report.results import Period
from aggregator.report.row_set import RowSet
from aggregator.store.columns import Floats
from shards.errors import BadOption

_USUAL_SLICES = 100
MOST_SLICES = 10_000
_FEWEST_FOR_STEADY = 5
_STRAGGLERS = 0.05


def asked_width(settings: Settings) -> int | None:
    if settings["slice"] is None:
        return None
    width = nanoseconds(str(settings["slice"])) or nanoseconds(f"{settings['slice']}s")
    if not width:
        raise BadOption(f"bad value {settings['slice']!r} for slice: give a time above zero, like 10s or 250ms")
    return width


def _edges(window: float, width: float | None) -> Floats:
    """A last slice of under half the width would show a wild rate, so it joins the one before."""
    if not width or window / width > MOST_SLICES:
        least = max(window / _USUAL_SLICES, 1e9) if not width else window / MOST_SLICES
        scale = 10.0 ** math.floor(math.log10(least))
        width = next(step * scale for step in (1, 2, 5, 10) if step * scale >= least)
    return np.append(np.arange(max(1, int(window / width + 0.5))) * float(width), window)


def _steady_window(rows: RowSet) -> tuple[float, float] | None:
    """From when the load first reaches its usual level until it last has it, or only stragglers are left.

    The usual level is the concurrency that the median request sees halfway through. A level taken over time would be
    the straggler's own. Requests that start before 0 are of the warm-up, and only add to the load.
    """
    both, times = flow.in_flight(rows)
    start, end = times[:, both.placed].clip(max=rows.window_ns)
    own = start >= 0
    if own.sum() < _FEWEST_FOR_STEADY:
        return None
    middle = np.sort((start + end)[own] / 2)
    start.sort()
    end.sort()
    level = np.percentile(start.searchsorted(middle, "right") - end.searchsorted(middle, "right"), 50, method="lower")
    rising = start[start.searchsorted(start, "right") - end.searchsorted(start, "right") >= level]
    falling = end[start.searchsorted(end, "left") - end.searchsorted(end, "left") >= level]
    if not (len(rising) and len(falling)):
        return None
    first = max(float(rising[0]), 0.0)
    last = float(min(falling[-1], end[int((1 - _STRAGGLERS) * (len(end) - 1))]))
    return (first, last) if last > first else None


class Timeline(flow.Flow):
    """The flow of a window that has a length. Its marks are the ends of every period."""

    def __init__(self, rows: RowSet) -> None:
        self._edges = _edges(rows.window_ns, asked_width(rows.settings))
        self._steady = _steady_window(rows)
        marks = np.union1d(self._edges, self._steady or ())
        super().__init__(rows, rows.origin, marks)
        self._known = [name for name, rate in RATES.items() if (rate.amount(rows.table)[rows.placed] >= 0).any()]
        self._carried = flow.carried(rows.early, rows.origin, marks)

    def periods(self) -> tuple[Period | None, list[Period]]:
        """Return the steady state and the slices. Call this once every chunk has been added."""
        amounts = self.amounts() + self._carried

        def period(ends: tuple[float, float]) -> Period:
            since, until = ends
            found = flow.totals(amounts[:, slice(*self._marks.searchsorted(ends))])
            length = until - since
            known = {name: found[name] for name in self._known}
            return Period(
                start_s=since / 1e9,
                output_tokens=known.get("output_tokens_per_s"),
                failed=int(found["failed"]),
                concurrency=found["busy_ns"] / length,
                **rates(length, known),
            )

        return self._steady and period(self._steady), list(map(period, pairwise(self._edges.tolist())))
