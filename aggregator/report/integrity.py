"""What a report lacks: requests that were never recorded, wait to be counted, or could not be counted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.model.columns import equals
from aggregator.report.frame import Frame
from aggregator.store.union import WALL_NS, Member

_LISTED = 50
_EXAMPLES = 10
_ALL = "list them all with: tokenlane query RUN 'from problems'"


class Notice(msgspec.Struct):
    code: str
    message: str
    incomplete: bool = False


class Own(msgspec.Struct):
    """What a runner that reports on itself knows better than the disk does."""

    writer: str
    open: int
    dropped: int
    queued: int


def some(count: int, noun: str = "request") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tallies(members: list[Member], own: Own | None) -> dict[str, int]:
    """Count the requests that have no row. Those that wait have the status that the recorder saw."""
    units = [unit for member in members for unit in member.account.pending]
    pending = sum(unit.count for unit in units) + (own.queued if own else 0)
    failed, unfinished = sum(unit.failed for unit in units), sum(unit.unfinished for unit in units)
    ok = pending - failed - unfinished
    dropped = own.dropped if own else sum(member.account.writer.dropped for member in members)
    return {
        "total": pending,
        "ok": ok,
        "failed": failed,
        "unfinished": unfinished,
        "uncounted": ok,
        "pending": pending,
        "dropped": dropped,
        "lost": sum(member.account.lost for member in members),
    }


def backlog_notice(members: list[Member], queued: int = 0, trouble: str | None = None) -> Notice | None:
    if not (pending := sum(member.account.waiting for member in members) + queued):
        return None
    cause = f", since rows cannot be stored ({trouble})" if trouble else ""
    return Notice("backlog", f"{some(pending)} not counted yet{cause}; finish with: tokenlane drain RUN", True)


def of_writers(members: list[Member], own: Own | None, trouble: str | None) -> Iterator[Notice]:
    if backlog := backlog_notice(members, own.queued if own else 0, trouble):
        yield backlog
    if dropped := tallies(members, own)["dropped"]:
        advice = "give the run a larger or faster disk"
        yield Notice("dropped", f"{some(dropped)} dropped: the disk was full or too slow; {advice}", True)
    if own and own.open:
        yield Notice("open_requests", f"{some(own.open)} still open, and left out of this report")
    for member in members:
        writer, lost = member.account.writer, member.account.lost
        who = f"writer {writer.name[:8]} of {member.source}"
        who += f" (pid {writer.origin.pid} on {writer.origin.host})" if writer.origin.pid else ""
        if writer.state == "gone":
            loss = "its open requests, and any that ended in its last second, are missing"
            yield Notice("writer_died", f"{who} is gone and left no close marker: {loss}", True)
        elif writer.state == "open" and not own:
            yield Notice("writer_open", f"{who} is still running; wait for it with: tokenlane drain RUN --follow", True)
        if writer.torn or lost:
            skipped = some(lost, "record") if lost else "its last, torn record"
            yield Notice("torn_record", f"{who} has a torn or damaged journal: {skipped} skipped", True)


def of_rows(frame: Frame) -> Iterator[Notice]:
    for row in frame.unreadable.slice(0, _LISTED).to_pylist():
        yield Notice("unreadable", f"{row['source']}: {row['problem']}", True)
    if (more := len(frame.unreadable) - _LISTED) > 0:
        yield Notice("unreadable", f"{some(more, 'more record')} cannot be read; {_ALL}", True)
    table = frame.table.select(["id", "problem"]).filter(equals(frame.table, "status", "ok"))
    table = table.filter(pc.is_valid(table["problem"]))
    causes = pc.value_counts(table["problem"])
    for cause in causes[:_LISTED].to_pylist():
        ids = examples(table["id"].filter(pc.equal(table["problem"], cause["values"])))
        yield Notice("uncounted", f"{some(cause['counts'])} ({ids}): {cause['values']}", True)
    if (more := len(causes) - _LISTED) > 0:
        yield Notice("uncounted", f"requests lack a figure for {some(more, 'more reason')}; {_ALL}", True)


def examples(ids: pa.ChunkedArray) -> str:
    return ", ".join(ids[:_EXAMPLES].to_pylist()) + (", …" if len(ids) > _EXAMPLES else "")


def of_clocks(frame: Frame) -> Iterator[Notice]:
    members = frame.members
    clocks = defaultdict(set)
    for member in members:
        clocks[member.account.writer.origin.clock].add(member.source)
    files = clocks.pop(None, set())
    if len(clocks) > 1:
        skew = "any skew between their wall clocks shifts the window and the throughput, but no latency"
        yield Notice("clock_skew", f"the writers are on {len(clocks)} machines or boots: {skew}")
    if files and len(members) > 1 and "source" not in frame.settings.by:
        early = frame.table["source"].filter(pc.less(frame.table["start_ns"], WALL_NS))
        if loose := sorted(files.intersection(pc.unique(early).to_pylist())):
            advice = "throughput over several inputs holds only if they share a clock; else use --by source"
            yield Notice("no_clock_anchor", f"times in {', '.join(loose)} have no wall-clock anchor: {advice}")
