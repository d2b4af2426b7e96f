"""Throughput and concurrency over time: the slices of a window, and its steady part."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from aggregator.model.columns import Floats, equals, numbers, timed, whole
from aggregator.model.metrics import RATES, rates
from aggregator.model.options import Settings, nanoseconds
from aggregator.report.frame import Chunks, Frame
from shards.errors import BadOption

_USUAL_SLICES, MOST_SLICES = 100, 10_000
_FEWEST_FOR_STEADY = 5
_STRAGGLERS = 0.05


def asked_width(settings: Settings) -> int | None:
    if settings["slice"] is None:
        return None
    if not (width := nanoseconds(str(settings["slice"])) or nanoseconds(f"{settings['slice']}s")):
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
    the straggler's own.
    """
    if len(start) < _FEWEST_FOR_STEADY:
        return None
    middle, start, end = np.sort((start + end) / 2), np.sort(start), np.sort(end)
    level = np.percentile(start.searchsorted(middle, "right") - end.searchsorted(middle, "right"), 50, method="lower")
    rising = start[start.searchsorted(start, "right") - end.searchsorted(start, "right") >= level]
    falling = end[start.searchsorted(end, "left") - end.searchsorted(end, "left") >= level]
    if not (len(rising) and len(falling)):
        return None
    first, last = float(rising[0]), float(min(falling[-1], end[int((1 - _STRAGGLERS) * (len(end) - 1))]))
    return (first, last) if last > first else None


class Timeline:
    """Times are nanoseconds from the window's start. Amounts are summed between marks: the ends of every period.

    A period has what happened after its start and up to its end, since a token that arrives at the end was made in it.
    """

    def __init__(self, frame: Frame) -> None:
        table, placed = frame.table, timed(frame.table)
        origin = whole(table, "start_ns")[placed].min() if placed.any() else 0
        start, end = ((whole(table, name) - origin).astype(float) for name in ("start_ns", "end_ns"))
        window = float(end[placed].max(initial=0))
        self._edges = _edges(window, asked_width(frame.settings)) if window else np.zeros(2)
        self._steady = steady_window(start[placed], end[placed])
        self._marks = np.unique([*self._edges, *(self._steady or ())]) if window else self._edges
        self._from_own_clock = whole(table, "shift_ns") - origin

        ok, failed = (equals(table, "status", status) & placed for status in ("ok", "failed"))
        isl, ttft, last = (numbers(table, name) for name in ("isl", "ttft_ms", "last_ms"))
        self._first = start + np.rint(np.nan_to_num(ttft) * 1e6)
        self._last = np.where(np.isnan(last), end, start + np.rint(last * 1e6))
        self._osl = np.where(placed, RATES["output_tokens_per_s"].amount(table), np.nan)
        self._unspread = self._osl > 0
        self._has_in, self._has_out = (isl[ok] >= 0).any(), (self._osl >= 0).any()
        self._output = np.zeros(len(self._marks) - 1)
        self._others = [
            self._at(end[ok]),
            self._at(end[failed]),
            self._at(np.where(np.isnan(ttft), end, self._first)[ok], np.nan_to_num(isl[ok])),
            self._over(start[placed], end[placed], (end - start)[placed]),
        ]

    def add(self, chunks: Chunks) -> None:
        """Spread each request's OSL over its chunks by their bytes, or evenly where they have none."""
        at, counts = chunks.requests, chunks.counts
        size = np.add.reduceat(chunks.size, counts.cumsum() - counts)
        weights = chunks.size if size.all() else chunks.size + np.repeat(size == 0, counts)
        tokens = weights * np.repeat(np.nan_to_num(self._osl[at]) / np.where(size, size, counts), counts)
        self._output += self._at(chunks.time_ns + np.repeat(self._from_own_clock[at], counts), tokens)
        self._unspread[at] = False

    def _period(self, times: np.ndarray[Any, Any]) -> np.ndarray[Any, np.dtype[np.intp]]:
        return self._marks[1:-1].searchsorted(times)

    def _at(self, times: np.ndarray[Any, Any], amounts: Floats | None = None) -> Floats:
        return np.bincount(self._period(times), amounts, len(self._output)).astype(float)

    def _over(self, start: Floats, end: Floats, amounts: Floats) -> Floats:
        """Sum amounts that are each spread evenly from a start to an end."""
        marks, size = self._marks, len(self._output)
        first, last = self._period(start), self._period(end)
        short = first >= last
        total = self._at(end[short], amounts[short])
        first, last, start, end = first[~short], last[~short], start[~short], end[~short]
        rate = amounts[~short] / (end - start)
        total += np.bincount(first, rate * (marks[first + 1] - start), size)
        total += np.bincount(last, rate * (end - marks[last]), size)
        # Rounding leaves a trace of a rate after its end, which a long idle period would magnify.
        busy = (np.bincount(first + 1, None, size) - np.bincount(last, None, size)).cumsum() > 0
        between = (np.bincount(first + 1, rate, size) - np.bincount(last, rate, size)).cumsum()
        spread: Floats = total + np.where(busy, between, 0) * np.diff(marks)
        return spread

    def figures(self) -> dict[str, Any]:
        """Call this once every chunk has been added. A reply without them is spread evenly over its time."""
        if not self._edges[-1]:
            return {"steady_state": None, "slices": []}
        left = self._unspread
        output = self._output + self._over(self._first[left], self._last[left], self._osl[left])
        amounts = np.array([*self._others, output])
        steady = self._periods(np.array(self._steady), amounts)[0] if self._steady else None
        return {"steady_state": steady, "slices": self._periods(self._edges, amounts)}

    def _periods(self, edges: Floats, amounts: Floats) -> list[dict[str, Any]]:
        at, found = self._marks.searchsorted(edges), []
        sums = np.add.reduceat(amounts[:, : at[-1]], at[:-1], axis=1).T.tolist()
        for (since, until), own in zip(pairwise(edges.tolist()), sums, strict=True):
            # The last digits of a sum depend on the order in which writers were read.
            ok, failed, tokens_in, busy, tokens_out = (float(f"{amount:.12g}") for amount in own)
            output = tokens_out if self._has_out else None
            totals = ok, tokens_in if self._has_in else None, output
            per_second = rates(until - since, dict(zip(RATES, totals, strict=True)))
            others = {"concurrency": busy / (until - since), "output_tokens": output, "failed": int(failed)}
            found.append({"start_s": since / 1e9, **per_second, **others})
        return found
