"""The figures of a set of requests."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.report.frame import Floats, Frame, equals, numbers
from aggregator.report.stats import Histogram, Summary, summarize

STATUSES = ("ok", "failed", "unfinished")
METRICS = ("isl", "osl", "ttft_ms", "tpot_ms", "e2e_ms")
# Forty megabytes of gaps.
_EXACT_GAPS = 5_000_000
_GAP_PRECISION = 0.001


def requests(table: pa.Table) -> dict[str, int]:
    tally = {status: int(equals(table, "status", status).sum()) for status in STATUSES}
    lacking = np.isnan(numbers(table, "isl") + numbers(table, "osl")) & equals(table, "status", "ok")
    return {"total": len(table), **tally, "uncounted": int(lacking.sum())}


def rates(window_ns: int | None, ok: int, tokens_in: float | None, tokens_out: float | None) -> dict[str, float | None]:
    seconds = None if window_ns is None else window_ns / 1e9
    amounts = {"requests_per_s": ok, "input_tokens_per_s": tokens_in, "output_tokens_per_s": tokens_out}
    per_second = {name: n / seconds if seconds and n is not None else None for name, n in amounts.items()}
    return {"duration_s": seconds, **per_second}


def throughput(table: pa.Table) -> dict[str, float | None]:
    ok, failed = (equals(table, "status", status) for status in ("ok", "failed"))
    timed = table.select(["start_ns", "end_ns"]).filter(pc.is_valid(table["e2e_ms"]))
    start, end = pc.min(timed["start_ns"]).as_py(), pc.max(timed["end_ns"]).as_py()
    tokens_in, tokens_out = pc.sum(table["isl"].filter(ok)), pc.sum(table["osl"].filter(~failed))
    return rates(None if start is None else end - start, int(ok.sum()), tokens_in.as_py(), tokens_out.as_py())


def metrics(frame: Frame) -> dict[str, Summary]:
    table, method = frame.table, frame.definition.percentiles
    ok = equals(table, "status", "ok")
    found = {name: summarize(numbers(table, name)[ok], method=method, whole=name[-2:] != "ms") for name in METRICS}
    return found | {"chunk_gap_ms": _gaps(frame)}


def _gaps(frame: Frame) -> Summary:
    ok = equals(frame.table, "status", "ok")
    count = np.nansum(numbers(frame.table, "chunks")[ok] - 1)
    histogram = Histogram(_GAP_PRECISION) if count > _EXACT_GAPS else None
    kept: list[Floats] = [np.empty(0)]
    for chunks in frame.chunks() if count else ():
        within = (chunks.request[1:] == chunks.request[:-1]) & ok[chunks.request[1:]]
        (histogram.add if histogram else kept.append)(np.diff(chunks.time_ns)[within] / 1e6)
    return histogram.summarize() if histogram else summarize(np.concatenate(kept), method=frame.definition.percentiles)


def figures(frame: Frame) -> dict[str, Any]:
    return {"requests": requests(frame.table), "metrics": metrics(frame), "throughput": throughput(frame.table)}
