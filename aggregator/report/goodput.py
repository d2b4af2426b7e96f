"""Goodput: the throughput of the requests that meet every limit."""

import math
from collections.abc import Mapping

import numpy as np

from aggregator.figures.formulas import first_of
from aggregator.figures.metrics import METRICS, OF_REQUESTS, hung, ratio
from aggregator.model.codes import Code
from aggregator.model.finish_reasons import AT_LIMIT
from aggregator.model.options import Settings, as_number
from aggregator.model.record import elapsed_ms
from aggregator.report import flow
from aggregator.report.outcomes import cut_by_the_end
from aggregator.report.results import Goodput
from aggregator.report.row_set import RowSet
from aggregator.store.columns import Floats, Mask, equals, marked
from shards.errors import BadOption
from shards.options import unknown

LIMITED = [name for name in OF_REQUESTS if METRICS[name].better == "lower" and METRICS[name].unit == "ms"]
# So that a division's last bit does not put a request over a limit that it is exactly at.
_ROUNDING = 1 + 1e-12


def limits(settings: Settings) -> dict[str, float]:
    given = settings["slo"]
    if isinstance(given, Mapping):
        given = tuple(f"{name}:{limit}" for name, limit in given.items())
    found: dict[str, float] = {}
    for item in filter(None, (given if isinstance(given, str) else ",".join(given)).split(",")):
        name, colon, text = (piece.strip() for piece in item.partition(":"))
        if colon and name not in LIMITED:
            raise unknown("SLO metric", name, LIMITED)
        limit = as_number(text)
        if not 0 <= limit < math.inf:
            known = ", ".join(sorted(LIMITED))
            raise BadOption(f"bad SLO {item!r}: write METRIC:MILLISECONDS, like ttft_ms:500; known metrics: {known}")
        found[name] = min(limit, found.get(name, limit))
    return found


def _has_one_token(rows: RowSet) -> Mask:
    """Mark the replies that have no TPOT to miss. The server's count may have an end-of-sequence token too."""
    choices = np.fmax(rows["choices"], 1)
    ends = choices * ~equals(rows.table, "finish_reason", *AT_LIMIT)
    sent = rows["osl"] - np.nan_to_num(rows["hidden_reasoning_tokens"])
    has_one: Mask = first_of(rows["client_osl"], sent - ends) <= choices
    return has_one | marked(rows.table, Code.NO_OUTPUT)


def judged(rows: RowSet, name: str) -> Floats:
    """Return what a limit on a latency is held against. It is infinite where that was not measured."""
    values = rows[name]
    for other in METRICS[name].stand_ins:
        values = first_of(values, rows[other])
    has_none = METRICS[name].per_token and (_has_one_token(rows) | ~rows.ok)
    return np.where(np.isnan(values), np.where(has_none, 0, np.inf), values)


def _misses(rows: RowSet) -> dict[str, Mask]:
    return {name: judged(rows, name) > limit * _ROUNDING for name, limit in limits(rows.settings).items()}


def _in_limits(rows: RowSet, among: Mask) -> Mask:
    for missed in _misses(rows).values():
        among = among & ~missed
    return among


def met(rows: RowSet) -> Mask:
    return _in_limits(rows, rows.ok)


def goodput(rows: RowSet, seconds: float | None) -> Goodput | None:
    """A request that the test's end cut short within its limits might have met them, so `attainment` leaves it out."""
    slo = limits(rows.settings)
    if not slo:
        return None
    good = met(rows)
    count = int(good.sum())
    total = len(good)
    osl = rows["osl"]
    missed = {name: rows.ok & mask for name, mask in _misses(rows).items()}
    missed |= {status: equals(rows.table, "status", status) for status in ("failed", "unfinished")}
    more = flow.carried_totals(rows, rows.early.take(met(rows.early)))
    tokens = float(np.nansum(osl[good])) + more["output_tokens_per_s"]
    silent_ms = elapsed_ms(rows.starts, rows.ends) - np.nan_to_num(rows["last_ms"])
    might_have_met = _in_limits(rows, cut_by_the_end(rows) & ~hung(silent_ms, rows["e2e_ms"][rows.ok]))
    cut = int(might_have_met.sum()) if seconds else 0
    return Goodput(
        slo=slo,
        good=count,
        share=ratio(count, total),
        cut_short=cut,
        attainment=ratio(count, total - cut),
        requests_per_s=ratio(count + more["requests_per_s"], seconds),
        output_tokens_per_s=ratio(tokens, seconds) if (osl[rows.ok] >= 0).any() else None,
        missed={name: int(mask.sum()) for name, mask in missed.items()},
    )
