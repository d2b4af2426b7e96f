"""What a report keeps of each row, and what it derives."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aggregator.store.union import WALL_NS

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_AS_STORED = [
    *("id", "source", "status", "problem", "finish_reason", "http_status", "chunks", "choices", "caveats"),
    *("isl_source", "osl_source", "tpot_source"),
    *("isl", "osl", "ttft_ms", "tpot_ms", "e2e_ms", "first_answer_ms"),
    *("reasoning_tokens", "tool_call_tokens", "cached_tokens", "server_isl", "server_osl"),
]
READ = [
    *_AS_STORED,
    *("error", "max_tokens", "server_reasoning_tokens", "backend"),
    *("scheduled_ns", "start_ns", "last_ns", "end_ns", "window_ns", "clock_offset_ns"),
]
_ERROR_LENGTH = 200
# Harmony, the longest, puts ten tokens around a reply's reasoning; Qwen puts four.
REASONING_MARKERS = 12


def numbers(table: pa.Table, name: str) -> Floats:
    """Return a column with NaN for null. Not for times, which need all 64 bits."""
    values: Floats = table[name].to_numpy().astype(np.float64, copy=False)
    return values


def whole(table: pa.Table, name: str) -> Ints:
    """Return a column of integers with 0 for null."""
    column = table[name]
    values: Ints = (pc.fill_null(column, 0) if column.null_count else column).to_numpy()
    return values


def equals(table: pa.Table, name: str, *texts: str) -> Mask:
    mask: Mask = pc.is_in(table[name], pa.array(texts, pa.string(), from_pandas=False)).to_numpy()
    return mask


def present(table: pa.Table, name: str) -> Mask:
    mask: Mask = pc.is_valid(table[name]).to_numpy()
    return mask


def timed(table: pa.Table) -> Mask:
    """Mark the requests that have a place in time."""
    return present(table, "start_ns") & present(table, "end_ns") & present(table, "e2e_ms")


def shift(table: pa.Table) -> Ints:
    """Return what puts each row's times on the union's axis. A runner that passes wall-clock times needs nothing."""
    return np.where(whole(table, "start_ns") < WALL_NS, whole(table, "clock_offset_ns"), 0)


def client_isl(table: pa.Table) -> Floats:
    return np.where(equals(table, "isl_source", "client"), numbers(table, "isl"), np.nan)


def client_osl(table: pa.Table) -> Floats:
    """A count with tool calls is marked as an estimate, but is still the client's own."""
    called = equals(table, "osl_source", "estimate") & (numbers(table, "tool_call_tokens") > 0)
    return np.where(equals(table, "osl_source", "client") | called, numbers(table, "osl"), np.nan)


def hidden_reasoning(table: pa.Table) -> Floats:
    """Return the reasoning that the server counted and did not send, or sent only a summary of."""
    counted, seen = numbers(table, "server_reasoning_tokens"), whole(table, "reasoning_tokens")
    all_sent = (seen > 0) & (counted - seen <= REASONING_MARKERS + 0.1 * counted)
    return np.where(all_sent, 0, counted - seen)


def with_client_counts(rows: pa.Table) -> pa.Table:
    """Set the audit's counts aside, before a definition replaces them."""
    return rows.append_column("client_isl", [client_isl(rows)]).append_column("client_osl", [client_osl(rows)])


def kept(rows: pa.Table, whole_runs: bool) -> pa.Table:
    """A file's own duration is of a whole run: nothing says how much of it is left after a warm-up cut."""
    shifts, pace = shift(rows), numbers(rows, "tpot_ms")

    def since(later: str, earlier: str) -> Floats:
        return np.where(
            present(rows, later) & present(rows, earlier), whole(rows, later) - whole(rows, earlier), np.nan
        )

    # A request that went early was not held up.
    delay = np.maximum(since("start_ns", "scheduled_ns") / 1e6, 0)
    derived = {
        "last_ms": since("last_ns", "start_ns") / 1e6,
        "tokens_per_s_per_user": 1000 / np.where(pace > 0, pace, np.nan),
        "hidden_reasoning_tokens": hidden_reasoning(rows),
        "requested_osl": numbers(rows, "max_tokens") * np.maximum(whole(rows, "choices"), 1),
        "send_delay_ms": delay,
        "scheduled_ttft_ms": delay + numbers(rows, "ttft_ms"),
        "scheduled_e2e_ms": delay + numbers(rows, "e2e_ms"),
    }
    return pa.table(
        {
            **{name: rows[name] for name in ("n", *_AS_STORED, "client_isl", "client_osl")},
            **{name: pc.add(rows[name], shifts) for name in ("start_ns", "end_ns")},
            **{name: pa.array(values, mask=np.isnan(values)) for name, values in derived.items()},
            "shift_ns": shifts,
            "window_ns": rows["window_ns"] if whole_runs else pa.nulls(len(rows), pa.int64()),
            "error": pc.utf8_slice_codeunits(rows["error"], 0, _ERROR_LENGTH),
        }
    )
