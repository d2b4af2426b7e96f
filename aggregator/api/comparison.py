"""`compare`, and the `Comparison` that it returns."""

from collections.abc import Iterable
from typing import Unpack

from msgspec.structs import asdict

from aggregator.api.report import Report, as_dict
from aggregator.api.run import Run
from aggregator.comparison.results import ComparisonData
from aggregator.model.options import Options, chosen_options
from shards.options import StrPath
from shards.text import Json


class Comparison(ComparisonData, frozen=True, eq=False):
    """How B differs from A, whose reports are `a` and `b`. `str(comparison)` is the terminal table."""

    a: Report
    b: Report

    def to_dict(self) -> Json:
        """Return what `tokenlane compare --json` prints."""
        return as_dict(self)

    def write_html(self, path: StrPath) -> None:
        """Write one page that works offline and holds no prompt text."""
        from aggregator.render.page import html

        html.write(path, html.comparison([self], [self.a._order, self.b._order]))

    def to_markdown(self) -> str:
        """Return what `tokenlane compare --format markdown` prints."""
        from aggregator.render import comparison_text, layout

        return layout.markdown(comparison_text.sections([self]), comparison_text.warnings([self]))

    def __str__(self) -> str:
        from aggregator.render import comparison_text, layout

        return layout.text(comparison_text.sections([self]), comparison_text.warnings([self]))

    def __repr__(self) -> str:
        worse = [figure for figure, change in self.changes.items() if change.verdict == "worse"]
        return f"<Comparison: passed={self.passed}, complete={self.complete}, worse={worse}>"


def compare(
    a: StrPath | Run | Report,
    b: StrPath | Run | Report,
    *,
    tokenizer: StrPath | None = None,
    fail_on: str | Iterable[str] = (),
    recount: bool = False,
    config: StrPath | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Compare B with the baseline A. Each is a run directory, a file, a `Run` or a `Report`.

        compare("runs/main", "runs/change", fail_on="tpot_ms.p50:5%").passed

    Options are the command line's, as keywords. Raises `SetupError` for an input or a gate that cannot be used.
    """
    from aggregator.api.sides import Sides

    sides = Sides([a, b], chosen_options({**options, "tokenizer": tokenizer}, config), fail_on, recount)
    for sources in sides.sources:
        sources.count()
    return Comparison(**asdict(sides.compare()[0]))
