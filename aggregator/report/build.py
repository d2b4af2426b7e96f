"""Put a report together."""

from __future__ import annotations

import datetime
import math
from collections.abc import Mapping
from contextlib import closing
from importlib import import_module
from typing import Any

import msgspec
import pyarrow as pa
from msgspec.structs import asdict, replace

from aggregator.figures import audit
from aggregator.figures.definitions import ALL, DEFINITIONS
from aggregator.figures.given_up import open_members
from aggregator.model.codes import Code
from aggregator.model.options import Settings, meta, with_defaults
from aggregator.report import (
    capacity,
    goodput,
    groups,
    integrity,
    outcomes,
    requirements,
    selection,
    summary_check,
    timeline,
    trust,
)
from aggregator.report.integrity import Own
from aggregator.report.results import ReportData, Selection
from aggregator.report.row_set import RowSet, natural
from aggregator.store import about
from aggregator.store.columns import WALL_NS
from aggregator.store.ledger import Part
from aggregator.store.manifest import CountedWith
from aggregator.store.union import Member
from shards.errors import BadOption, SetupError, WorkerFailed
from shards.options import unknown
from shards.pool import cores
from shards.pool.processes import Pool

FORMAT = 1
# A report on this many takes about 50 MB, which is as much as a runner is asked to lend.
_ROWS_IN_PROCESS = 20_000


class Order(msgspec.Struct):
    """What a report is made from."""

    parts: list[Part]
    settings: Settings
    trouble: str | None = None  # why rows cannot be stored
    own: Own = Own()
    of_new_test: bool = False  # its tags are known only now, and a mistake in one must not cost the test
    members: list[Member] | None = None  # the writers of `parts` as they were at some time, since a run may grow

    def under(self, options: Mapping[str, Any]) -> Order:
        return replace(self, settings=checked({**self.settings, **options}))

    def pinned(self) -> Order:
        """Fix the rows as they are now, unless that has been done."""
        return replace(self, members=open_members(self.parts)) if self.members is None else self


def checked(options: Mapping[str, Any]) -> Settings:
    """Return all settings. Refuse what would fail a report, before a test is spent on it."""
    settings = with_defaults(options)
    if settings["definition"] not in (*DEFINITIONS, ALL):
        raise unknown("definition", settings["definition"], (*DEFINITIONS, ALL))
    if not settings["percentiles"] or not all(0 <= percentile <= 100 for percentile in settings["percentiles"]):
        raise BadOption("bad value for percentiles: give numbers from 0 to 100, like 50,99.9")
    goodput.limits(settings)
    capacity.target(settings)
    requirements.parse(settings)
    timeline.asked_width(settings)
    meta(settings)
    selection.check(settings)
    if settings["where"]:
        import_module("aggregator.store.sql")  # now, so that no import holds a runner's GIL in the middle of its test
    return settings


def load(order: Order) -> RowSet:
    """Read the requests that a report is about. The order is pinned."""
    members = order.members or []
    settings = requirements.with_percentiles(order.settings)
    try:
        rows = selection.select(members, settings)
    except SetupError as error:
        if not order.of_new_test:
            raise
        rows = selection.select(members, settings | {"by": (), "where": (), "warmup": None})
        rows.refused = str(error)
    pa.default_memory_pool().release_unused()  # what follows allocates through NumPy, which cannot reuse it
    return rows


def compute(order: Order, rows: RowSet) -> ReportData:
    settings = rows.settings
    whole, *parts = groups.whole_and_parts(rows)
    judged = parts + groups.emptied(rows)
    sweeps = capacity.sweeps(whole, judged, capacity.target(settings))
    agreements, disagreements = audit.audit(rows.table)
    figures = asdict(whole)
    figures["requests"] = integrity.all_requests(whole.requests, rows, order.own)
    if len(sweeps) == 1:
        figures |= asdict(sweeps[0])
    del figures["tags"], figures["load"]
    report = ReportData(
        format=FORMAT,
        sweeps=sweeps,
        **asdict(_about(rows)),
        models=list(dict(outcomes.commonest(rows.table["model"]))),
        cost_per_hour=settings["cost_per_hour"],
        gpus=settings["gpus"],
        definition=settings["definition"],
        counts=settings["counts"],
        tokenizer=_tokenizer(order.parts, rows),
        sources=sorted({member.source for member in rows.members}, key=natural),
        selection=Selection(
            where=list(selection.conditions(settings)),
            by=list(settings["by"]),
            warmup=None if settings["warmup"] is None else str(settings["warmup"]),
            slice=None if settings["slice"] is None else str(settings["slice"]),
        ),
        **figures,
        groups=parts if settings["by"] else [],
        levels=[] if settings["by"] else parts,
        audit=agreements,
        definitions=groups.by_definition(rows) if settings["definition"] == ALL else None,
    )
    gates = list(requirements.judge(report, judged, rows))
    fallbacks = {part.manifest.tokenizer.warning for part in order.parts if part.manifest.tokenizer}
    notices = [
        *disagreements,
        *integrity.of_writers(rows.members, order.own, order.trouble, report.requests.dropped),
        *integrity.of_rows(rows),
        *integrity.of_clocks(rows),
        *(Code.BACKEND_FALLBACK(why=reason) for reason in sorted(filter(None, fallbacks))),
        *summary_check.notices(rows),
        *trust.notices(rows, report),
    ]
    return replace(
        report,
        complete=not any(notice.incomplete for notice in notices),
        passed=all(gate.result == "passed" for gate in gates),
        gates=gates,
        warnings=notices,
    )


def _about(rows: RowSet) -> about.About:
    """A file keeps no date, but its times may be the wall clock's."""
    writers = [member.writer for member in rows.members]
    if rows.filtered:
        chosen = rows.column("writer").unique().to_pylist()
        writers = [writer for writer in writers if writer.name in chosen or not writer.written]
    found = about.merged([writer.origin.about for writer in writers])
    if not found.date and rows.origin >= WALL_NS:
        found = replace(found, date=datetime.datetime.fromtimestamp(rows.origin / 1e9, datetime.UTC).date())
    return found.under(rows.settings)


def _tokenizer(parts: list[Part], rows: RowSet) -> CountedWith:
    found = parts[0].manifest.counted_with()
    if not found.name:
        return CountedWith()
    servers = "+".join(sorted({part.manifest.server for part in parts}))
    backend = "+".join(sorted(rows.backends)) or found.backend
    return replace(found, backend=backend, server=None if servers == "none" else servers)


def in_this_process(order: Order) -> ReportData:
    return compute(order, load(order))


def in_a_shard_if_large(order: Order) -> ReportData:
    """A large report takes a shard's memory and not the caller's."""
    counted = sum(member.account.counted for member in order.members or ())
    if order.settings["shards"] == 0 or counted <= _ROWS_IN_PROCESS:
        return in_this_process(order)
    with closing(Pool([cores.Block(tuple(cores.usable(order.settings["cpus"])), 1)], "builtins:bool", None)) as pool:
        while not pool.ready:
            pool.poll(1)
        pool.submit(True, f"{__name__}:task", replace(order, members=None), math.inf)
        done = None
        while not done:
            done = pool.poll(1)
    if done[0].error:
        raise WorkerFailed(f"the report failed: {done[0].error}")
    report: ReportData = done[0].value
    return report


def task(_: object, order: Order) -> ReportData:
    return in_this_process(order.pinned())
