"""Find the separate tests among a frame's requests: the levels of a sweep, and tests that ran at different times."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.model import separation
from aggregator.model.columns import Ints, coded, present, timed, whole
from aggregator.model.separation import LOAD_AMOUNTS, LOAD_TAGS, TEST_NUMBER, Breaks, Unpooled
from aggregator.report.frame import Frame, Tags

# Keys of `Frame.codes`, beside the load tags.
_SOURCE, _TURN, _WRITER = "source", "turn", "writer"


def by_row(frame: Frame, values: Ints) -> Ints:
    places = whole(frame.table, "n")
    found = np.zeros(places.max(initial=0) + 1, np.int32)
    found[places] = values
    return found


def _split(at: Ints, codes: Ints) -> list[Ints]:
    if not len(at) or codes.min() == codes.max():
        return [at]
    order = codes.argsort(kind="stable")
    return np.split(at[order], np.flatnonzero(np.diff(codes[order])) + 1)


def _distinct(codes: Ints) -> int:
    return int(np.count_nonzero(np.bincount(codes)))


def survey(frame: Frame) -> None:
    """Note each row's load, and which inputs ran together. It comes before any selection, which could hide that."""
    for name in frame.tag_names().intersection(LOAD_TAGS):
        if (codes := coded(frame.tag(name))).max(initial=0) > 1:
            frame.codes[name] = by_row(frame, codes)
    several = len({member.source for member in frame.members}) > 1
    if not (several or frame.codes):
        return
    table, tests = frame.table, Tests(frame)
    placed, start, end = timed(table), whole(table, "start_ns"), whole(table, "end_ns")
    turns, in_order = np.zeros(len(table), np.int64), np.sort(start[placed])
    for level in tests.levels(tests.everything)[1]:
        if len(at := level[placed[level]]):
            turns[at] = separation.returns(start[at], end[at], in_order).searchsorted(start[at], "right")
    if several:
        sources = coded(table["source"])
        begins = separation.input_breaks(sources[placed], start[placed], end[placed])
        # Nothing says that a file without start times ran together with another.
        inputs = np.where(present(table, "start_ns"), begins.searchsorted(start, "right"), len(begins) + sources)
        turns += inputs * (turns.max(initial=0) + 1)
        frame.codes[_SOURCE] = by_row(frame, sources)
    frame.codes[_TURN] = by_row(frame, turns)


def stated_load(frame: Frame) -> Tags:
    """Return the tags that state these requests' load, of those in which the run's levels differ."""
    values = {name: pc.unique(frame.tag(name)).to_pylist() for name in LOAD_AMOUNTS if name in frame.codes}
    return {name: own[0] for name, own in values.items() if len(own) == 1 and own[0] is not None}


class Tests:
    """Its methods take and return indices into the frame's table."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._placed = frame, timed(frame.table)
        self._n, self._start, self._end = (whole(frame.table, name) for name in ("n", "start_ns", "end_ns"))
        self.everything = np.arange(len(self._n))

    def _codes(self, name: str, at: Ints) -> Ints:
        codes = self._frame.codes
        if name == _WRITER and name not in codes and len(self._frame.members) > 1:
            codes[name] = coded(pa.chunked_array(self._frame.stored(name)))
        return codes[name][self._n[at]] if name in codes else np.zeros(len(at), np.int64)

    def levels(self, at: Ints) -> tuple[list[str], list[Ints]]:
        """Return the fewest load tags that tell the levels apart, and the levels."""
        loads = {name: self._codes(name, at) for name in LOAD_TAGS if name in self._frame.codes}
        values = {name: _distinct(codes[codes > 0]) for name, codes in loads.items()}
        tags, found = [], [at]
        for name in sorted(loads, key=lambda name: -values[name]):
            if separation.is_sweep(values[name], len(at)):
                finer = [part for level in found for part in _split(level, self._codes(name, level))]
                if len(finer) > len(found):
                    tags.append(name)
                    found = finer
        return tags, found

    def breaks(self, at: Ints) -> Breaks:
        at = at[self._placed[at]]
        return separation.breaks(self._start[at], self._end[at], len(at), lambda: self._codes(_WRITER, at))

    def in_turn(self, at: Ints) -> list[Ints]:
        """Return the tests that ran at different times, in order."""
        return [
            test
            for turn in _split(at, self._codes(_TURN, at))
            for test in _split(turn, self.breaks(turn).until.searchsorted(self._start[turn], "right"))
        ]

    def each(self, at: Ints) -> list[Ints]:
        return [test for level in self.levels(at)[1] for test in self.in_turn(level)]

    def unpooled(self) -> Unpooled | None:
        tags, levels = self.levels(self.everything)
        tests = [self.in_turn(level) for level in levels]
        by = [*self._frame.settings["by"], *tags]
        if repeated := [own for own in tests if len(own) > 1]:
            by.append("source" if all(map(self._are_inputs, repeated)) else TEST_NUMBER)
        by = list(dict.fromkeys(by))
        if tags:
            return separation.sweep(len(levels), by)
        return separation.apart(len(tests[0]), self._idle_ns(tests[0]), by) if repeated else None

    def _are_inputs(self, tests: list[Ints]) -> bool:
        sources = [self._codes(_SOURCE, test) for test in tests]
        return sum(map(_distinct, sources)) == _distinct(np.concatenate(sources)) == len(tests)

    def _idle_ns(self, tests: list[Ints]) -> int | None:
        placed = [test[self._placed[test]] for test in tests]
        if not all(map(len, placed)):
            return None
        first, last = np.array([(self._start[at].min(), self._end[at].max()) for at in placed]).T
        since, until = separation.pauses(first, last)
        return int((until - since).sum())


def unpooled(frame: Frame) -> Unpooled | None:
    return Tests(frame).unpooled()


def is_sweep_of_inputs(frame: Frame) -> bool:
    """Whether each level of a sweep comes from one input, so that no rate rests on two clocks."""
    tests, sources = Tests(frame), coded(frame.table["source"])
    tags, found = tests.levels(tests.everything)
    return bool(tags) and all(_distinct(sources[level]) == 1 for level in found)


def number(frame: Frame, by: Sequence[str]) -> None:
    """If `by` names the tag TEST_NUMBER, give it its values: from 1, within each group of the other tags."""
    if TEST_NUMBER not in by or TEST_NUMBER in frame.tag_names():
        return
    tests, numbers = Tests(frame), np.zeros(len(frame.table), np.int64)
    groups = [at for _, at in frame.places([name for name in by if name != TEST_NUMBER])]
    for group in groups or [tests.everything]:
        for count, at in enumerate(tests.in_turn(group), 1):
            numbers[at] = count
    found = by_row(frame, numbers)
    frame.looked_up[TEST_NUMBER] = pa.chunked_array([pa.array(found, mask=found == 0).cast(pa.string())])


def levels(frame: Frame) -> list[str]:
    """Return the tags by which to show separate tests one by one, if there are some and they are few."""
    tests = Tests(frame)
    if not (why := tests.unpooled()) or len(tests.each(tests.everything)) > separation.FEW_LEVELS:
        return []
    number(frame, why.by)
    return why.by
