"""Exact token counts, TPOT and throughput for LLM load tests.

`Aggregator` records a test, and `instrument` feeds it from an HTTP client. `open_run` reads a stored run or a load
tester's file, and `compare` sets two side by side. `TokenCounter` counts texts and chats.
"""

from aggregator import Aggregator, Comparison, Report, Request, Row, Run, compare, open_run
from aggregator.integrations import instrument, label
from aggregator.model.options import Options
from shards import Control, Noted, SetupError, TokenCounter, TokenError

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
