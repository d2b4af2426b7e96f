"""Figures that grow with a run, in constant memory, and in steps so short that the runner does not feel them."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.model import audit, columns
from aggregator.model.columns import Floats, equals, numbers, present, whole
from aggregator.model.options import Settings
from aggregator.model.stats import Histogram
from aggregator.report import figures
from aggregator.report.integrity import Notice
from aggregator.report.timeline import rates
from aggregator.store.ledger import Ledger
from aggregator.store.union import Tail

PRECISION = 0.005
_STEP_ROWS = 1024
_AUDITED = 256  # the latest requests
_COLUMNS = [
    *("id", "status", "problem", "finish_reason", "start_ns", "end_ns", "clock_offset_ns", *figures.METRICS),
    *("isl_source", "osl_source", "choices", "reasoning_tokens", "tool_call_tokens"),
    *("server_isl", "server_osl", "server_reasoning_tokens"),
]
_FOR_SERVER_COUNTS = ["first_ns", "last_ns", "first_chunk_tokens"]
Pause = Callable[[], None]


class Running:
    """Of all requests, under the default definition. `figures` is replaced whole, so any thread may read it."""

    def __init__(self, settings: Settings | None = None, log: bool = True) -> None:
        settings = settings or Settings()
        self._by_server, self._percentiles, self._log = settings.counts == "server", settings.percentiles, log
        self._tail, self._lock = Tail(_COLUMNS + _FOR_SERVER_COUNTS * self._by_server), threading.Lock()
        self._histograms = {name: Histogram(PRECISION) for name in figures.METRICS}
        self._requests = Counter(dict.fromkeys(("total", *figures.STATUSES, "uncounted"), 0))
        self._counted = 0
        self._output: float | None = None
        self._window: tuple[int, int] | None = None
        self._watch = _Watch()
        # Each imports more on first use, which would hold the GIL while the test runs.
        np.unique(pa.array([0]).to_numpy())
        self.figures = self._figures(lambda: None)

    def update(self, ledger: Ledger, pause: Pause = lambda: None) -> None:
        """Take in the rows that are new. `pause` is called between small steps, and may not raise."""
        with self._lock:
            before = self._counted
            for table in self._tail.new([ledger]):
                for start in range(0, len(table), _STEP_ROWS):
                    self._add(table.slice(start, _STEP_ROWS), pause)
                self._watch.add(table.slice(max(len(table) - _AUDITED, 0)), pause)
                if self._log and self._watch.notice:
                    self._log = False
                    logging.getLogger("tokenlane").warning("count_mismatch: %s", self._watch.notice.message)
            if self._counted > before:
                self.figures = self._figures(pause)

    def _add(self, table: pa.Table, pause: Pause) -> None:
        self._counted += len(table)
        masks = {}
        for status in figures.STATUSES:
            pause()
            masks[status] = equals(table, "status", status)
        pause()
        values = {name: numbers(table, name) for name in figures.METRICS}
        if self._by_server:
            pause()
            values |= _server_counts(table, values["tpot_ms"], pause)
        pause()
        lacking = masks["ok"] & np.isnan(values["isl"] + values["osl"]) & (self._by_server | present(table, "problem"))
        tally = {status: int(np.count_nonzero(mask)) for status, mask in masks.items()}
        self._requests.update(tally, total=sum(tally.values()), uncounted=int(np.count_nonzero(lacking)))
        output = values["osl"][masks["ok"] | masks["unfinished"]]
        if len(output := output[output >= 0]):
            self._output = (self._output or 0) + float(output.sum())
        for name, histogram in self._histograms.items():
            pause()
            histogram.add(values[name][masks["ok"]])
        pause()
        if (timed := columns.timed(table)).any():
            pause()
            shift = columns.shift(table)
            start, end = ((whole(table, name) + shift)[timed] for name in ("start_ns", "end_ns"))
            window = int(start.min()), int(end.max())
            known = self._window or window
            self._window = min(known[0], window[0]), max(known[1], window[1])

    def _figures(self, pause: Pause) -> dict[str, Any]:
        metrics = {}
        for name, histogram in self._histograms.items():
            pause()
            metrics[name] = histogram.summarize(self._percentiles, figures.is_count(name))
        window, notice = self._window[1] - self._window[0] if self._window else None, self._watch.notice
        return {
            "counted": self._counted,
            "requests": dict(self._requests),
            "metrics": metrics,
            "throughput": rates(window, self._requests["ok"], metrics["isl"]["total"], self._output),
            "warnings": [{"code": notice.code, "message": notice.message}] if notice else [],
        }


def _server_counts(table: pa.Table, tpot: Floats, pause: Pause) -> dict[str, Floats]:
    """As `definitions.SERVER_COUNTS`, whose SQL would hold the GIL for milliseconds."""
    osl, choices = numbers(table, "server_osl"), np.maximum(whole(table, "choices"), 1)
    pause()
    unsent = np.where(whole(table, "reasoning_tokens") == 0, whole(table, "server_reasoning_tokens"), 0)
    pause()
    first = numbers(table, "first_chunk_tokens")
    later = (osl - unsent - np.where(np.isnan(first), choices, first)) / choices
    span = whole(table, "last_ns") - whole(table, "first_ns")
    pause()
    pace = span / 1e6 / np.where((span > 0) & (later >= 1), later, np.nan)
    pause()
    pace = np.where(equals(table, "osl_source", "server"), tpot, pace)
    return {"isl": numbers(table, "server_isl"), "osl": osl, "tpot_ms": pace}


class _Watch:
    """Audits the latest requests, and speaks only when more of them are unlikely to explain what it sees."""

    def __init__(self) -> None:
        self.notice: Notice | None = None
        self._facts = np.empty((len(audit.Facts._fields), 0))
        self._ids = pa.array([], pa.string())

    def add(self, table: pa.Table, pause: Pause) -> None:
        # While every request is in view, a later one may yet show that a difference is constant.
        if self.notice and len(self._ids) == _AUDITED:
            return
        counts = []
        for count in (columns.client_isl, columns.client_osl, columns.hidden_reasoning):
            pause()
            counts.append(count(table))
        pause()
        new = audit.facts(table, *counts)
        pause()
        if not (compared := (new.isl + new.server_isl >= 0) | (new.osl + new.server_osl >= 0)).any():
            return
        self._facts = np.hstack([self._facts, np.array(new)[:, compared]])[:, -_AUDITED:]
        pause()
        self._ids = ids = pa.concat_arrays([self._ids, *table["id"].filter(compared).chunks])[-_AUDITED:]
        known = audit.Facts(*self._facts)
        pause()
        osl = audit.judge_osl(known, pause)
        pause()
        isl = audit.judge_isl(known, osl, pause)
        pause()
        if _sure(isl) or _sure(osl):
            self.notice = audit.mismatch(isl, osl, lambda at: [ids[index].as_py() for index in at], pause)
        else:
            self.notice = None


def _sure(side: audit.Side) -> bool:
    """A stray difference waits for the report, which has all the evidence."""
    if not len(excess := np.abs(side.server - side.client)[side.has("unexplained")]):
        return False
    return bool(
        len(excess) >= max(audit.FEWEST, np.count_nonzero(side.compared) / 4) or excess.max() > audit.MOST_OFFSET
    )
