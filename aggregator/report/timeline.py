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


def steady_window(start: Floats, end: Floats) -> tuple[float, float] | None:
    """From when the load first reaches its usual level until it last has it, or only stragglers are left.

    The usual level is the concurrency that the median request sees halfway through. A level taken over time would be
    the straggler's own. Requests that start before 0 are of the warm-up, and only add to the load.
    """
    own = start >= 0
    if own.sum() < _FEWEST_FOR_STEADY:
        return None
    middle = np.sort((start + end)[own] / 2)
    start = np.sort(start)
    end = np.sort(end)
    level = np.percentile(start.searchsorted(middle, "right") - end.searchsorted(middle, "right"), 50, method="lower")
    rising = start[start.searchsorted(start, "right") - end.searchsorted(start, "right") >= level]
    falling = end[start.searchsorted(end, "left") - end.searchsorted(end, "left") >= level]
    if not (len(rising) and len(falling)):
        return None
    first = max(float(rising[0]), 0.0)
    last = float(min(falling[-1], end[int((1 - _STRAGGLERS) * (len(end) - 1))]))
    return (first, last) if last > first else None


class Timeline:
    """Times are nanoseconds from the window's start. Amounts are summed between marks: the ends of every period."""

    def __init__(self, rows: RowSet) -> None:
        origin, window = flow.window(rows.table)
        self._edges = _edges(window, asked_width(rows.settings)) if window else np.zeros(2)
        self._steady = steady_window(*flow.in_flight(rows))
        self._marks = np.unique([*self._edges, *(self._steady or ())]) if window else self._edges
        self.flow = flow.Flow(rows.table, origin, self._marks)
        self._carried = flow.carried(rows.early, origin, self._marks)

    def periods(self) -> tuple[Period | None, list[Period]]:
        """Return the steady state and the slices. Call this once every chunk has been added to `flow`."""
        if not self._edges[-1]:
            return None, []
        amounts = self.flow.amounts() + self._carried
        steady = self._periods(np.array(self._steady), amounts)[0] if self._steady else None
        return steady, self._periods(self._edges, amounts)

    def _periods(self, edges: Floats, amounts: Floats) -> list[Period]:
        at = self._marks.searchsorted(edges)
        found = []
        sums = np.add.reduceat(amounts[:, : at[-1]], at[:-1], axis=1).T.tolist()
        for (since, until), own in zip(pairwise(edges.tolist()), sums, strict=True):
            ok, tokens_in, tokens_out, busy, failed = map(flow.rounded, own)
            output = tokens_out if self.flow.has_out else None
            totals = ok, tokens_in if self.flow.has_in else None, output
            per_second = rates(until - since, dict(zip(RATES, totals, strict=True)))
            found.append(
                Period(
                    since / 1e9,
                    output_tokens=output,
                    failed=int(failed),
                    **per_second,
                    concurrency=busy / (until - since),
                )
            )
        return found
