"""Goodput: the throughput of the requests that meet every limit."""

import math
from collections.abc import Mapping

import numpy as np

from aggregator.figures.formulas import first_of
from aggregator.figures.metrics import METRICS, OF_REQUESTS, hung
from aggregator.model.codes import Code
from aggregator.model.finish_reasons import AT_LIMIT
from aggregator.model.options import Settings, as_number
from aggregator.model.record import elapsed_ms
from aggregator.report import flow
from aggregator.report.outcomes import cut_by_the_end
from aggregator.report.results import Goodput
from aggregator.report.row_set import RowSet
from aggregator.store.columns import Floats, Mask, equals, is_ok, marked, numbers, whole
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
    table = rows.table
    choices = np.maximum(whole(table, "choices"), 1)
    ends = np.where(equals(table, "finish_reason", *AT_LIMIT), 0, choices)
    unsent = np.nan_to_num(numbers(table, "hidden_reasoning_tokens"))
    tokens = first_of(numbers(table, "client_osl"), numbers(table, "osl") - unsent - ends)
    has_one: Mask = (tokens <= choices) | marked(table, Code.NO_OUTPUT)
    return has_one


def judged(rows: RowSet, name: str) -> Floats:
    """Return what a limit on a latency is held against. It is infinite where that was not measured."""
    values = numbers(rows.table, name)
    for other in METRICS[name].stand_ins:
        values = first_of(values, numbers(rows.table, other))
    if METRICS[name].per_token:
        values = np.where(np.isnan(values) & (_has_one_token(rows) | ~is_ok(rows.table)), 0, values)
    return np.where(np.isnan(values), np.inf, values)


def _within(rows: RowSet, name: str, limit: float) -> Mask:
    return judged(rows, name) <= limit * _ROUNDING


def _in_limits(rows: RowSet, among: Mask) -> Mask:
    for name, limit in limits(rows.settings).items():
        among = among & _within(rows, name, limit)
    return among


def _hung(rows: RowSet) -> Mask:
    table = rows.table
    open_ms = elapsed_ms(whole(table, "start_ns"), whole(table, "end_ns"))
    silent_ms = open_ms - np.nan_to_num(numbers(table, "last_ms"))
    return hung(silent_ms, numbers(table, "e2e_ms")[is_ok(table)])


def met(rows: RowSet) -> Mask:
    return _in_limits(rows, is_ok(rows.table))


def goodput(rows: RowSet, seconds: float | None) -> Goodput | None:
    """A request that the test's end cut short within its limits might have met them, so `attainment` leaves it out."""
    slo = limits(rows.settings)
    if not slo:
        return None
    table = rows.table
    good = met(rows)
    ok = is_ok(table)
    count = int(good.sum())
    osl = numbers(table, "osl")
    missed = {name: int((ok & ~_within(rows, name, limit)).sum()) for name, limit in slo.items()}
    more = flow.carried_totals(rows, rows.early and rows.early.take(met(rows.early)))
    tokens = float(np.nansum(osl[good])) + more["output_tokens_per_s"]
    cut = int(_in_limits(rows, cut_by_the_end(table) & ~_hung(rows)).sum()) if seconds else 0
    return Goodput(
        slo=slo,
        good=count,
        share=count / len(table) if len(table) else None,
        cut_short=cut,
        attainment=count / (len(table) - cut) if len(table) > cut else None,
        requests_per_s=(count + more["requests_per_s"]) / seconds if seconds else None,
        output_tokens_per_s=tokens / seconds if seconds and (osl[ok] >= 0).any() else None,
        missed=missed | {status: int(equals(table, "status", status).sum()) for status in ("failed", "unfinished")},
    )
