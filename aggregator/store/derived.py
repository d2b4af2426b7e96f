"""The columns of `requests` that depend on other rows, and so are worked out for each query that uses them."""

import numpy as np
import pyarrow as pa

from aggregator.store import reuse
from aggregator.store.columns import WALL_NS, coded, equals, ordinals, shifts, timed, whole

NAMES = ("attempt", "in_flight", "reusable_tokens", "reuses")
NEEDS = ["id", "status", "writer", "seq", "source", "start_ns", "end_ns", "e2e_ms", "clock_offset_ns"]


def _in_flight(rows: pa.Table) -> pa.Array:
    """Count the requests that were open as each one started, itself among them.

    An input whose times are not on the wall clock shares no time with another.
    """
    start, end = (whole(rows, name) + shifts(rows) for name in ("start_ns", "end_ns"))
    placed = timed(rows)
    found = np.zeros(len(rows), np.int64)
    clocks = np.where(start < WALL_NS, coded(rows["source"]), 0)
    for clock in np.unique(clocks):
        own = placed & (clocks == clock)
        begun, ended = (np.sort(times[own]).searchsorted(start[own], "right") for times in (start, end))
        found[own] = begun - ended + (end[own] <= start[own])
    return pa.array(found, mask=~placed)


def columns(rows: pa.Table, read: reuse.Read) -> dict[str, pa.Array]:
    """An id belongs to its writer, since each process of a runner may number its requests from 1."""
    keys = (coded(rows["writer"]) << 32 | coded(rows["id"])) * ~equals(rows, "status", "unreadable")
    found = reuse.find(read)
    return {
        "attempt": pa.array(ordinals(keys, whole(rows, "start_ns"))),
        "in_flight": _in_flight(rows),
        "reusable_tokens": pa.array(found.tokens, pa.int64(), found.tokens < 0),
        "reuses": rows["id"].take(pa.array(found.giver, mask=found.giver < 0)),
    }
