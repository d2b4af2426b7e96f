"""`Report`: what a drain returns."""

from __future__ import annotations

import copy
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aggregator.report.build import Order
    from aggregator.store.union import Member


class Report:
    """A run's figures. `str(report)` is the terminal table, with its warnings."""

    def __init__(self, data: dict[str, Any], order: Order, keep: object, members: list[Member] | None = None) -> None:
        """`members` pins the rows that `data` came from, since a run may grow."""
        self._data, self._order, self._keep, self._members = data, order, keep, members

    @property
    def complete(self) -> bool:
        """False if any request is missing or lacks a count. The warnings say which."""
        return bool(self._data["complete"])

    def to_dict(self) -> dict[str, Any]:
        """Return what `tokenlane report --json` prints."""
        return copy.deepcopy(self._data)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that works offline and holds no prompt text."""
        from aggregator.render.page import html

        html.write(path, html.report(self))

    def __str__(self) -> str:
        from aggregator.render import terminal

        return "\n".join([terminal.as_text(terminal.render(self._data)), *terminal.warning_lines(self._data)])
