"""Read a union's rows, under one definition, into the few columns that a report needs.

Rows pass in batches, and their chunks are never all in memory.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from aggregator.figures import cache_use, definitions
from aggregator.figures.definitions import Definition
from aggregator.figures.evaluate import READ, evaluate
from aggregator.figures.metrics import METRICS, SLOW_END, USER_SPEED
from aggregator.figures.separation import DERIVED_TAGS, Tests
from aggregator.figures.stats import Summary, summarize
from aggregator.model.options import Settings, warmup
from aggregator.model.record import elapsed_ms
from aggregator.model.row import Row
from aggregator.report.results import Tags
from aggregator.store import reuse
from aggregator.store.columns import (
    Floats,
    Ints,
    Mask,
    compacted,
    equals,
    is_ok,
    numbers,
    replaced,
    tag_values,
    timed,
    whole,
)
from aggregator.store.reuse import Reuse
from aggregator.store.table import CHUNK_COLUMNS, WITH_HASHES
from aggregator.store.union import Member
from shards.errors import BadOption
from shards.options import unknown

_BATCH_ROWS = 1 << 14
_BATCH_BYTES = 16 << 20
_PIECE_BYTES = 1 << 20
_MOST_GROUPS = 1000
_COLUMNS = set(Row.__struct_fields__) - {"tags"}
SOURCE_TAG = "tags.source"  # since `source` alone is the name of the input


class RowSet(msgspec.Struct, dict=True):
    """`table` has a row for each request, in stored order; its `n` is the row's place among the union's."""

    members: list[Member]
    settings: Settings
    table: pa.Table
    # Requests of the warm-up that were still in flight after it, with their chunks. They count only in rates.
    early_table: pa.Table
    unreadable: pa.Table
    backends: set[str]
    reuse: Reuse  # by `n`
    surveyed: Ints  # the `n` of all the requests, before any selection
    filtered: int = 0  # how many requests `where` left out
    warmup: int = 0
    emptied: list[Tags] = []  # the groups or levels of which the warm-up left nothing
    refused: str | None = None  # why the selection that was asked for was not made
    looked_up: dict[str, pa.ChunkedArray] = {}  # tags, for all the union's rows
    known_tags: set[str] = set()  # the names of those that are stored
    # Of all the requests, before any selection: their tests, and each one's conversation, turn and the
    # number of requests in its conversation.
    tests: Tests | None = None
    conversations: tuple[Ints, Ints, Ints] | None = None

    def __getitem__(self, name: str) -> Floats:
        """Return a column with NaN for null."""
        return numbers(self.table, name)

    @cached_property
    def ok(self) -> Mask:
        return is_ok(self.table)

    @cached_property
    def placed(self) -> Mask:
        """Whether each request has a place in time."""
        return timed(self.table)

    @property
    def starts(self) -> Ints:
        return whole(self.table, "start_ns")

    @property
    def ends(self) -> Ints:
        return whole(self.table, "end_ns")

    @cached_property
    def origin(self) -> int:
        """The first start, which opens the window. It is 0 if no request has a place in time."""
        return int(self.starts[self.placed].min()) if self.placed.any() else 0

    @cached_property
    def window_ns(self) -> int:
        """The time from the first start to the last end."""
        return int(self.ends[self.placed].max(initial=self.origin)) - self.origin

    @property
    def early(self) -> RowSet:
        return replace(self, table=self.early_table)

    @property
    def definition(self) -> Definition:
        return definitions.named(self.settings["definition"])

    @property
    def row_numbers(self) -> Ints:
        return whole(self.table, "n")

    @property
    def in_survey(self) -> Ints:
        """Each request's index in `tests` and in `conversations`."""
        return self.surveyed.searchsorted(self.row_numbers)

    def values(self, metric: str) -> Floats:
        """Return a metric for each request, with NaN for those that its statistics leave out."""
        statuses = ("ok", "failed") if metric in self.definition.with_failed else ("ok",)
        return np.where(equals(self.table, "status", *statuses), self[metric], np.nan)

    def weights(self, metric: str) -> Floats | None:
        return self["osl"] if metric == "tpot_ms" and self.definition.tpot_by_tokens else None

    def summarizer(self) -> Callable[..., Summary]:
        """Return `summarize`, with the report's percentiles and its definition's way to take them."""
        return partial(summarize, percentiles=self.settings["percentiles"], method=self.definition.percentiles)

    def summary(self, metric: str) -> Summary:
        percentiles = [*self.settings["percentiles"], *(SLOW_END if metric == USER_SPEED else ())]
        is_whole = METRICS[metric].unit == "tokens"
        return summarize(self.values(metric), percentiles, self.definition.percentiles, is_whole, self.weights(metric))

    def cache_use(self) -> cache_use.Finding:
        return cache_use.judge(self.table, self.reuse.settled[self.row_numbers])

    def gap_count(self) -> int:
        return int(np.fmax(self["chunks"] - 1, 0).sum())

    def take(self, which: Ints | Mask) -> RowSet:
        """Return some of the requests, in stored order."""
        if which.dtype != bool:
            which = np.bincount(which, minlength=len(self.table)) > 0  # a filter, unlike a take, joins no batches
        return self if which.all() else replace(self, table=self.table.filter(which))

    def again(self, settings: Settings, keep: Sequence[str] | None = None) -> RowSet:
        """Read the same requests again: under other settings, or with other columns."""
        table = read(self.members, settings, keep, self).table
        early = read(self.members, settings, None, self.early, CHUNK_COLUMNS).table if self.early_table else table[:0]
        return replace(self, settings=settings, table=table, early_table=early)

    def column(self, name: str) -> pa.ChunkedArray:
        """Return a stored column that `table` lacks."""
        return stored_column(self.members, name).take(self.table["n"])

    def identities(self) -> pa.Table:
        return pa.table({name: self.column(name) for name in ("writer", "seq")})

    def tag_names(self) -> set[str]:
        return self.known_tags.union(self.looked_up, ["source"])

    def tag(self, name: str) -> pa.ChunkedArray:
        """Return a tag's values or, if there is no such tag, a stored column's as text."""
        if name == "source":
            return self.table["source"]
        if name in _COLUMNS and name not in self.known_tags:
            return self.column(name).cast(pa.string())
        if name not in self.looked_up:
            key = "source" if name == SOURCE_TAG else name
            pieces = [tag_values(batch[0].combine_chunks(), key) for batch in batches(self.members, ["tags"])]
            values = pa.chunked_array(pieces)
            # A run with no rows yet has no tags to be wrong about.
            if values.null_count == len(values) > 0:
                raise unknown("tag", name, self.tag_names())
            self.looked_up[name] = values
        return self.looked_up[name].take(self.table["n"])

    def places(self, by: Sequence[str]) -> dict[tuple[str | None, ...], Ints]:
        """Return the indices of each group's requests by its values of these tags, in natural order."""
        if not by:
            return {}
        keys = [str(place) for place in range(len(by))]
        table = pa.table([*map(self.tag, by), np.arange(len(self.table))], names=[*keys, "at"])
        found = table.group_by(keys, use_threads=False).aggregate([("at", "list")])
        if len(found) > _MOST_GROUPS:
            raise BadOption(
                f"--by {', '.join(by)} makes {len(found):,} groups, and a report holds {_MOST_GROUPS:,}; "
                "choose fewer with --where, or group with: tokenlane query"
            )
        values = zip(*found.select(keys).to_pydict().values(), strict=True)
        groups = dict(zip(values, found["at_list"], strict=True))
        return {own: groups[own].values.to_numpy() for own in sorted(groups, key=lambda own: list(map(natural, own)))}

    def parts(self, by: Sequence[str]) -> Iterator[tuple[Tags, RowSet]]:
        """Yield each group, with its own requests of the warm-up. Those of another test fall outside its window."""
        shared = [name for name in by if name not in DERIVED_TAGS or name in self.known_tags]
        early = self.early.places(shared) if self.early_table else {}
        for values, at in self.places(by).items():
            tags = dict(zip(by, values, strict=True))
            part = self.take(at)
            if early:
                own = early.get(tuple(map(tags.get, shared)), at[:0])
                part = replace(part, early_table=self.early_table.take(own))
            yield tags, part


