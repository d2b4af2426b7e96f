"""Which requests are separate tests, whose rates are never added or averaged. Reports and live figures both ask here.

Tags part the levels of a sweep, and `pauses.py` parts each level into the tests that ran at different times.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures import pauses
from aggregator.model.codes import Code
from aggregator.store.columns import WALL_NS, Floats, Ints, Mask, coded, present, tag_values, timed, whole
from aggregator.store.union import Origins
from shards import gil

LOAD_AMOUNTS = ("concurrency", "max_concurrency", "streams", "users", "rate", "request_rate", "qps", "rps", "load")
LOAD_TAGS = (*LOAD_AMOUNTS, "level", "stage", "run")
# Tags that are not stored: a report works them out.
TEST_NUMBER = "test_number"
MEASURED = "measured_concurrency"
DERIVED_TAGS = (TEST_NUMBER, MEASURED)
FEW_LEVELS = 50
MOST_LEVELS = 1000
_A_LEVEL = 10  # requests


class Unpooled(msgspec.Struct, frozen=True):
    """Why some requests have no rate or timeline in common. `by` has the tags that tell their tests apart."""

    code: str
    message: str
    by: list[str]

    @property
    def is_sweep(self) -> bool:
        return self.code == Code.SEVERAL_LOAD_LEVELS

    def told_by(self, by: Sequence[str]) -> Unpooled:
        """The message ends with the flags that tell the tests apart."""
        by = list(dict.fromkeys(by))
        return Unpooled(self.code, self.message.partition("--by")[0] + " ".join(f"--by {tag}" for tag in by), by)


def _unpooled(code: Code, by: Sequence[str], **values: object) -> Unpooled:
    return Unpooled(code.value, code(flags="", **values).message, []).told_by(by)


def with_load_tags(rows: pa.Table, tags: pa.ChunkedArray) -> pa.Table:
    """Add a column for each load tag that some row has."""
    names = {name for chunk in tags.chunks for name in pc.unique(chunk.keys).to_pylist()}.intersection(LOAD_TAGS)
    for name in gil.sharing(names):
        rows = rows.append_column(name, [tag_values(chunk, name) for chunk in tags.chunks])
    return rows


def _split(at: Ints, codes: Ints) -> list[Ints]:
    if not len(at) or codes.min() == codes.max():
        return [at]
    order = codes.argsort(kind="stable")
    return np.split(at[order], np.flatnonzero(np.diff(codes[order])) + 1)


def _distinct(codes: Ints) -> int:
    return int(np.count_nonzero(np.bincount(codes)))


class Traffic:
    """An entry for each request. Names are coded as small numbers, with 0 for none."""

    def __init__(self, rows: pa.Table, origins: Origins) -> None:
        """`rows` has `start_ns` and `end_ns` on the shared axis, `e2e_ms`, load tags and, if it varies, `writer`."""
        self.start = whole(rows, "start_ns")
        self.end = whole(rows, "end_ns")
        self.placed = timed(rows)  # whether it has a place in time
        self.writer = np.zeros(len(rows), np.int64)
        if len(origins) > 1:
            self.writer = pc.index_in(rows["writer"], pa.array(list(origins))).to_numpy()
        # These three are by the code of a writer.
        self.sources, self.sessions = (
            coded(pa.chunked_array([[origin[part] for origin in origins.values()]], pa.string())) for part in (0, 1)
        )
        # An input whose times are not on the wall clock may have a clock of its own.
        off_the_wall = self.writer[self.placed & (self.start < WALL_NS)]
        self.clocks = self.sources * (np.bincount(off_the_wall, minlength=len(origins)) > 0)
        # The load tags that have several values. One that changes with almost every request names no levels.
        most = min(max(FEW_LEVELS, len(rows) // _A_LEVEL), MOST_LEVELS)
        codes = {name: coded(rows[name]) for name in LOAD_TAGS if name in rows.column_names}
        self.tags = {name: own for name, own in codes.items() if 1 < own.max(initial=0) <= most}

    def in_order(self, at: Ints) -> Ints:
        at = at[self.placed[at]]
        return at.take(self.start[at].argsort(kind="stable"))

    def levels(self, at: Ints) -> tuple[list[str], list[Ints]]:
        """Return the fewest load tags that tell the levels apart, and the levels."""
        names = []
        found = [at]
        for name in sorted(self.tags, key=lambda name: (name not in LOAD_AMOUNTS, -_distinct(self.tags[name][at]))):
            gil.share()
            codes = self.tags[name]
            finer = [part for level in found for part in _split(level, codes[level])]
            if len(finer) > len(found) and (name in LOAD_AMOUNTS or all(self._in_turn(codes, it) for it in found)):
                names.append(name)
                found = finer
        # A tag that states the load is left out if another tells the same levels apart, and more.
        alone = [name for name in names if _distinct(self.tags[name][at]) == len(found)]
        return alone[:1] or names, found

    def _in_turn(self, codes: Ints, at: Ints) -> bool:
        """Tell whether a tag's values ran one after another. Their edges may overlap, but not their middle halves."""
        at = self.in_order(at[codes[at] > 0])
        for timed_alike in _split(at, self.clocks[self.writer[at]]):
            values = [self.start[own] for own in _split(timed_alike, codes[timed_alike]) if len(own)]
            middles = sorted((starts[len(starts) // 4], starts[-1 - len(starts) // 4]) for starts in values)
            if any(later[0] < earlier[1] for earlier, later in pairwise(middles)):
                return False
        return True


class Tests(msgspec.Struct):
    """The tests among some requests. Methods take and return indices into `requests`."""

    requests: Traffic
    test: Ints  # for each request, a code of the test that it belongs to within its level
    loads: pauses.Loads  # for each request, that of its test; NaN where it was not measured

    @classmethod
    def of(cls, rows: pa.Table, origins: Origins) -> Self:
        requests = Traffic(rows, origins)
        _, levels = requests.levels(np.arange(len(rows)))
        all_starts = np.sort(requests.start[requests.placed]) if len(levels) > 1 else requests.start[:0]

        def others_ran(since: Ints, until: Ints) -> Mask:
            return all_starts.searchsorted(until) > all_starts.searchsorted(since, "right")

        # Nothing says that a file without start times ran together with another, so each is a test.
        test = requests.sources[requests.writer]
        code = requests.sources.max(initial=0) + 1
        loads = pauses.Loads(*np.full((2, len(rows)), np.nan))
        has_start = present(rows, "start_ns")
        for level in levels:
            gil.share()
            at = requests.in_order(level)
            dated = level[has_start[level]]
            writer = requests.writer[at]
            origin = requests.sources[writer], requests.sessions[writer]
            line = pauses.Arrivals(requests.start[at], requests.end[at], writer, *origin)
            is_stated = any(requests.tags[name][at].all() for name in LOAD_AMOUNTS if name in requests.tags)
            firsts = pauses.first_requests(line, is_stated, others_ran)
            turn = line.start[firsts[1:]].searchsorted(requests.start[dated], "right")
            test[dated] = code + turn
            code += len(firsts)
            if len(firsts) > 1:
                measured = pauses.loads(line, firsts)
                loads.mean[dated] = measured.mean[turn]
                loads.error[dated] = measured.error[turn]
        return cls(requests, test, loads)

    def in_turn(self, at: Ints) -> list[Ints]:
        """Return the tests of one level, in order of time."""
        return _split(at, self.test[at])

    def each(self, at: Ints) -> list[Ints]:
        return [test for level in self.requests.levels(at)[1] for test in self.in_turn(level)]

    def measured(self, at: Ints) -> Floats:
        """Return the load of each request's test: a whole number, or under 1 its first digit."""
        load = self.loads.mean[at]
        scale = 10.0 ** np.ceil(-np.log10(np.where(load > 0, load, 1))).clip(0)
        rounded: Floats = np.round(load * scale) / scale
        return rounded

    def unpooled(self, at: Ints, by: Sequence[str]) -> Unpooled | None:
        """`by` has the tags that the requests are grouped by already."""
        tags, levels = self.requests.levels(at)
        tests = [self.in_turn(level) for level in levels]
        repeated = [own for own in tests if len(own) > 1]
        apart = ["source" if all(map(self._are_inputs, repeated)) else TEST_NUMBER] if repeated else []
        if tags:
            return _unpooled(Code.SEVERAL_LOAD_LEVELS, [*by, *tags, *apart], levels=len(levels))
        if not repeated:
            return None
        firsts = np.array([test[0] for test in tests[0]])
        by_load = sorted(firsts[self.loads.mean[firsts] >= 0], key=self.loads.mean.item)
        if len(by_load) < 2 or self.loads.are_same(by_load[0], by_load[-1]):
            return _unpooled(Code.SEPARATE_RUNS, [*by, *apart], tests=len(firsts), why=self._how_far(tests[0]))
        if apart != ["source"]:
            are_distinct = len(np.unique(self.measured(firsts))) == len(firsts)
            apart = [MEASURED] if are_distinct else [MEASURED, TEST_NUMBER]
        return _unpooled(Code.SEVERAL_LOAD_LEVELS, [*by, *apart], levels=len(firsts))

    def sources(self, at: Ints) -> int:
        """Count the inputs that these requests come from."""
        return _distinct(self.requests.sources[self.requests.writer[at]])

    def _are_inputs(self, tests: list[Ints]) -> bool:
        return sum(map(self.sources, tests)) == self.sources(np.concatenate(tests)) == len(tests)

    def _how_far(self, tests: list[Ints]) -> str:
        tests = [self.requests.in_order(test) for test in tests]
        if not all(map(len, tests)):
            return "as nothing says when each ran"
        spans = sorted((self.requests.start[at[0]], self.requests.end[at].max()) for at in tests)
        return f"with {pauses.idle_times(*np.transpose(spans)).clip(0).sum() / 1e9:,.1f} s between them"
