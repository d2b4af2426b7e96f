"""The rows of several parts as one table: each writer once, and all on one time axis."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.store.columns import Ints, replaced, whole
from aggregator.store.ledger import Account, Ledger, Part
from aggregator.store.rows import Span, gaps
from aggregator.store.writers import Writer

Origins = dict[str, tuple[str, str | None]]  # each writer's source and session
AS_UNFINISHED = {"status": "unfinished", "error": None, "error_code": None}


class Member(msgspec.Struct):
    """One writer of the union."""

    account: Account
    part: Part
    source: str
    offset_ns: int = 0  # puts its monotonic times on the union's axis
    cut_short: Ints | None = None  # the `seq` of requests that are stored as failed, and read as unfinished

    @property
    def writer(self) -> Writer:
        return self.account.writer

    def tables(self, columns: list[str], spans: list[Span] | None = None) -> Iterator[pa.Table]:
        """`columns` may name `source` and `clock_offset_ns`, which are not stored."""
        added = {"source": self.source, "clock_offset_ns": self.offset_ns}
        stored = set(columns).difference(added)
        if self.cut_short is not None:
            stored.add("seq")
        for table in self.account.rows.tables(spans or self.account.covered, list(stored)):
            if self.cut_short is not None:
                is_cut = np.isin(whole(table, "seq"), self.cut_short)
                names = stored.intersection(AS_UNFINISHED)
                table = replaced(table, {name: pc.if_else(is_cut, AS_UNFINISHED[name], table[name]) for name in names})
            for name in added.keys() & columns:
                table = table.append_column(name, pa.repeat(added[name], len(table)))
            yield table.select(columns)


def members(ledgers: list[Ledger]) -> list[Member]:
    """Of a writer that several parts hold, take the copy that has got furthest."""
    found: dict[str, Member] = {}
    for ledger in ledgers:
        for name, account in ledger.accounts.items():
            member = Member(
                account, ledger.part, ledger.part.source or account.writer.origin.source or ledger.part.run.name
            )
            found[name] = max(found.get(name, member), member, key=_progress)
    # Writers of one clock take one anchor, so that a step of the wall clock does not part them.
    offsets: dict[str | None, int] = {}
    for member in found.values():
        origin = member.writer.origin
        if origin.wall_offset_ns is not None:
            offsets[origin.clock] = min(origin.wall_offset_ns, offsets.get(origin.clock, origin.wall_offset_ns))
    likeliest = min(offsets.values(), default=0)  # for a writer whose own is lost
    for member in found.values():
        writer = member.writer
        is_lost = writer.fault and not writer.origin.source
        member.offset_ns = offsets.get(writer.origin.clock, likeliest if is_lost else 0)
    return list(found.values())


def origins(members: list[Member]) -> Origins:
    return {it.writer.name: (it.source, it.writer.origin.session) for it in members}


def _progress(member: Member) -> tuple[int, int, bool]:
    return member.writer.written, member.account.counted, member.writer.state == "closed"


class Tail:
    """Yields each row of a growing run once."""

    def __init__(self, columns: list[str]) -> None:
        self._columns = columns
        self._seen: dict[str, list[Span]] = defaultdict(list)

    def new(self, members: Iterable[Member]) -> Iterator[pa.Table]:
        for member in members:
            seen = self._seen[member.writer.name]
            # A file at a time, so that a failure to read one repeats no other.
            for span in member.account.spans:
                if fresh := gaps([span], seen):
                    tables = list(member.tables(self._columns, fresh))
                    seen[:] = gaps(sorted(seen + fresh), [])
                    yield from tables
