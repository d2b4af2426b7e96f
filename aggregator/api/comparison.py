"""`compare`, and the `Comparison` that it returns."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Unpack

from aggregator.api.report import Report
from aggregator.api.run import Run
from aggregator.model.options import Options, chosen_options
from shards.options import StrPath

if TYPE_CHECKING:
    from aggregator.api.figures import Change, Failures, Gate, Notice


class Comparison:
    """How B differs from A, whose reports are `a` and `b`. `str(comparison)` is the terminal table."""

    passed: bool
    """False if a gate failed, or could not be judged."""
    complete: bool
    """False if either side's report is incomplete. The warnings say why."""
    changes: dict[str, Change]
    failures: Failures
    gates: list[Gate]
    warnings: list[Notice]

    def __init__(self, data: dict[str, Any], a: Report, b: Report) -> None:
        from aggregator.api import figures

        self._data = data
        self.a = a
        self.b = b
        vars(self).update(figures.attributes(Comparison, data))

    def to_dict(self) -> dict[str, Any]:
        """Return what `tokenlane compare --json` prints."""
        return copy.deepcopy(self._data)

    def write_html(self, path: StrPath) -> None:
        """Write one page that works offline and holds no prompt text."""
        from aggregator.render.page import html

        html.write(path, html.comparison(self._data, self.a._built, self.b._built))

    def __str__(self) -> str:
        from aggregator.render import comparison_text as text
        from aggregator.render.terminal import as_text

        return "\n".join([as_text(text.render(self._data)), *text.warning_lines(self._data)])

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

    sides = Sides(a, b, chosen_options({**options, "tokenizer": tokenizer}, config), fail_on, recount)
    sides.count(lambda sources: sources.count())
    return Comparison(*sides.compare())
