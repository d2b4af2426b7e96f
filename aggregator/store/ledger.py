"""What a run holds: for each writer, which records have rows, which wait to be counted, and which are lost."""

import bisect
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from aggregator.store.journal import Unit
from aggregator.store.manifest import Manifest
from aggregator.store.rows import RowFiles, Span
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
        self.writer, self.rows = writer, rows
        self.spans: list[Span] = []
        self.pending: list[Unit] = []
        self.spent: list[Unit] = []  # the units that the last refresh found counted

    def refresh(self) -> None:
        units = self.pending + self.writer.refresh()
        self.spans = self.rows.spans()
        self.pending, self.spent = [], []
        for unit in units:
            (self.spent if self.covers(unit) else self.pending).append(unit)

    def tidy(self, keep_text: bool) -> None:
        with suppress(OSError):  # where this process may not write, the next drain tidies up
            if not keep_text:
                self.writer.delete_text(self.spent, self.pending)
            if self.spent:
                self.rows.compact()

    def covers(self, unit: Unit) -> bool:
        index = bisect.bisect_right(self.spans, unit.first, key=lambda span: span[0])
        return index > 0 and unit.stop <= self.spans[index - 1][1]

    @property
    def counted(self) -> int:
        return sum(stop - first for first, stop in self.spans)

    @property
    def waiting(self) -> int:
        return sum(unit.count for unit in self.pending)

    @property
    def lost(self) -> int:
        return max(0, self.writer.written - self.counted - self.waiting)


class Ledger:
    """One thread's view of a part."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.accounts: dict[str, Account] = {}

    def refresh(self) -> None:
        writers, only = self.part.run / "writers", self.part.only
        with suppress(FileNotFoundError):
            for name in sorted(os.listdir(writers) if only is None else only):
                if name not in self.accounts and not name.startswith("."):
                    self.accounts[name] = Account(Writer(writers / name), RowFiles(self.part.rows / name))
        for account in self.accounts.values():
            account.refresh()

    @property
    def pending(self) -> list[Unit]:
        return [unit for account in self.accounts.values() for unit in account.pending]

    @property
    def ended(self) -> bool:
        """Tell whether there has been a writer, and every writer has closed or died."""
        return bool(self.accounts) and all(account.writer.state != "open" for account in self.accounts.values())
