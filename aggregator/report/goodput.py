"""Goodput: the throughput of the requests that meet every limit."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from aggregator.figures.formulas import first_of
from aggregator.figures.metrics import METRICS, OF_REQUESTS, hung
from aggregator.model.codes import Code
from aggregator.model.finish_reasons import AT_LIMIT
from aggregator.model.options import Settings
from aggregator.model.record import elapsed_ms
from aggregator.report import flow
from aggregator.report.frame import Frame
from aggregator.report.outcomes import cut_by_the_end
from aggregator.store.columns import Floats, Mask, equals, marked, numbers, whole
from shards.errors import BadOption
from shards.options import unknown

LIMITED = [name for name in OF_REQUESTS if METRICS[name].better == "lower"]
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
        try:
            limit = float(text)
        except ValueError:
            limit = math.nan
        if not 0 <= limit < math.inf:
            known = ", ".join(sorted(LIMITED))
            raise BadOption(f"bad SLO {item!r}: write METRIC:MILLISECONDS, like ttft_ms:500; known metrics: {known}")
        found[name] = min(limit, found.get(name, limit))
    return found


def _has_one_token(frame: Frame) -> Mask:
    """Mark the replies that have no TPOT to miss. The server's count may have an end-of-sequence token too."""
    table = frame.table
    choices = np.maximum(whole(table, "choices"), 1)
    ends = np.where(equals(table, "finish_reason", *AT_LIMIT), 0, choices)
    unsent = np.nan_to_num(numbers(table, "hidden_reasoning_tokens"))
    tokens = first_of(numbers(table, "client_osl"), numbers(table, "osl") - unsent - ends)
    has_one: Mask = (tokens <= choices) | marked(table, Code.NO_OUTPUT)
    return has_one


def judged(frame: Frame, name: str) -> Floats:
    """Return what a limit on a latency is held against. It is infinite where that was not measured."""
    values = numbers(frame.table, name)
    for other in METRICS[name].stand_ins:
        values = first_of(values, numbers(frame.table, other))
    if METRICS[name].per_token:
        values = np.where(np.isnan(values) & (_has_one_token(frame) | ~equals(frame.table, "status", "ok")), 0, values)
    return np.where(np.isnan(values), np.inf, values)


def _within(frame: Frame, name: str, limit: float) -> Mask:
    return judged(frame, name) <= limit * _ROUNDING


def _in_limits(frame: Frame, among: Mask) -> Mask:
    for name, limit in limits(frame.settings).items():
        among = among & _within(frame, name, limit)
    return among


def _hung(frame: Frame) -> Mask:
    table = frame.table
    open_ms = elapsed_ms(whole(table, "start_ns"), whole(table, "end_ns"))
    silent_ms = open_ms - np.nan_to_num(numbers(table, "last_ms"))
    return hung(silent_ms, numbers(table, "e2e_ms")[equals(table, "status", "ok")])


def met(frame: Frame) -> Mask:
    return _in_limits(frame, equals(frame.table, "status", "ok"))


def goodput(frame: Frame, seconds: float | None) -> dict[str, Any] | None:
    """A request that the test's end cut short within its limits might have met them, so `attainment` leaves it out."""
    if not (slo := limits(frame.settings)):
        return None
    table = frame.table
    good = met(frame)
    ok = equals(table, "status", "ok")
    count = int(good.sum())
    osl = numbers(table, "osl")
    missed = {name: int((ok & ~_within(frame, name, limit)).sum()) for name, limit in slo.items()}
    more = flow.carried_totals(frame, frame.early and frame.early.take(met(frame.early)))
    tokens = float(np.nansum(osl[good])) + more["output_tokens_per_s"]
    cut = int(_in_limits(frame, cut_by_the_end(table) & ~_hung(frame)).sum()) if seconds else 0
    return {
        "slo": slo,
        "good": count,
        "share": count / len(table) if len(table) else None,
        "cut_short": cut,
        "attainment": count / (len(table) - cut) if len(table) > cut else None,
        "requests_per_s": (count + more["requests_per_s"]) / seconds if seconds else None,
        "output_tokens_per_s": tokens / seconds if seconds and (osl[ok] >= 0).any() else None,
        "missed": missed | {status: int(equals(table, "status", status).sum()) for status in ("failed", "unfinished")},
    }
