"""`open_run`: query and report on stored runs and files."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any, Unpack

from aggregator.api.report import Report
from aggregator.model.options import Options, ReportOptions, chosen_options, for_report
from aggregator.model.row import Row
from shards.options import StrPath

if TYPE_CHECKING:
    from aggregator.api.sources import Sources

log = logging.getLogger("tokenlane")


class Run:
    """The union of some runs and files. `open_run` makes one."""

    def __init__(self, sources: Sources) -> None:
        from aggregator.store.index import Index

        self._sources = sources
        self._index = Index(sources.parts())

    def __repr__(self) -> str:
        return f"<Run of {', '.join(self._sources.names)}>"

    def get(self, id: object) -> Row:
        """Return a counted request's row, or raise KeyError. Of requests with one id, it is the last to end."""
        self._index.refresh()
        return self._index.find(id)

    def query(self, sql: str) -> list[dict[str, Any]]:
        """Run one DuckDB SELECT over the tables `requests` and `problems`, and return a dict for each row."""
        from aggregator.report.integrity import backlog_notice
        from aggregator.store import sql as database
        from aggregator.store import union

        members = union.open_members(self._sources.parts())
        if notice := backlog_notice(members):
            log.warning("%s", notice.message)
        with database.query(members, sql) as reader:
            return [row for batch in reader for row in database.as_dicts(batch)]

    def report(self, **options: Unpack[ReportOptions]) -> Report:
        """Count any backlog, and report. The options are those of `tokenlane report` that shape a report."""
        from aggregator.report import build

        chosen = for_report(options)
        self._sources.order(chosen)  # refuses a bad option before the work
        self._sources.count()
        return Report(build.apart(self._sources.order(chosen)), self._sources)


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
