"""What some requests did in each of several periods. Every rate over part of a run comes from here."""

from functools import partial

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from aggregator.figures.formulas import first_of
from aggregator.figures.metrics import RATES
from aggregator.report.row_set import Chunks, RowSet
from aggregator.store.columns import Floats, Ints, equals, whole

# The rows of `Flow.amounts`.
_AMOUNTS = (*RATES, "busy_ns", "failed")
_FAR = 2.0**63
_AT_ONCE = 1 << 17  # requests, of which each takes about 100 bytes meanwhile


def _times(rows: RowSet, origin: int) -> Floats:
    return np.array([rows.starts - origin, rows.ends - origin], float)


def in_flight(rows: RowSet) -> tuple[RowSet, Floats]:
    """Add the warm-up's requests that were in flight in the window. Return also the starts and ends, from its start."""
    since, until = _times(rows.early, rows.origin)
    early = rows.early_table.filter((until > 0) & (since < rows.window_ns))
    both = replace(rows, table=pa.concat_tables([rows.table, early], promote_options="default"))
    return both, _times(both, rows.origin)


def padded(marks: Floats) -> Floats:
    """Add a period at each end, for all that happens outside the marks."""
    return np.array([-_FAR, *marks, _FAR])


def _at(marks: Floats, times: Floats | Ints, amounts: Floats | None = None) -> Floats:
    """A period has what happened after its start and up to its end, since a token that arrives then was made in it."""
    return np.bincount(marks[1:-1].searchsorted(times), amounts, len(marks) - 1).astype(float)


def spread(marks: Floats, start: Floats, end: Floats, amounts: Floats) -> Floats:
    """Sum, between marks that span them all, amounts that are each spread evenly from a start to an end."""
    if len(start) > _AT_ONCE:
        first_half, second_half = map(partial(spread, marks), *(np.array_split(it, 2) for it in (start, end, amounts)))
        return first_half + second_half
    first, last = marks[1:-1].searchsorted([start, end])
    long = first < last
    total = _at(marks, end[~long], amounts[~long])
    first, last, start, end, amounts = (values[long] for values in (first, last, start, end, amounts))
    rate = amounts / (end - start)
    summed = partial(np.bincount, minlength=len(total))
    total += summed(first, rate * (marks[first + 1] - start))
    total += summed(last, rate * (end - marks[last]))
    # Rounding leaves a trace of a rate after its end, which a long idle period would magnify.
    busy = (summed(first + 1) - summed(last)).cumsum() > 0
    between = (summed(first + 1, rate) - summed(last, rate)).cumsum()
    total += between * busy * np.diff(marks)
    return total


class Flow:
    """Times are nanoseconds from `origin`. Amounts are summed between marks, which must span every request."""

    def __init__(self, rows: RowSet, origin: int, marks: Floats) -> None:
        placed = rows.placed
        start, end = _times(rows, origin)
        self._marks = marks
        self._from_own_clock = whole(rows.table, "shift_ns") - origin
        ok = rows.ok & placed
        first = start + np.rint(rows["ttft_ms"] * 1e6)
        self._first = first_of(first, start)
        self._last = first_of(start + np.rint(rows["last_ms"] * 1e6), end)
        self._unspread = np.nan_to_num(RATES["output_tokens_per_s"].amount(rows.table)) * placed
        self._output = np.zeros(len(marks) - 1)
        self._amounts = [
            _at(marks, end[ok]),
            _at(marks, first_of(first, end)[ok], np.nan_to_num(rows["isl"][ok])),
            self._output,
            spread(marks, start[placed], end[placed], (end - start)[placed]),
            _at(marks, end[placed & equals(rows.table, "status", "failed")]),
        ]

    def add(self, chunks: Chunks) -> None:
        """Spread each request's OSL over its chunks by their bytes, or evenly where they have none."""
        at = chunks.requests
        counts = chunks.counts
        size = np.add.reduceat(chunks.size, counts.cumsum() - counts)
        weights = chunks.size + np.repeat(size == 0, counts)
        tokens = weights * np.repeat(self._unspread[at] / np.where(size, size, counts), counts)
        self._output += _at(self._marks, chunks.time_ns + np.repeat(self._from_own_clock[at], counts), tokens)
        self._unspread[at] = 0

    def amounts(self) -> Floats:
        """Call this once, after every chunk has been added. A reply without them is spread evenly over its time."""
        left = self._unspread > 0
        self._output += spread(self._marks, self._first[left], self._last[left], self._unspread[left])
        return np.array(self._amounts)


def carried(early: RowSet, origin: int, marks: Floats) -> Floats:
    """Return what requests of the warm-up did between some marks. What they did outside those is left out."""
    if not early.table:
        return np.zeros((len(_AMOUNTS), len(marks) - 1))
    flow = Flow(early, origin, padded(marks))
    flow.add(Chunks(early.table))
    return flow.amounts()[:, 1:-1]


def carried_totals(rows: RowSet, early: RowSet) -> dict[str, float]:
    """Return what requests of the warm-up add to a row set's whole window."""
    return totals(carried(early, rows.origin, np.array([0.0, rows.window_ns])))


def totals(amounts: Floats) -> dict[str, float]:
    """Add up some periods."""
    return dict(zip(_AMOUNTS, map(rounded, amounts.sum(axis=1)), strict=True))


def rounded(amount: float) -> float:
    """The last digits of a sum depend on the order in which writers were read."""
    return float(f"{amount:.12g}")
