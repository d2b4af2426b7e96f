"""Figures that grow with a run, in constant memory, and in steps so short that the runner does not feel them."""

import logging
from collections import Counter
from collections.abc import Collection

import msgspec
import numpy as np
import pyarrow as pa

from aggregator.figures import audit
from aggregator.figures.evaluate import READ, evaluate
from aggregator.figures.formulas import REASONING_MARKERS
from aggregator.figures.metrics import METRICS, RATES, rates, tally, total
from aggregator.figures.stats import Histogram
from aggregator.live.separate import Latest
from aggregator.model.codes import Notice
from aggregator.model.options import ReportOptions
from aggregator.store.columns import is_ok, numbers, timed, whole
from aggregator.store.ledger import Ledger
from aggregator.store.table import AS_READ
from aggregator.store.union import Tail, members, origins
from shards import gil, unpatched
from shards.text import Json

PRECISION = 0.005
_STEP_ROWS = 1024
_AUDITED = 256  # the latest requests


class Running:
    """Of all requests, under the default definition. `figures` is replaced whole, so any thread may read it."""

    def __init__(self, settings: ReportOptions, log: bool = True) -> None:
        self._settings = settings
        self._log = log
        self._tail = Tail([*READ, "tags", "writer"])
        self._lock = unpatched.original("_thread", "allocate_lock")()
        self._histograms = {name: Histogram(PRECISION) for name, it in METRICS.items() if it.main or it.prometheus}
        self._requests: Counter[str] = Counter()
        self._totals: dict[str, float] = {}
        self._counted = 0
        self._window: tuple[int, ...] = ()  # the first start and the last end
        self._watch = _Watch()
        self._tests = Latest()
        # Arrow and NumPy import more on first use, which would hold the GIL while the test runs.
        self._add(AS_READ.empty_table())
        np.unique([0])
        self.figures = self._figures()

    def update(self, ledger: Ledger, only: Collection[str] | None = None) -> None:
        """Take in the rows that are new, of all writers or `only` of some."""
        with self._lock:
            before = self._counted
            writers = members([ledger])
            self._tests.origins |= origins(writers)
            for table in self._tail.new(it for it in writers if only is None or it.writer.name in only):
                for start in range(0, len(table), _STEP_ROWS):
                    self._add(table.slice(start, _STEP_ROWS))
                notice = self._watch.notice
                if notice and self._log:
                    self._log = False
                    logging.getLogger("tokenlane").warning("%s: %s", notice.code, notice.message)
            if self._counted > before:
                self.figures = self._figures()

    def _add(self, rows: pa.Table) -> None:
        table = evaluate(rows, self._settings["counts"], "default")
        self._counted += len(table)
        self._requests.update(tally(table))
        for name, rate in RATES.items():
            amount = total(rate.amount(table))
            if amount is not None:
                self._totals[name] = self._totals.get(name, 0) + amount
        ok = is_ok(table)
        for name, histogram in self._histograms.items():
            histogram.add(numbers(table, name)[ok])
        placed = timed(table)
        if placed.any():
            times = *self._window, whole(table, "start_ns")[placed].min(), whole(table, "end_ns")[placed].max()
            self._window = int(min(times)), int(max(times))
        self._tests.add(rows, table)
        self._watch.add(table.slice(max(len(table) - _AUDITED, 0)))

    def _figures(self) -> Json:
        window = self._window[1] - self._window[0] if self._window else None
        why = self._tests.unpooled()
        notices = [self._watch.notice, why and Notice(why.code, why.message)]
        return {
            "counted": self._counted,
            "requests": dict(self._requests),
            "metrics": {
                name: histogram.summarize(self._settings["percentiles"], METRICS[name].unit == "tokens")
                for name, histogram in gil.sharing(self._histograms.items())
            },
            "throughput": rates(None if why else window, self._totals),
            "unpooled": msgspec.to_builtins(why),
            "tokens": {name: round(self._totals.get(f"{name}_tokens_per_s", 0)) for name in ("input", "output")},
            "warnings": msgspec.to_builtins(list(filter(None, notices))),
        }


class _Watch:
    """Audits the latest requests."""

    def __init__(self) -> None:
        self.notice: Notice | None = None
        self._facts = np.empty((len(audit.Facts._fields), 0))
        self._ids = pa.array([], pa.string())

    def add(self, table: pa.Table) -> None:
        # Once requests pass out of view, what they showed stays.
        if self.notice and len(self._ids) == _AUDITED:
            return
        new = audit.facts(table)
        compared = (new.isl + new.server_isl >= 0) | (new.osl + new.server_osl >= 0)
        if not compared.any():
            return
        self._facts = np.hstack([self._facts, np.array(new)[:, compared]])[:, -_AUDITED:]
        self._ids = pa.concat_arrays([self._ids, *table["id"].filter(compared).chunks])[-_AUDITED:]
        known = audit.Facts(*self._facts)
        isl = audit.judge_isl(known)
        osl = audit.judge_osl(known)
        # A reply's small difference may turn out to be constant, or rare. That waits for the report.
        is_far = np.abs(osl.excess) > REASONING_MARKERS
        self.notice = None
        if audit.wrong_prompts(isl).any() or (osl.has("unexplained") & is_far).any():
            self.notice = audit.mismatch(isl, osl, self._ids)
