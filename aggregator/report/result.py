"""`Report`: what a drain returns."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aggregator.report.build import Order


class Report:
    """A run's figures. `str(report)` is the terminal table, with its warnings."""

    def __init__(self, data: dict[str, Any], order: Order, keep: object) -> None:
        self._data, self._order, self._keep = data, order, keep

    @property
    def complete(self) -> bool:
        """False if any request is missing or lacks a count. The warnings say which."""
        return bool(self._data["complete"])

    def to_dict(self) -> dict[str, Any]:
        """Return what `tokenlane report --json` prints."""
        return copy.deepcopy(self._data)

    def __str__(self) -> str:
        from aggregator.report import terminal

        return "\n".join([terminal.as_text(terminal.render(self._data)), *terminal.warning_lines(self._data)])