def natural(text: str | None) -> tuple[bool, list[str | float], str]:
    """A sort key that puts c8 before c32, and a missing value last."""
    pieces = re.split(r"([0-9]+(?:\.[0-9]+)?)", text or "")
    return text is None, [float(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], text or ""


def read(
    members: list[Member],
    settings: Settings,
    keep: Sequence[str] | None = None,
    of: RowSet | None = None,
    stored: Sequence[str] = (),
) -> RowSet:
    """`keep` names the columns that are wanted, and `of` has the requests that are. `stored` names more columns."""
    found = of.reuse if of else reuse.find(partial(batches, members))
    only = of.row_numbers if of else None
    backends: set[str] = set()
    tags: set[str] = set()
    tables = []
    constants: dict[pa.Scalar, pa.ChunkedArray] = {}
    unreadable = []
    start = 0
    for batch in batches(members, [*READ, *stored] if of else [*READ, "tags"]):
        places = np.arange(start, start + len(batch))
        start += len(batch)
        if only is None:
            tags.update(*(pc.unique(chunk.keys).to_pylist() for chunk in batch["tags"].chunks))
            backends.update(pc.unique(batch["backend"]).drop_null().to_pylist())
        bad = equals(batch, "status", "unreadable")
        unreadable.append(batch.select(["source", "problem"]).filter(bad))
        wanted = ~bad if only is None else np.isin(places, only, kind="table")
        reusable = found.tokens[places]
        batch = batch.append_column("reusable_tokens", pa.array(reusable, mask=reusable < 0))
        batch = batch if wanted.all() else batch.filter(wanted)
        table = evaluate(batch, settings["counts"], settings["definition"], stored)
        if any(warmup(settings)):  # a file's own duration is of a whole run, and nothing says how much of it is left
            table = replaced(table, {"window_ns": pa.nulls(len(table))})
        table = table.append_column("n", [places[wanted]])
        tables.append(compacted(table.select(keep) if keep else table, constants))
        if only is not None and start > only.max(initial=-1):
            break
    table = pa.concat_tables(tables)
    bad_rows = pa.concat_tables(unreadable)
    return RowSet(members, settings, table, table[:0], bad_rows, backends, found, whole(table, "n"), known_tags=tags)


def stored_column(members: list[Member], name: str) -> pa.ChunkedArray:
    """Return a column of all the members' rows."""
    return pa.concat_tables(batches(members, [name]))[name]


def batches(members: list[Member], names: list[str]) -> Iterator[pa.Table]:
    """Join small files, and yield at least one table, so that an empty run has columns too."""
    held: list[pa.Table] = []
    full = 0.0
    for member in members:
        for table in member.tables(names):
            if full >= 1:
                yield pa.concat_tables(held).combine_chunks()
                held = []
                full = 0
            held.append(table)
            full += max(len(table) / _BATCH_ROWS, table.get_total_buffer_size() / _BATCH_BYTES)
    yield pa.concat_tables(held or [WITH_HASHES.empty_table().select(names)]).combine_chunks()


class Chunks:
    """The output chunks of some requests, flat. A request of which only some chunks are known is left out."""

    def __init__(self, table: pa.Table, first: int = 0) -> None:
        """`table` has those requests as they are stored. The first has that index in its row set."""
        counts = whole(table, "chunks")
        known = (counts > 0) & (counts == pc.list_value_length(table["chunk_ns"]).to_numpy())
        table = table if known.all() else table.filter(known)
        self.requests = first + np.flatnonzero(known)
        self.counts = counts[known]
        # Times are on each request's own clock.
        self.time_ns, self.size = (pc.list_flatten(table[name]).to_numpy() for name in CHUNK_COLUMNS)

    def gaps(self, among: Mask) -> tuple[Floats, Ints]:
        """Return the times between the chunks of the requests in `among`, and the request that each is of."""
        owners = np.repeat(self.requests, self.counts)
        within = (owners[1:] == owners[:-1]) & among[owners[1:]]
        return elapsed_ms(self.time_ns[:-1], self.time_ns[1:])[within], owners[1:][within]


def chunks(members: list[Member], wanted: Sequence[Ints]) -> Iterator[tuple[int, Chunks]]:
    """Yield the chunks of several row sets, each given by its `n`, with its index in `wanted`.

    They come a few requests at a time, so that what is made of them stays in the CPU's cache.
    """
    last = max(places.max(initial=0) for places in wanted)
    stop = 0
    for batch in batches(members, ["chunks", *CHUNK_COLUMNS]):
        start = stop
        stop += len(batch)
        step = len(batch) * _PIECE_BYTES // (batch.nbytes + 1) + 1
        for index, places in enumerate(wanted):
            first, end = places.searchsorted([start, stop])
            own = batch if end - first == len(batch) else batch.take(places[first:end] - start)
            for skip in range(0, len(own), step):
                yield index, Chunks(own.slice(skip, step), first + skip)
        if stop > last:
            return
