"""What a run holds: for each writer, which records have rows, which wait to be counted, and which are lost."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from aggregator.store import roster
from aggregator.store.journal import Unit
from aggregator.store.manifest import Manifest
from aggregator.store.rows import RowFiles, Span, gaps
from aggregator.store.writers import Writer


class Part(msgspec.Struct, frozen=True):
    """A run, or the writers of it that `only` names, with the folder that their rows are in."""

    run: Path
    rows: Path
    manifest: Manifest
    only: Collection[str] | None = None
    source: str | None = None  # replaces the names of imported files


class Account:
    def __init__(self, writer: Writer, rows: RowFiles) -> None:
        self.writer = writer
        self.rows = rows
        self.spans: Collection[Span] = []  # one for each file of rows
        self.covered: list[Span] = []  # the same, with neighbours joined
        self.pending: list[Unit] = []

    def list_rows(self) -> None:
        self.spans = self.rows.spans()
        self.covered = gaps(self.spans, [])

    def refresh(self) -> None:
        self.pending += self.writer.refresh()
        self.list_rows()
        self.pending = [unit for unit in self.pending if not self.covers(unit)]

    def tidy(self, keep_text: bool) -> None:
        with suppress(OSError):  # where this process may not write, the next drain tidies up
            if not keep_text:
                self.writer.delete_text(self.pending)
            self.rows.compact()

    def covers(self, unit: Unit) -> bool:
        return not gaps([(unit.first, unit.stop)], self.covered)

    @property
    def counted(self) -> int:
        return sum(stop - first for first, stop in self.covered)

    @property
    def waiting(self) -> int:
        return sum(stop - first for first, stop in gaps([(it.first, it.stop) for it in self.pending], self.covered))

    @property
    def lost(self) -> int:
        return max(0, self.writer.written - self.counted - self.waiting)


class Ledger:
    """One thread's view of a part."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.accounts: dict[str, Account] = {}

    def refresh(self) -> None:
        part = self.part
        for name in roster.names(part.run, part.rows) if part.only is None else sorted(part.only):
            if name not in self.accounts or self.accounts[name].writer.missing:
                self.accounts[name] = Account(Writer(part.run / "writers" / name), RowFiles(part.rows / name))
        for account in self.accounts.values():
            account.refresh()

    @property
    def pending(self) -> list[Unit]:
        return [unit for account in self.accounts.values() for unit in account.pending]

    @property
    def ended(self) -> bool:
        """Tell whether there has been a writer, and every writer has closed or died."""
        return bool(self.accounts) and all(account.writer.state != "open" for account in self.accounts.values())
