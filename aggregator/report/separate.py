"""Find the separate tests among a frame's requests: the levels of a sweep, and tests that ran at different times."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures import separation
from aggregator.figures.separation import LOAD_AMOUNTS, LOAD_TAGS, MEASURED, TEST_NUMBER, Tests, Traffic, Unpooled
from aggregator.report.frame import Frame, Tags
from aggregator.store.columns import Floats, Ints, whole
from aggregator.store.union import origins

_SURVEYED = "surveyed"  # the key of `Frame.codes` that has each row's index in `Frame.tests`


def by_row(frame: Frame, values: Ints) -> Ints:
    places = whole(frame.table, "n")
    found = np.zeros(places.max(initial=0) + 1, np.int32)
    found[places] = values
    return found


def survey(frame: Frame) -> None:
    """Find the tests. It comes before any selection, which could hide a request that ran between two others."""
    rows = frame.table.select(["start_ns", "end_ns", "e2e_ms"])
    if len(frame.members) > 1:
        rows = rows.append_column("writer", pa.chunked_array(frame.stored("writer")).take(frame.table["n"]))
    tags = {name: frame.tag(name) for name in frame.tag_names().intersection(LOAD_TAGS)}
    frame.tests = Tests.of(Traffic.of(rows, origins(frame.members), tags))
    frame.codes[_SURVEYED] = by_row(frame, np.arange(len(rows)))


def _surveyed(frame: Frame) -> tuple[Tests, Ints]:
    assert frame.tests
    return frame.tests, frame.codes[_SURVEYED][whole(frame.table, "n")]


def each(frame: Frame, groups: list[Ints] | None = None) -> list[Ints]:
    """Return each test of the frame, or of each of its groups. All are indices into its table."""
    tests, at = _surveyed(frame)
    parts = [at[group] for group in groups] if groups else [at]
    return [at.searchsorted(test) for part in parts for test in tests.each(part)]


def stated_load(frame: Frame) -> Tags:
    """Return the tags that state these requests' load, of those in which the run's levels differ."""
    varying = _surveyed(frame)[0].requests.tags
    values = {name: pc.unique(frame.tag(name)).to_pylist() for name in LOAD_AMOUNTS if name in varying}
    return {name: own[0] for name, own in values.items() if len(own) == 1 and own[0] is not None}


def unpooled(frame: Frame) -> Unpooled | None:
    tests, at = _surveyed(frame)
    return tests.unpooled(at, frame.settings["by"])


def is_sweep_of_inputs(frame: Frame) -> bool:
    """Whether each level of a sweep comes from one input, so that no rate rests on two clocks."""
    tests, at = _surveyed(frame)
    tags, found = tests.requests.levels(at)
    return bool(tags) and all(tests.sources(level) == 1 for level in found)


def derive(frame: Frame, names: Sequence[str]) -> None:
    """Give their values to the derived tags among `names`. Tests are numbered within each group of the others."""
    wanted = set(names) - frame.tag_names()
    tests, at = _surveyed(frame)
    if MEASURED in wanted:
        _set_tag(frame, MEASURED, tests.measured(at))
    if TEST_NUMBER in wanted:
        numbers = np.zeros(len(at))
        groups = [group for _, group in frame.places([name for name in names if name != TEST_NUMBER])]
        for group in groups or [np.arange(len(at))]:
            for number, test in enumerate(tests.in_turn(at[group]), 1):
                numbers[at.searchsorted(test)] = number
        _set_tag(frame, TEST_NUMBER, numbers)


def _set_tag(frame: Frame, name: str, values: Floats) -> None:
    places = whole(frame.table, "n")
    found = np.full(places.max(initial=0) + 1, np.nan)
    found[places] = values
    frame.looked_up[name] = pa.chunked_array([pa.array(found, mask=np.isnan(found)).cast(pa.string())])


def levels(frame: Frame) -> list[str]:
    """Return the tags by which to show separate tests one by one, if there are some and they are few."""
    why = unpooled(frame)
    if not why or len(each(frame)) > separation.FEW_LEVELS:
        return []
    derive(frame, why.by)
    return why.by
