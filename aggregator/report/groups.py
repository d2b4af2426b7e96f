"""The figures of a set of requests: of all that a report is about, and of each of its groups."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow.compute as pc
from msgspec.structs import asdict, replace

from aggregator.figures.definitions import DEFINITIONS
from aggregator.figures.metrics import MAIN, OF_REQUESTS, RATES, SHARES, Metrics, rates, ratio, tally, total
from aggregator.figures.stats import Histogram
from aggregator.report import conversations, flow, outcomes, separate
from aggregator.report.goodput import goodput
from aggregator.report.results import Brief, BriefGroup, ByDefinition, Group, Requests, Tags, Totals
from aggregator.report.row_set import Chunks, RowSet, chunks
from aggregator.report.timeline import Timeline
from aggregator.store.columns import Floats, equals, present

_BRIEF_COLUMNS = ("n", "source", "status", "problem", "start_ns", "end_ns", "window_ns", *MAIN)
_SOURCES = {"isl": "isl_source", "osl": "osl_source", "tpot_ms": "tpot_source"}
# Forty megabytes of gaps.
_EXACT_GAPS = 5_000_000
_GAP_PRECISION = 0.001


def _throughput(rows: RowSet, is_one_test: bool) -> Totals:
    table = rows.table
    window = rows.window_ns if rows.placed.any() else None
    unplaced = ~present(table, "start_ns")
    busy = np.append((rows.ends - rows.starts)[rows.placed], np.nan_to_num(rows["e2e_ms"][unplaced]) * 1e6)
    # A file without start times gives the duration of its run.
    if durations := pc.unique(table["window_ns"].filter(unplaced)).to_pylist():
        window = None if None in durations else sum(durations, window or 0)
    if not is_one_test:
        window = None
    more = flow.carried_totals(rows, rows.early)
    totals = {name: total(rate.amount(table)) for name, rate in RATES.items()}
    speed = rates(window, {name: own + more[name] for name, own in totals.items() if own is not None})
    tokens_in = speed["input_tokens_per_s"]
    tokens_out = speed["output_tokens_per_s"]
    both = None if tokens_in is None or tokens_out is None else tokens_in + tokens_out
    price = rows.settings["cost_per_hour"]

    def cost(tokens_per_s: float | None) -> float | None:
        return price * 1e6 / (3600 * tokens_per_s) if price and tokens_per_s else None

    return Totals(
        **speed,
        concurrency=ratio(float(np.sort(busy).sum()) + more["busy_ns"], window),
        total_tokens_per_s=both,
        output_tokens_per_s_per_gpu=ratio(tokens_out, rows.settings["gpus"]),
        cost_per_million_output_tokens=cost(tokens_out),
        cost_per_million_total_tokens=cost(both),
    )


def _brief(rows: RowSet, names: Sequence[str] = MAIN) -> Brief:
    unpooled = separate.unpooled(rows)
    return Brief(
        requests=Requests(**tally(rows.table)),
        metrics={name: rows.summary(name) for name in names},
        throughput=_throughput(rows, not unpooled),
        unpooled=unpooled,
    )


def by_definition(rows: RowSet) -> dict[str, ByDefinition]:
    found = {}
    for name, definition in DEFINITIONS.items():
        own = rows.again(rows.settings | {"definition": name}, _BRIEF_COLUMNS)
        groups = [BriefGroup(tags, **asdict(_brief(part))) for tags, part in own.parts(rows.settings["by"])]
        found[name] = ByDefinition(**asdict(_brief(own)), why=definition.why, groups=groups)
    return found


class _Draft:
    """A group's figures, some of which wait for its chunks. It lets go of the rows, which may be a large copy."""

    def __init__(self, tags: Tags, rows: RowSet, is_exact: bool) -> None:
        table = rows.table
        brief = _brief(rows, OF_REQUESTS)
        self._ok = rows.ok
        self._summarize = rows.summarizer()
        self._percentiles = rows.settings["percentiles"]
        self._timeline = Timeline(rows) if rows.window_ns and not brief.unpooled else None
        self._histogram = None if is_exact else Histogram(_GAP_PRECISION)
        self._gaps: list[Floats] = [np.empty(0)]
        self.row_numbers = rows.row_numbers
        self._metrics = brief.metrics
        shares: dict[str, Any] = {name: share.of(table) for name, share in SHARES.items()}
        self._group = partial(
            Group,
            tags=tags,
            load=separate.stated_load(rows),
            **asdict(brief),
            goodput=goodput(rows, brief.throughput.duration_s),
            finish_reasons=dict(outcomes.commonest(table["finish_reason"].filter(self._ok))),
            errors=outcomes.errors(table),
            error_rate=ratio(brief.requests.failed, len(table)),
            **shares,
            cache_verdict=rows.cache_use().verdict,
            estimated={name: int(equals(table, it, "estimate")[self._ok].sum()) for name, it in _SOURCES.items()},
            conversations=conversations.figures(rows),
        )

    def add(self, chunks: Chunks) -> None:
        if self._timeline:
            self._timeline.add(chunks)
        gaps, _ = chunks.gaps(self._ok)
        if self._histogram:
            self._histogram.add(gaps)
        else:
            self._gaps.append(gaps)

    def finished(self) -> Group:
        if self._histogram:
            gaps = self._histogram.summarize(self._percentiles)
        else:
            gaps = self._summarize(np.concatenate(self._gaps))
        steady, slices = self._timeline.periods() if self._timeline else (None, [])
        return self._group(metrics=Metrics(**self._metrics, chunk_gap_ms=gaps), steady_state=steady, slices=slices)


def of_parts(rows: RowSet, parts: Iterable[tuple[Tags, RowSet]]) -> list[Group]:
    """Return the figures of some parts of the rows, reading the chunks once."""
    is_exact = rows.gap_count() <= _EXACT_GAPS
    drafts = [_Draft(tags, part, is_exact) for tags, part in parts]
    for index, some in chunks(rows.members, [draft.row_numbers for draft in drafts]):
        drafts[index].add(some)
    return [draft.finished() for draft in drafts]


def whole_and_parts(rows: RowSet) -> list[Group]:
    """The first has no tags. Separate tests are shown apart, even where no groups were asked for."""
    levels = [] if rows.settings["by"] else separate.levels(rows)
    whole, *parts = of_parts(rows, chain([({}, rows)], rows.parts(rows.settings["by"] or levels)))
    if whole.unpooled and levels:
        whole = replace(whole, unpooled=whole.unpooled.told_by(levels))
    return [whole, *parts]


def emptied(rows: RowSet) -> list[Group]:
    """Return the groups of which the warm-up left nothing, so that no capacity or gate passes them over."""
    nothing = replace(rows, table=rows.table[:0], early_table=rows.table[:0])
    return of_parts(rows, ((tags, nothing) for tags in rows.emptied)) if rows.emptied else []
