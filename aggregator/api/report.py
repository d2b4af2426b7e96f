"""`Report`: what a drain returns."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from aggregator.figures.words import number
from shards.options import StrPath

if TYPE_CHECKING:
    from aggregator.api.figures import (
        AllRequests,
        Capacity,
        Conversations,
        Errors,
        FirstFailures,
        Goodput,
        Group,
        Notice,
        Peak,
        Period,
        Requirement,
        Totals,
        Unpooled,
    )
    from aggregator.figures.metrics import Metrics
    from aggregator.report.build import Built


class Report:
    """A run's figures, such as `report.metrics.tpot_ms.p50`. `str(report)` is the terminal table, with its warnings."""

    complete: bool
    """False if any request is missing or lacks a count. The warnings say which."""
    passed: bool
    """False if a gate given as `require=` failed. `gates` says which."""
    gates: list[Requirement]
    capacity: Capacity | None
    """Of a sweep, with `slo=`: the highest level that meets the limits."""
    peak: Peak | None
    failures_begin: FirstFailures | None
    requests: AllRequests
    error_rate: float | None
    cache_hit_rate: float | None
    conversations: Conversations | None
    metrics: Metrics
    throughput: Totals
    unpooled: Unpooled | None
    """Why every rate is None: the requests are a sweep, or separate tests. `levels` or `groups` has each one's."""
    steady_state: Period | None
    goodput: Goodput | None
    slices: list[Period]
    finish_reasons: dict[str, int]
    errors: list[Errors]
    groups: list[Group]
    levels: list[Group]
    warnings: list[Notice]

    def __init__(self, built: Built, keep: object) -> None:
        """`keep` is whatever keeps the temporary folders that the rows are in."""
        from aggregator.api import figures

        self._built = built
        self._keep = keep
        vars(self).update(figures.attributes(Report, built.data))

    def to_dict(self) -> dict[str, Any]:
        """Return what `tokenlane report --json` prints."""
        return copy.deepcopy(self._built.data)

    def write_html(self, path: StrPath) -> None:
        """Write one page that works offline and holds no prompt text."""
        from aggregator.render.page import html

        html.write(path, html.report(self._built))

    def to_markdown(self) -> str:
        """Return what `tokenlane report --format markdown` prints."""
        from aggregator.render import formats

        return formats.markdown(self._built.data)

    def to_csv(self) -> str:
        """Return what `tokenlane report --format csv` prints: a row for each group."""
        from aggregator.render import formats

        return formats.csv_of(self._built.data)

    def _repr_html_(self) -> str:
        from aggregator.render import formats

        return formats.notebook(self._built.data)

    def __str__(self) -> str:
        from aggregator.render import report_text, terminal

        data = self._built.data
        return "\n".join([terminal.as_text(report_text.render(data)), *terminal.warning_lines(data)])

    def __repr__(self) -> str:
        ttft = self.metrics.ttft_ms.mean
        tpot = self.metrics.tpot_ms.mean
        speed = self.throughput.output_tokens_per_s
        rate = "no pooled throughput" if self.unpooled else f"{number(speed)} tokens/s out"
        return (
            f"<Report, {'complete' if self.complete else 'INCOMPLETE'}: {self.requests.ok:,} of "
            f"{self.requests.total:,} requests ok, {rate}, mean TTFT {number(ttft)} ms, "
            f"mean TPOT {number(tpot)} ms, warnings {sorted({warning.code for warning in self.warnings})}>"
        )
