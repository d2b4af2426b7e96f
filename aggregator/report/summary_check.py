"""Recompute the summary in a tool's file from its requests, under that tool's definition, and warn where they differ.

A run's summary is on its first row, and the run lasts until the next summary or the end of its file. Rates are not
compared, since each tool has a clock of its own for them.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from aggregator.figures.metrics import tally
from aggregator.figures.words import listed, number
from aggregator.model.codes import Code, Notice
from aggregator.model.options import Settings
from aggregator.readers import tool_summary
from aggregator.readers.tool_summary import FIGURES, ToolSummary
from aggregator.report.row_set import RowSet, read, stored_column
from aggregator.store.columns import equals

_TOLERANCE = 0.01
_ROUNDING = 0.005  # EvalScope keeps two decimals
_RUNS_NAMED = 5


def notices(rows: RowSet) -> Iterator[Notice]:
    """A run is checked whole, if the report has any of its requests and none of its file is missing."""
    if all(member.writer.origin.clock for member in rows.members):  # none is a file
        return
    chosen = rows.row_numbers
    stop = 0
    for member in rows.members:
        stored = stored_column([member], "file_summary")
        start = stop
        stop += len(stored)
        if member.account.waiting or equals(rows.unreadable, "source", member.source).any():
            continue
        firsts = np.flatnonzero(pc.is_valid(stored))
        file = None  # one tool wrote it, so its runs have one definition
        found = []
        for first, end in pairwise([*firsts, len(stored)]):
            if ((chosen >= start + first) & (chosen < start + end)).any():
                summary = tool_summary.decode(stored[first].as_py())
                own: Settings = {"definition": summary.definition, "counts": "client", "warmup": None}
                file = file or read([member], rows.settings | own)
                if differences := ", and ".join(_differences(summary, file.take(np.arange(first, end)))):
                    found.append(f"in run {summary.run}, {differences}" if len(firsts) > 1 else differences)
        if found:
            yield Code.SUMMARY_DIFFERS(
                source=member.source, definition=summary.definition, differences=listed(found, _RUNS_NAMED, "; ")
            )


def _differences(summary: ToolSummary, run: RowSet) -> Iterator[str]:
    for name, theirs in summary.figures.items():
        metric, statistic = name.split(".")
        value = tally(run.table)[statistic] if metric == "requests" else run.summary(metric)[statistic]
        if value is not None and abs(value - theirs) > max(_TOLERANCE * theirs, _ROUNDING):
            stated = int(theirs) if isinstance(value, int) else theirs
            yield f"{FIGURES[name]} is {number(stated)} in the summary but {number(value)} from the requests"
