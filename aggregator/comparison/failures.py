"""Tell whether more requests failed in B than chance explains.

Latencies leave failed requests out, and one that fails at once frees its user for the next. So a server that refuses
work can look as fast as before, or faster.
"""

import msgspec
import numpy as np
from scipy import special

from aggregator.comparison import noise
from aggregator.comparison.results import Change, Share, Verdict
from aggregator.figures.metrics import ratio
from aggregator.report.outcomes import cut_by_the_end
from aggregator.report.results import Figures
from aggregator.report.row_set import RowSet
from aggregator.store.columns import Mask, equals

_CHANCE = (1 - noise.CONFIDENCE) / 2


class Count(msgspec.Struct, frozen=True):
    bad: int = 0
    requests: int = 0  # none on a side that lacks the group
    clump: float = 1  # how many of the bad ones come as one event, as in an outage

    @property
    def share(self) -> float | None:
        return ratio(self.bad, self.requests)


def count(bad: Mask) -> Count:
    """`bad` is in order of time."""
    found = int(bad.sum())
    requests = len(bad)
    if not 1 < found < requests or requests < noise.FEWEST:
        return Count(found, requests)
    error = noise.margin(bad.astype(float), requests - 1) / noise.NORMAL
    share = found / requests
    return Count(found, requests, float(np.clip(error**2 * requests / (share * (1 - share)), 1, found)))


def counts(rows: RowSet, figures: Figures) -> tuple[Count, Count]:
    """Count those that failed, and those that were cancelled. One that its test's end cut short is neither."""
    unfinished = equals(rows.table, "status", "unfinished") & rows.placed
    cancelled = unfinished & (not figures.unpooled) & ~cut_by_the_end(rows)
    order = rows.starts.argsort(kind="stable")
    return count(equals(rows.table, "status", "failed")[order]), count(cancelled[order])


def rose(a: Count, b: Count) -> bool:
    """Fisher's exact test, one-sided and with a mid-p value. The baseline shows how far failures come in clumps."""
    if b.bad * a.requests <= a.bad * b.requests:
        return False
    bad_a, all_a, bad_b, all_b = (round(n / a.clump) for n in (a.bad, a.requests, b.bad, b.requests))
    in_b = np.arange(bad_a + bad_b + 1)  # an impossible split gets a chance of 0
    in_a = bad_a + bad_b - in_b
    chances = special.softmax(-special.gammaln(np.array([in_a, all_a - in_a, in_b, all_b - in_b]) + 1).sum(axis=0))
    return bool(chances[in_b > bad_b].sum() + chances[in_b == bad_b].sum() / 2 < _CHANCE)


def share(a: Count, b: Count) -> Share:
    return Share(a.share, b.share, rose(a, b))


def error_rate(a: Count, b: Count) -> Change:
    """Its test is exact, and gives no interval."""
    before = a.share
    after = b.share
    if before is None or after is None:
        return Change(a=before, b=after, reason="one side has no request here", reason_code="absent")
    verdict: Verdict = "within noise"
    if rose(a, b):
        verdict = "worse"
    elif rose(b, a):
        verdict = "better"
    return Change(a=before, b=after, change_pct=(after / before - 1) * 100 if before else None, verdict=verdict)
