"""Exact token counts, TPOT and throughput for LLM load tests.

`Aggregator` records a test, and `instrument` feeds it from an HTTP client. `open_run` reads a stored run or a load
tester's file, and `compare` sets two side by side. `TokenCounter` counts texts and chats.
"""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aggregator.api.aggregator import Aggregator
    from aggregator.api.comparison import Comparison, compare
    from aggregator.api.report import Report
    from aggregator.api.run import Run, open_run
    from aggregator.integrations.clients import instrument
    from aggregator.integrations.watch import label
    from aggregator.live.request import Request
    from aggregator.model.options import Options
    from aggregator.model.row import Row
    from shards.counter import TokenCounter
    from shards.errors import SetupError, TokenError
    from shards.inputs import Control, Noted

__all__ = [
    "Aggregator",
    "Comparison",
    "Control",
    "Noted",
    "Options",
    "Report",
    "Request",
    "Row",
    "Run",
    "SetupError",
    "TokenCounter",
    "TokenError",
    "compare",
    "instrument",
    "label",
    "open_run",
]

# Each name loads on first use, so that a program which only counts pays for nothing else.
_HOMES = {
    "Aggregator": "aggregator.api.aggregator",
    "Comparison": "aggregator.api.comparison",
    "Control": "shards.inputs",
    "Noted": "shards.inputs",
    "Options": "aggregator.model.options",
    "Report": "aggregator.api.report",
    "Request": "aggregator.live.request",
    "Row": "aggregator.model.row",
    "Run": "aggregator.api.run",
    "SetupError": "shards.errors",
    "TokenCounter": "shards.counter",
    "TokenError": "shards.errors",
    "compare": "aggregator.api.comparison",
    "instrument": "aggregator.integrations.clients",
    "label": "aggregator.integrations.watch",
    "open_run": "aggregator.api.run",
}


def _check_packages() -> None:
    """Tokenlane's other two packages have common names, and a script's own folder is searched first."""
    for name in ("aggregator", "shards"):
        spec = importlib.util.find_spec(name)
        if not spec:
            continue
        found = next(iter(spec.submodule_search_locations or ()), spec.origin or name)
        ours = os.path.join(os.path.dirname(os.path.dirname(__file__)), name)
        if os.path.realpath(found) != os.path.realpath(ours):
            raise ImportError(f"{found} hides Tokenlane's own package {name}; rename it")


_check_packages()

if not TYPE_CHECKING:  # or a checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
