"""`Report`: what a drain returns."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Self

import msgspec

from aggregator.figures.words import number
from aggregator.report.results import ReportData
from shards.options import StrPath
from shards.text import Json

if TYPE_CHECKING:
    from aggregator.report.build import Order


def as_dict(result: object) -> Json:
    """Return a copy that has only the types that JSON has."""
    copy: Json = json.loads(json.dumps(msgspec.to_builtins(result, enc_hook=float)))
    return copy


class Report(ReportData, frozen=True, dict=True, eq=False):
    """A run's figures, such as `report.metrics.tpot_ms.p50`. `str(report)` is the terminal table, with its warnings."""

    if TYPE_CHECKING:
        _order: Order  # a page reads the rows again

    @classmethod
    def _of(cls, data: ReportData, order: Order, keep: object) -> Self:
        """`keep` is whatever keeps the temporary folders that the rows are in."""
        report = cls(**msgspec.structs.asdict(data))
        vars(report).update(_order=order, _keep=keep)
        return report

    def to_dict(self) -> Json:
        """Return what `tokenlane report --json` prints."""
        return as_dict(self)

    def write_html(self, path: StrPath) -> None:
        """Write one page that works offline and holds no prompt text."""
        from aggregator.render.page import html

        html.write(path, html.report(self, self._order))

    def to_markdown(self) -> str:
        """Return what `tokenlane report --format markdown` prints."""
        from aggregator.render import layout, report_text

        return layout.markdown(report_text.sections(self), self.warnings)

    def to_csv(self) -> str:
        """Return what `tokenlane report --format csv` prints: a row for each group."""
        from aggregator.render import spreadsheet

        return spreadsheet.csv_of(self)

    def _repr_html_(self) -> str:
        from aggregator.render import layout, report_text

        return layout.notebook(report_text.sections(self), self.warnings)

    def __str__(self) -> str:
        from aggregator.render import layout, report_text

        return layout.text(report_text.sections(self), self.warnings)

    def __repr__(self) -> str:
        rate = (
            "no pooled throughput" if self.unpooled else f"{number(self.throughput.output_tokens_per_s)} tokens/s out"
        )
        return (
            f"<Report, {'complete' if self.complete else 'INCOMPLETE'}: {self.requests.ok:,} of "
            f"{self.requests.total:,} requests ok, {rate}, mean TTFT {number(self.metrics.ttft_ms.mean)} ms, "
            f"mean TPOT {number(self.metrics.tpot_ms.mean)} ms, warnings {sorted({it.code for it in self.warnings})}>"
        )
