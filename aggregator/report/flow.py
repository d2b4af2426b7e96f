"""What some requests did in each of several periods. Every rate over part of a run comes from here."""

import numpy as np
import pyarrow as pa

from aggregator.figures.metrics import RATES
from aggregator.report.row_set import Chunks, RowSet
from aggregator.store.columns import Floats, Ints, equals, numbers, timed, whole

# The rows of `Flow.amounts`.
AMOUNTS = (*RATES, "busy_ns", "failed")
_FAR = 2.0**63
_AT_ONCE = 1 << 17  # requests, of which each takes about 100 bytes meanwhile


def window(table: pa.Table) -> tuple[int, int]:
    """Return the first start, and the time from it to the last end. Both are 0 if no request has a place in time."""
    placed = timed(table)
    if not placed.any():
        return 0, 0
    origin = int(whole(table, "start_ns")[placed].min())
    return origin, int(whole(table, "end_ns")[placed].max()) - origin


def times(table: pa.Table, origin: int) -> tuple[Floats, Floats]:
    return (whole(table, "start_ns") - origin).astype(float), (whole(table, "end_ns") - origin).astype(float)


def in_flight(rows: RowSet) -> tuple[Floats, Floats]:
    """Return the starts and ends, from the window's start, of all requests in flight in it. No end is past its own."""
    origin, length = window(rows.table)
    placed, (start, end) = timed(rows.table), times(rows.table, origin)
    if rows.early is None:
        return start[placed], end[placed]
    since, until = times(rows.early.table, origin)
    within = (until > 0) & (since < length)
    return np.append(start[placed], since[within]), np.append(end[placed], np.minimum(until[within], length))


class Flow:
    """Times are nanoseconds from `origin`. Amounts are summed between marks, which must span every request.

    A period has what happened after its start and up to its end, since a token that arrives at the end was made in it.
    """

    def __init__(self, table: pa.Table, origin: int, marks: Floats) -> None:
        placed, (start, end) = timed(table), times(table, origin)
        self._marks = marks
        self._from_own_clock = whole(table, "shift_ns") - origin
        ok, failed = (equals(table, "status", status) & placed for status in ("ok", "failed"))
        isl, ttft, last = (numbers(table, name) for name in ("isl", "ttft_ms", "last_ms"))
        self._first = start + np.rint(np.nan_to_num(ttft) * 1e6)
        self._last = np.where(np.isnan(last), end, start + np.rint(last * 1e6))
        self._osl = np.where(placed, RATES["output_tokens_per_s"].amount(table), np.nan)
        self._unspread = self._osl > 0
        self.has_in = (isl[ok] >= 0).any()
        self.has_out = (self._osl >= 0).any()
        self._output = np.zeros(len(marks) - 1)
        self._others = {
            "requests_per_s": self._at(end[ok]),
            "input_tokens_per_s": self._at(np.where(np.isnan(ttft), end, self._first)[ok], np.nan_to_num(isl[ok])),
            "busy_ns": self._over(start[placed], end[placed], (end - start)[placed]),
            "failed": self._at(end[failed]),
        }

    def add(self, chunks: Chunks) -> None:
        """Spread each request's OSL over its chunks by their bytes, or evenly where they have none."""
        at = chunks.requests
        counts = chunks.counts
        size = np.add.reduceat(chunks.size, counts.cumsum() - counts)
        weights = chunks.size if size.all() else chunks.size + np.repeat(size == 0, counts)
        tokens = weights * np.repeat(np.nan_to_num(self._osl[at]) / np.where(size, size, counts), counts)
        self._output += self._at(chunks.time_ns + np.repeat(self._from_own_clock[at], counts), tokens)
        self._unspread[at] = False

    def amounts(self) -> Floats:
        """Call this once every chunk has been added. A reply without them is spread evenly over its time."""
        left = self._unspread
        output = self._output + self._over(self._first[left], self._last[left], self._osl[left])
        found = self._others | {"output_tokens_per_s": output}
        return np.array([found[name] for name in AMOUNTS])

    def _period(self, times: Floats | Ints) -> Ints:
        return self._marks[1:-1].searchsorted(times)

    def _at(self, times: Floats | Ints, amounts: Floats | None = None) -> Floats:
        return np.bincount(self._period(times), amounts, len(self._output)).astype(float)

    def _over(self, start: Floats, end: Floats, amounts: Floats) -> Floats:
        """Sum amounts that are each spread evenly from a start to an end."""
        if len(start) > _AT_ONCE:
            first_half, second_half = map(self._over, *(np.array_split(it, 2) for it in (start, end, amounts)))
            return first_half + second_half
        marks = self._marks
        size = len(self._output)
        first = self._period(start)
        last = self._period(end)
        short = first >= last
        total = self._at(end[short], amounts[short])
        first = first[~short]
        last = last[~short]
        start = start[~short]
        end = end[~short]
        rate = amounts[~short] / (end - start)
        total += np.bincount(first, rate * (marks[first + 1] - start), size)
        total += np.bincount(last, rate * (end - marks[last]), size)
        # Rounding leaves a trace of a rate after its end, which a long idle period would magnify.
        busy = (np.bincount(first + 1, None, size) - np.bincount(last, None, size)).cumsum() > 0
        between = (np.bincount(first + 1, rate, size) - np.bincount(last, rate, size)).cumsum()
        spread: Floats = total + np.where(busy, between, 0) * np.diff(marks)
        return spread


def carried(early: RowSet | None, origin: int, marks: Floats) -> Floats:
    """Return what requests of the warm-up did between some marks. What they did outside those is left out."""
    if early is None or not len(early.table):
        return np.zeros((len(AMOUNTS), len(marks) - 1))
    flow = Flow(early.table, origin, np.array([-_FAR, *marks, _FAR]))
    own = early.held and early.held.of(early.row_numbers)
    if own and len(own.requests):
        flow.add(own)
    return flow.amounts()[:, 1:-1]


def carried_totals(rows: RowSet, early: RowSet | None) -> dict[str, float]:
    """Return what requests of the warm-up add to a row set's whole window, by the names of AMOUNTS."""
    origin, length = window(rows.table)
    totals = carried(early, origin, np.array([0.0, length]))[:, 0]
    return dict(zip(AMOUNTS, map(rounded, totals), strict=True))


def rounded(amount: float) -> float:
    """The last digits of a sum depend on the order in which writers were read."""
    return float(f"{amount:.12g}")
