"""Requests and time: record a load test, count its tokens, and report on it.

Programs import these names from `tokenlane`. Each loads on first use, and loads no heavy library until it is called.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aggregator.api.aggregator import Aggregator
    from aggregator.api.comparison import Comparison, compare
    from aggregator.api.report import Report
    from aggregator.api.run import Run, open_run
    from aggregator.live.request import Request
    from aggregator.model.row import Row
    from shards.errors import SetupError

__all__ = ["Aggregator", "Comparison", "Report", "Request", "Row", "Run", "SetupError", "compare", "open_run"]

_HOMES = {
    "aggregator.api.aggregator": ("Aggregator",),
    "aggregator.api.comparison": ("Comparison", "compare"),
    "aggregator.live.request": ("Request",),
    "aggregator.api.report": ("Report",),
    "aggregator.model.row": ("Row",),
    "aggregator.api.run": ("Run", "open_run"),
    "shards.errors": ("SetupError",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
