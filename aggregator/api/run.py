"""`open_run`: query and report on stored runs and files."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Unpack

from aggregator.api.report import Report, as_dict
from aggregator.model.options import Options, ReportOptions, chosen_options, for_report
from aggregator.model.row import Row
from shards.options import StrPath
from shards.text import Json

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import pyarrow as pa

    from aggregator.api.sources import Sources
    from aggregator.report.trace import TraceData
    from aggregator.store.union import Member

log = logging.getLogger("tokenlane")


class Trace:
    """One request, explained. `str(trace)` is what `tokenlane show` prints."""

    def __init__(self, data: TraceData) -> None:
        self._data = data

    def to_dict(self) -> Json:
        """Return what `tokenlane show --json` prints."""
        return as_dict(self._data)

    def __repr__(self) -> str:
        from aggregator.render import terminal, trace_text

        return terminal.as_text(trace_text.render(self._data))


class Run:
    """The union of some runs and files. `open_run` makes one."""

    def __init__(self, sources: Sources) -> None:
        from aggregator.api.index import Index

        self._sources = sources
        self._index = Index(sources.parts())

    def __repr__(self) -> str:
        return f"<Run of {', '.join(self._sources.names)}>"

    def get(self, id: object) -> Row:
        """Return a counted request's row, or raise KeyError. Of requests with one id, it is the last to end."""
        self._index.refresh()
        return self._index.find(id)

    def _members(self) -> list[Member]:
        from aggregator.figures.given_up import open_members
        from aggregator.report.integrity import backlog_notice

        members = open_members(self._sources.parts())
        if notice := backlog_notice(members):
            log.warning("%s", notice.message)
        return members

    def _query(self, sql: str, warmup: str | int | None) -> AbstractContextManager[pa.RecordBatchReader]:
        from aggregator.report.selection import after_warmup
        from aggregator.store import sql as database

        members = self._members()
        return database.query(members, sql, (), after_warmup(members, for_report({"warmup": warmup})))

    def query(self, sql: str, *, warmup: str | int | None = None) -> list[Json]:
        """Run one DuckDB SELECT over the tables `requests` and `problems`, and return a dict for each row.

        `warmup` leaves out of `requests` those that it leaves out of a report.
        """
        from aggregator.store.sql import as_dicts

        with self._query(sql, warmup) as reader:
            return [row for batch in reader for row in as_dicts(batch)]

    def arrow(self, sql: str = "from requests", *, warmup: str | int | None = None) -> pa.Table:
        """As `query`, but return an Arrow table. pandas takes it by `.to_pandas()`, and Polars by `from_arrow`."""
        from aggregator.store.sql import undecimal

        with self._query(sql, warmup) as reader:
            return undecimal(reader.read_all())

    def show(self, id: object, *, attempt: int | None = None, full: bool = False) -> Trace:
        """Explain one request, or raise KeyError. `print` it, or read its `to_dict()`.

        Of requests with one id, it is the last to end, unless `attempt` names another. `full` keeps all of its text.
        """
        from aggregator.report import trace

        return Trace(trace.of(self._members(), self._sources.tokenizer_of, id, attempt, full))

    def report(self, **options: Unpack[ReportOptions]) -> Report:
        """Count any backlog, and report. The options are those of `tokenlane report` that shape a report."""
        from aggregator.report import build

        chosen = for_report(options)
        self._sources.order(chosen)  # refuses a bad option before the work
        self._sources.count()
        order = self._sources.order(chosen).pinned()
        return Report._of(build.in_a_shard_if_large(order), order, self._sources)


def open_run(
    *inputs: StrPath,
    tokenizer: StrPath | None = None,
    recount: bool = False,
    config: StrPath | None = None,
    **options: Unpack[Options],
) -> Run:
    """Open run directories and files as one. Files are counted now, which takes `tokenizer=`.

    Options are the command line's, as keywords. `recount=True` counts runs again with them, and leaves the runs as
    they are. Raises `SetupError` for an input that cannot be used.
    """
    from aggregator.api.sources import Sources

    sources = Sources(inputs, chosen_options({**options, "tokenizer": tokenizer}, config), recount=recount)
    sources.count(temporary=True)
    return Run(sources)
