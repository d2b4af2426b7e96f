"""`compare`, and the `Comparison` that it returns."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from typing import Any

from aggregator import settings
from aggregator.comparison import gates
from aggregator.report.result import Report
from aggregator.run import Run


class Comparison:
    """How B differs from A. `str(comparison)` is the terminal table, with its warnings."""

    def __init__(self, data: dict[str, Any], a: Report, b: Report) -> None:
        self._data, self._reports = data, (a, b)

    @property
    def passed(self) -> bool:
        """False if a gate failed, or could not be judged."""
        return bool(self._data["passed"])

    @property
    def complete(self) -> bool:
        """False if either side's report is incomplete. The warnings say why."""
        return bool(self._data["complete"])

    def to_dict(self) -> dict[str, Any]:
        """Return what `tokenlane compare --json` prints."""
        return copy.deepcopy(self._data)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that works offline and holds no prompt text."""
        from aggregator.page import render

        render.write(path, render.comparison(self._data, *self._reports))

    def __str__(self) -> str:
        from aggregator.comparison import terminal
        from aggregator.report.terminal import as_text

        return "\n".join([as_text(terminal.render(self._data)), *terminal.warning_lines(self._data)])


def compare(
    a: str | os.PathLike[str] | Run | Report,
    b: str | os.PathLike[str] | Run | Report,
    *,
    fail_on: str | Iterable[str] = (),
    recount: bool = False,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Comparison:
    """Compare B with the baseline A. Each is a run directory, a file, a `Run` or a `Report`.

        compare("runs/main", "runs/change", fail_on="tpot_ms.p50:5%").passed

    Options are the command line's, as keywords. Raises `SetupError` for an input or a gate that cannot be used.
    """
    from aggregator.comparison import build, sides

    wanted, chosen = gates.parse(fail_on), settings.chosen(options, config)
    opened = sides.prepare(a, b, chosen, wanted, recount)
    first, second = (sides.counted(*side, chosen, lambda s: s.count()) for side in zip((a, b), opened, strict=True))
    return Comparison(*build.compute(first, second, wanted))
