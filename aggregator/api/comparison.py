"""`compare`, and the `Comparison` that it returns."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from typing import Any

from aggregator.api.report import Report
from aggregator.api.run import Run
from aggregator.comparison import gates
from aggregator.model import options as settings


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
        from aggregator.render.page import html

        html.write(path, html.comparison(self._data, *self._reports))

    def __str__(self) -> str:
        from aggregator.render import comparison_text
        from aggregator.render.terminal import as_text

        return "\n".join([as_text(comparison_text.render(self._data)), *comparison_text.warning_lines(self._data)])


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
    from aggregator.api import sides
    from aggregator.comparison import build

    wanted, chosen = gates.parse(fail_on), settings.chosen(options, config)
    opened = sides.prepare(a, b, chosen, wanted, recount)
    first, second = (sides.counted(*side, chosen, lambda s: s.count()) for side in zip((a, b), opened, strict=True))
    return Comparison(*build.compute(first, second, wanted))
