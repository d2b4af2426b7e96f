"""From stored rows to each request's metrics, under one definition. A report and the live lane both start here."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures import definitions
from aggregator.figures.metrics import METRICS, OF_REQUESTS
from aggregator.model.codes import Code
from aggregator.model.row import Row
from aggregator.store.columns import as_column, between, equals, marked, numbers, shifts

READ = [
    *(name for name in Row.__struct_fields__ if name not in ("tags", "writer", "seq", "response_id")),
    "clock_offset_ns",
]
_AS_STORED = [
    "id",
    "source",
    "model",
    "status",
    "problem",
    "error_code",
    "finish_reason",
    "http_status",
    "chunks",
    "choices",
    "caveats",
    "note",
    "isl_agrees_with",
    "window_ns",
    "isl_source",
    "osl_source",
    "tpot_source",
    "server_isl",
    "server_osl",
]
_ERROR_LENGTH = 200


def evaluate(rows: pa.Table, counts: str, definition: str, more: Sequence[str] = ()) -> pa.Table:
    """`rows` has the columns in READ, and `more` to keep. Times come back on the axis that all writers share."""
    # The audit's counts, before anything replaces them. Some estimates are the client's own count too.
    own = (numbers(rows, "tool_call_tokens") > 0) | marked(rows, Code.TEXT_TOO_LONG)
    own &= equals(rows, "osl_source", "estimate")
    derived = {
        "client_isl": np.where(equals(rows, "isl_source", "client"), numbers(rows, "isl"), np.nan),
        "client_osl": np.where(equals(rows, "osl_source", "client") | own, numbers(rows, "osl"), np.nan),
        "stored_isl": numbers(rows, "isl"),
        "last_ms": between(rows, "start_ns", "last_ns"),
    }
    if counts == "server":
        rows = definitions.server_or_unmarked_counts(rows)
    if rewrite := definitions.named(definition).rewrite:
        rows = rewrite(rows)
    derived |= {name: metric.formula(rows) for name, metric in METRICS.items() if metric.formula}
    shift = shifts(rows)
    return pa.table(
        {
            **{name: rows[name] for name in (*_AS_STORED, *OF_REQUESTS, *more) if name not in derived},
            **{name: as_column(values) for name, values in derived.items()},
            **{name: pc.add(rows[name], shift) for name in ("start_ns", "end_ns")},
            "shift_ns": shift,
            "error": pc.utf8_slice_codeunits(rows["error"], 0, _ERROR_LENGTH),
        }
    )
