"""A request that its client gave up on is stored as failed. If its test ended then, it is read as unfinished."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures.formulas import first_of
from aggregator.figures.metrics import hung
from aggregator.figures.separation import Tests, with_load_tags
from aggregator.model.codes import Code
from aggregator.store import union
from aggregator.store.columns import Mask, between, equals, is_ok, numbers, replaced, shifts, whole
from aggregator.store.ledger import Ledger, Part
from aggregator.store.union import Member, Origins

_NEEDS = ["writer", "seq", "status", "error_code", "start_ns", "last_ns", "end_ns", "e2e_ms", "clock_offset_ns", "tags"]
# A runner that stops takes a while to cancel all its requests, and may begin a few more meanwhile.
_STOPPING_NS = 10**9
_BEGUN_NS = 10**8


def _cut_short(rows: pa.Table, origins: Origins) -> Mask:
    """Mark the requests that the end of a test cut short."""
    shift = shifts(rows)
    times = {name: pc.add(rows[name], shift) for name in ("start_ns", "end_ns")}
    tests = Tests.of(with_load_tags(replaced(rows, times), rows["tags"]), origins)
    gave_up = equals(rows, "error_code", Code.CLIENT_GAVE_UP)
    start = tests.requests.start
    end = tests.requests.end
    ran = ~(gave_up | equals(rows, "status", "unfinished")) | (end - start > _BEGUN_NS)
    e2e_ms = numbers(rows, "e2e_ms")
    silent_ms = first_of(between(rows, "last_ns", "end_ns"), e2e_ms)
    ok = is_ok(rows)
    found = np.zeros(len(rows), bool)
    for at in tests.each(np.flatnonzero(tests.requests.placed)):
        if gave_up[at].any():
            # The test did not go on after these requests.
            last = at[end[at] >= end[at].max() - _STOPPING_NS]
            if ran[at].any():
                last = last[end[last] > start[at[ran[at]]].max()]
            # A long silence may be a timeout with nothing left to send. But a timeout ends requests as they began.
            were_stopped = len(last) > 0 and np.ptp(start[last]) > 2 * _STOPPING_NS
            found[last] = were_stopped | ~hung(silent_ms[last], e2e_ms[at[ok[at]]])
    found &= gave_up
    return found


def open_members(parts: list[Part]) -> list[Member]:
    """Return the writers of some runs as they are now, each knowing which of its requests to read as unfinished."""
    ledgers = [Ledger(part) for part in parts]
    for ledger in ledgers:
        ledger.refresh()
    members = union.members(ledgers)
    if any(
        equals(table, "error_code", Code.CLIENT_GAVE_UP).any() for it in members for table in it.tables(["error_code"])
    ):
        rows = pa.concat_tables(table for it in members for table in it.tables(_NEEDS))
        rows = rows.filter(_cut_short(rows, union.origins(members)))
        for member in members:
            own = equals(rows, "writer", member.writer.name)
            member.cut_short = whole(rows, "seq")[own] if own.any() else None
    return members
