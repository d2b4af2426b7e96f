"""Requests and time: record a load test, count its tokens, and report on it.

`Aggregator` records; `open_run` reads a stored run or a file; `compare` sets two side by side.
Importing this loads no heavy library.
"""

from aggregator.aggregator import Aggregator
from aggregator.comparison.result import Comparison, compare
from aggregator.recorder import Request
from aggregator.report.result import Report
from aggregator.row import Row
from aggregator.run import Run, open_run
from shards.errors import SetupError

__all__ = ["Aggregator", "Comparison", "Report", "Request", "Row", "Run", "SetupError", "compare", "open_run"]
