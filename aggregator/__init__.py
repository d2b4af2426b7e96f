"""Requests and time: record a load test, count its tokens, and report on it.

`Aggregator` records; `open_run` reads a stored run or a file; `compare` sets two side by side.
Each name loads on first use, and none loads a heavy library until it is called.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aggregator.aggregator import Aggregator
    from aggregator.comparison.result import Comparison, compare
    from aggregator.recorder import Request
    from aggregator.report.result import Report
    from aggregator.row import Row
    from aggregator.run import Run, open_run
    from shards.errors import SetupError

__all__ = ["Aggregator", "Comparison", "Report", "Request", "Row", "Run", "SetupError", "compare", "open_run"]

_HOMES = {
    "aggregator.aggregator": ("Aggregator",),
    "aggregator.comparison.result": ("Comparison", "compare"),
    "aggregator.recorder": ("Request",),
    "aggregator.report.result": ("Report",),
    "aggregator.row": ("Row",),
    "aggregator.run": ("Run", "open_run"),
    "shards.errors": ("SetupError",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
