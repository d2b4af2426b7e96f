"""Tell whether more requests failed in B than chance explains.

Latencies leave failed requests out, and one that fails at once frees its user for the next. So a server that refuses
work can look as fast as before, or faster.
"""

from typing import Any

import msgspec
import numpy as np
from scipy import special

from aggregator.comparison import noise
from aggregator.report.frame import Frame
from aggregator.report.outcomes import cut_by_the_end
from aggregator.store.columns import Mask, equals, timed, whole

KINDS = ("failed", "cancelled")
_CHANCE = (1 - noise.CONFIDENCE) / 2


class Count(msgspec.Struct, frozen=True):
    bad: int = 0
    requests: int = 0
    clump: float = 1  # how many of the bad ones come as one event, as in an outage


def count(bad: Mask) -> Count:
    """`bad` is in order of time."""
    found = int(bad.sum())
    requests = len(bad)
    if not 1 < found < requests or requests < noise.FEWEST:
        return Count(found, requests)
    error = noise.margin(bad.astype(float), requests - 1) / noise.NORMAL
    share = found / requests
    return Count(found, requests, float(np.clip(error**2 * requests / (share * (1 - share)), 1, found)))


def counts(frame: Frame, one_test: bool) -> dict[str, Count]:
    """A request that is unfinished because its test ended is no failure. One that the runner gave up on earlier is."""
    table = frame.table
    cancelled = equals(table, "status", "unfinished") & timed(table) & one_test & ~cut_by_the_end(table)
    order = whole(table, "start_ns").argsort(kind="stable")
    return {"failed": count(equals(table, "status", "failed")[order]), "cancelled": count(cancelled[order])}


def rose(a: Count, b: Count) -> bool:
    """Fisher's exact test, one-sided and with a mid-p value. The baseline shows how far failures come in clumps."""
    if b.bad * a.requests <= a.bad * b.requests:
        return False
    bad_a, all_a, bad_b, all_b = (round(n / a.clump) for n in (a.bad, a.requests, b.bad, b.requests))
    in_b = np.arange(max(0, bad_a + bad_b - all_a), min(bad_a + bad_b, all_b) + 1)
    in_a = bad_a + bad_b - in_b
    chances = special.softmax(-special.gammaln(np.array([in_a, all_a - in_a, in_b, all_b - in_b]) + 1).sum(axis=0))
    return bool(chances[in_b > bad_b].sum() + chances[in_b == bad_b].sum() / 2 < _CHANCE)


def change(a: dict[str, Count], b: dict[str, Count]) -> dict[str, dict[str, float | bool | None]]:
    """For each kind, return each side's share and whether it rose. A side that lacks the group has no counts."""
    found = {}
    for kind in KINDS:
        sides = a.get(kind, Count()), b.get(kind, Count())
        before, after = (side.bad / side.requests if side.requests else None for side in sides)
        found[kind] = {"a": before, "b": after, "rose": rose(*sides)}
    return found


def as_change(a: dict[str, Count], b: dict[str, Count]) -> dict[str, Any]:
    """Return the error rate in the shape of any other change. Its test is exact, and gives no interval."""
    first = a.get("failed", Count())
    second = b.get("failed", Count())
    before, after = (side.bad / side.requests if side.requests else None for side in (first, second))
    found = {"a": before, "b": after, "change_pct": None, "interval_pct": None}
    if before is None or after is None:
        return found | {"verdict": None, "reason": "one side has no request here", "reason_code": "absent"}
    verdict = "worse" if rose(first, second) else "better" if rose(second, first) else "within noise"
    change = (after / before - 1) * 100 if before else None
    return found | {"change_pct": change, "verdict": verdict, "reason": None, "reason_code": None}
