"""Figures that grow with a run, in constant memory."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.report import figures
from aggregator.report.frame import equals, numbers
from aggregator.report.stats import Histogram
from aggregator.store.ledger import Ledger
from aggregator.store.union import WALL_NS, Tail

PRECISION = 0.005
_COLUMNS = ["status", "start_ns", "end_ns", "clock_offset_ns", *figures.METRICS]


class Running:
    """Under the default definition. `figures` is replaced whole, so any thread may read it at any time."""

    def __init__(self) -> None:
        self._tail, self._lock = Tail(_COLUMNS), threading.Lock()
        self._histograms = {name: Histogram(PRECISION) for name in figures.METRICS}
        self._requests = Counter(dict.fromkeys(("total", *figures.STATUSES, "uncounted"), 0))
        self._counted = 0
        self._output: float | None = None
        self._window: tuple[int, int] | None = None
        self.figures = self._figures(lambda: None)

    def update(self, ledger: Ledger, pause: Callable[[], None] = lambda: None) -> None:
        """Take in the rows that are new. `pause` is called between small steps, and may not raise."""
        with self._lock:
            before = self._counted
            for table in self._tail.new([ledger]):
                self._add(table, pause)
            if self._counted > before:
                self.figures = self._figures(pause)

    def _add(self, table: pa.Table, pause: Callable[[], None]) -> None:
        self._counted += len(table)
        if (unreadable := equals(table, "status", "unreadable")).any():
            table = table.filter(~unreadable)
        self._requests.update(figures.requests(table))
        ok = equals(table, "status", "ok")
        for name, histogram in self._histograms.items():
            pause()
            histogram.add(numbers(table, name)[ok])
        output = numbers(table, "osl")[~equals(table, "status", "failed")]
        if not np.isnan(output).all():
            self._output = (self._output or 0) + float(np.nansum(output))
        timed = ~np.isnan(numbers(table, "e2e_ms"))
        if timed.any():
            start, end, shift = (table[name].to_numpy()[timed] for name in ("start_ns", "end_ns", "clock_offset_ns"))
            shift = np.where(start < WALL_NS, shift, 0)
            window = int((start + shift).min()), int((end + shift).max())
            known = self._window or window
            self._window = min(known[0], window[0]), max(known[1], window[1])

    def _figures(self, pause: Callable[[], None]) -> dict[str, Any]:
        metrics = {}
        for name, histogram in self._histograms.items():
            pause()
            metrics[name] = histogram.summarize(whole=not name.endswith("_ms"))
        window = self._window[1] - self._window[0] if self._window else None
        return {
            "counted": self._counted,
            "requests": dict(self._requests),
            "metrics": metrics,
            "throughput": figures.rates(window, self._requests["ok"], metrics["isl"]["total"], self._output),
            "warnings": [],
        }
