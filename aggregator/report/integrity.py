"""What a report lacks: requests that were never recorded, wait to be counted, or could not be counted."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures.words import listed, some
from aggregator.model.codes import Code, Notice
from aggregator.report import separate
from aggregator.report.results import AllRequests, Requests
from aggregator.report.row_set import RowSet
from aggregator.store.columns import WALL_NS, present
from aggregator.store.union import Member

_LISTED = 50
_EXAMPLES = 10
_ALL = "list them all with: tokenlane query RUN 'from problems'"


class Own(msgspec.Struct, frozen=True):
    """What a runner that reports on itself knows better than the disk does. Any other report has the defaults."""

    writer: str | None = None
    open: int = 0
    dropped: int = 0
    queued: int = 0
    written: int = 0


def all_requests(counted: Requests, rows: RowSet, own: Own) -> AllRequests:
    """Add the requests that have no row. Those that wait have the status that the recorder saw."""
    members = rows.members
    units = [unit for member in members for unit in member.account.pending]
    pending = sum(member.account.waiting for member in members) + own.queued
    failed = min(pending, sum(unit.failed for unit in units))  # a unit may be counted in part
    unfinished = min(pending - failed, sum(unit.unfinished for unit in units))
    ok = pending - failed - unfinished
    return AllRequests(
        total=counted.total + pending,
        ok=counted.ok + ok,
        failed=counted.failed + failed,
        unfinished=counted.unfinished + unfinished,
        uncounted=counted.uncounted + ok,
        pending=pending,
        dropped=sum(it.writer.dropped for it in members if it.writer.name != own.writer) + own.dropped,
        lost=sum(_lost(member, own) for member in members),
        unreadable=len(rows.unreadable),
        filtered=rows.filtered,
        warmup=rows.warmup,
    )


def _lost(member: Member, own: Own) -> int:
    account = member.account
    if account.writer.name == own.writer and account.writer.fault:
        return max(account.lost, own.written - account.counted - account.waiting)
    return account.lost


def backlog_notice(members: list[Member], queued: int = 0, trouble: str | None = None) -> Notice | None:
    pending = sum(member.account.waiting for member in members) + queued
    cause = f", since rows cannot be stored ({trouble})" if trouble else ""
    return Code.BACKLOG(requests=some(pending), cause=cause) if pending else None


def of_writers(members: list[Member], own: Own, trouble: str | None, dropped: int) -> Iterator[Notice]:
    if backlog := backlog_notice(members, own.queued, trouble):
        yield backlog
    if dropped:
        yield Code.DROPPED(requests=some(dropped))
    if own.open:
        yield Code.OPEN_REQUESTS(requests=some(own.open))
    # A run's idle writer is no input.
    filled = {member.source for member in members if _has_records(member, own)}
    empty = sorted({member.source for member in members} - filled)
    if filled and empty:
        names = listed(empty, _LISTED)
        yield Code.NO_REQUESTS(why=f"there are no requests in {names}; check that the test ran, or leave it out")
    for member in members:
        writer = member.writer
        lost = _lost(member, own)
        who = f"writer {writer.name[:8]} of {member.source}"
        who += f" (pid {writer.origin.pid} on {writer.origin.host})" if writer.origin.pid else ""
        if writer.origin.failure:
            yield Code.COMMAND_FAILED(what=writer.origin.failure)
        if writer.fault:
            yield Code.WRITER_DAMAGED(writer=who, fault=writer.fault)
        elif writer.state == "gone":
            yield Code.WRITER_DIED(writer=who)
        elif writer.state == "open" and writer.name != own.writer:
            yield Code.WRITER_OPEN(writer=who)
        if (writer.torn and writer.state != "closed") or lost:
            yield Code.TORN_RECORD(writer=who, records=some(lost, "record") if lost else "its last record")


def _has_records(member: Member, own: Own) -> bool:
    account = member.account
    is_queued = own.queued and member.writer.name == own.writer
    return bool(account.counted or account.waiting or account.lost or is_queued)


def of_rows(rows: RowSet) -> Iterator[Notice]:
    for row in rows.unreadable.slice(0, _LISTED).to_pylist():
        yield Code.UNREADABLE(what=row["source"], why=row["problem"])
    if more := rows.unreadable[_LISTED:]:
        yield Code.UNREADABLE(what=f"{some(len(more), 'more record')} cannot be read", why=_ALL)
    table = rows.table.select(["id", "problem", "note"]).filter(rows.ok & present(rows.table, "problem"))
    causes = pc.unique(table["problem"])
    for cause in causes[:_LISTED].to_pylist():
        own = table.filter(pc.equal(table["problem"], cause))
        why = "; ".join([cause, *own["note"].drop_null()[:1].to_pylist()])
        yield Code.UNCOUNTED(what=f"{some(len(own))} ({examples(own['id'])})", why=why)
    if more := causes[_LISTED:]:
        yield Code.UNCOUNTED(what=f"requests lack a figure for {some(len(more), 'more reason')}", why=_ALL)


def examples(ids: pa.ChunkedArray) -> str:
    return listed(ids[: _EXAMPLES + 1].to_pylist(), _EXAMPLES)


def of_clocks(rows: RowSet) -> Iterator[Notice]:
    clocks = defaultdict(set)
    for member in rows.members:
        clocks[member.writer.origin.clock].add(member.source)
    files = clocks.pop(None, set())
    if len(clocks) > 1:
        yield Code.CLOCK_SKEW(clocks=len(clocks))
    if files and "source" not in rows.settings["by"] and pc.count_distinct(rows.table["source"]).as_py() > 1:
        early = rows.table["source"].filter(pc.less(rows.table["start_ns"], WALL_NS))
        loose = sorted(files.intersection(pc.unique(early).to_pylist()))
        if loose and not separate.is_sweep_of_inputs(rows):
            yield Code.NO_CLOCK_ANCHOR(sources=", ".join(loose))
