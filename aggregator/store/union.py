"""The rows of several parts as one table: each writer once, and all on one time axis."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.store.columns import Ints, replaced, whole
from aggregator.store.ledger import Account, Ledger, Part
from aggregator.store.roster import Origin
from aggregator.store.rows import Span, cut_at, gaps
from aggregator.store.writers import Writer

Origins = dict[str, tuple[str, str | None]]  # each writer's source and session
AS_UNFINISHED = {"status": "unfinished", "error": None, "error_code": None}


def _as_unfinished(table: pa.Table, seqs: Ints) -> pa.Table:
    """`table` has `seq`, and is of one writer."""
    mask = np.isin(whole(table, "seq"), seqs)
    names = AS_UNFINISHED.keys() & table.column_names
    return replaced(table, {name: pc.if_else(mask, AS_UNFINISHED[name], table[name]) for name in names})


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
        stored = [name for name in columns if name not in added]
        read = stored if self.cut_short is None or "seq" in stored else [*stored, "seq"]
        for table in self.account.rows.tables(gaps(self.account.spans, []) if spans is None else spans, read):
            if self.cut_short is not None:
                table = _as_unfinished(table, self.cut_short).select(stored)
            for name in columns:
                if name in added:
                    table = table.append_column(name, pa.repeat(added[name], len(table)))
            yield table


def members(ledgers: list[Ledger]) -> list[Member]:
    """Of a writer that several parts hold, take the copy that has got furthest."""
    found: dict[str, Member] = {}
    for ledger in ledgers:
        for name, account in ledger.accounts.items():
            if name not in found or _progress(account) > _progress(found[name].account):
                source = ledger.part.source or account.writer.origin.source or ledger.part.run.name
                found[name] = Member(account, ledger.part, source)
    offsets = _offsets([member.writer.origin for member in found.values()])
    likeliest = min(offsets.values(), default=0)  # for a writer whose own is lost
    for member in found.values():
        writer = member.writer
        member.offset_ns = offsets.get(
            writer.origin.clock, likeliest if writer.fault and not writer.origin.source else 0
        )
    return list(found.values())


def origins(members: list[Member]) -> Origins:
    return {it.writer.name: (it.source, it.writer.origin.session) for it in members}


def _progress(account: Account) -> tuple[int, int, bool]:
    return account.writer.written, account.counted, account.writer.state == "closed"


def _offsets(known: list[Origin]) -> dict[str | None, int]:
    """Writers of one clock take one anchor, so that a step of the wall clock does not part them."""
    offsets: dict[str | None, int] = {}
    for origin in known:
        if origin.wall_offset_ns is not None:
            offsets[origin.clock] = min(origin.wall_offset_ns, offsets.get(origin.clock, origin.wall_offset_ns))
    return offsets


class Tail:
    """Yields each row of a growing run once."""

    def __init__(self, columns: list[str]) -> None:
        self._columns = columns
        self._seen: dict[str, list[Span]] = defaultdict(list)

    def new(self, members: Iterable[Member]) -> Iterator[pa.Table]:
        for member in members:
            name = member.writer.name
            fresh = gaps(member.account.spans, self._seen[name])
            # A file at a time, so that a failure to read one repeats no other.
            for _, span in cut_at(member.account.spans, fresh):
                tables = list(member.tables(self._columns, [span]))
                self._seen[name] = gaps(sorted([*self._seen[name], span]), [])
                yield from tables
