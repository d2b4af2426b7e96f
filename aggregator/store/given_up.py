"""A request that its client gave up on is stored as failed. If its test ended then, it is read as unfinished."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.model.columns import Ints, Mask, between, equals, numbers, shifts, whole
from aggregator.model.formulas import first_of
from aggregator.model.metrics import hung
from aggregator.model.row import GAVE_UP
from aggregator.model.separation import Origins, Tests, Traffic, load_tags

CHANGED = {"status": "unfinished", "error": None, "error_code": None}
_NEEDS = ["writer", "seq", "status", "error_code", "start_ns", "last_ns", "end_ns", "e2e_ms", "clock_offset_ns", "tags"]
# A runner that stops takes a while to cancel all its requests, and may begin a few more meanwhile.
_STOPPING_NS, _BEGUN_NS = 10**9, 10**8


def _at_the_end(requests: Traffic, at: Ints, is_cut: Mask) -> Ints:
    """Return the requests of one test after which it did not go on."""
    start, end = requests.start[at], requests.end[at]
    ran = ~is_cut[at] | (end - start > _BEGUN_NS)
    is_followed = end <= start[ran].max() if ran.any() else np.zeros(len(at), bool)
    found: Ints = at[~is_followed & (end >= end.max() - _STOPPING_NS)]
    return found


def cut_short(tables: Callable[[list[str]], Iterable[pa.Table]], origins: Origins) -> dict[str, Ints]:
    """Return the `seq` of each writer's requests that the end of a test cut short. `tables` reads columns."""
    if not any(equals(table, "error_code", GAVE_UP).any() for table in tables(["error_code"])):
        return {}
    rows = pa.concat_tables(tables(_NEEDS))
    shift = shifts(rows)
    times = {name: pc.add(rows[name], shift) for name in ("start_ns", "end_ns")}
    tags = load_tags(rows["tags"])
    requests = Traffic.of(pa.table(times | {name: rows[name] for name in ("e2e_ms", "writer")}), origins, tags)
    gave_up = equals(rows, "error_code", GAVE_UP)
    is_cut = gave_up | equals(rows, "status", "unfinished")
    e2e_ms = numbers(rows, "e2e_ms")
    silent_ms = first_of(between(rows, "last_ns", "end_ns"), e2e_ms)
    ok, found = equals(rows, "status", "ok"), np.zeros(len(rows), bool)
    for at in Tests.of(requests).each(np.flatnonzero(requests.placed)):
        if gave_up[at].any():
            last = _at_the_end(requests, at, is_cut)
            found[last] = ~hung(silent_ms[last], e2e_ms[at[ok[at]]])  # or it timed out, with nothing left to send
    found &= gave_up
    writers = pc.unique(rows["writer"].filter(found)).to_pylist()
    return {writer: whole(rows, "seq")[found & equals(rows, "writer", writer)] for writer in writers}


def as_unfinished(table: pa.Table, seqs: Ints) -> pa.Table:
    """`table` has `seq`, and is of one writer."""
    mask = np.isin(whole(table, "seq"), seqs)
    for name, value in CHANGED.items():
        if name in table.column_names and mask.any():
            column = pc.if_else(mask, pa.scalar(value, pa.string()), table[name])
            table = table.set_column(table.schema.get_field_index(name), table.field(name), column)
    return table
