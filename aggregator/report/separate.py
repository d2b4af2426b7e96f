"""Find the separate tests among a row set's requests: the levels of a sweep, and tests that ran at different times."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures import separation
from aggregator.figures.separation import DERIVED_TAGS, LOAD_AMOUNTS, LOAD_TAGS, MEASURED, TEST_NUMBER, Tests, Unpooled
from aggregator.report.results import Tags
from aggregator.report.row_set import RowSet
from aggregator.store.columns import Floats, Ints, as_column, coded
from aggregator.store.union import origins


def survey(rows: RowSet) -> None:
    """Find the tests. It comes before any selection, which could hide a request that ran between two others."""
    own = rows.table.select(["start_ns", "end_ns", "e2e_ms"])
    if len(rows.members) > 1:
        own = own.append_column("writer", rows.column("writer"))
    for name in rows.known_tags.intersection(LOAD_TAGS):
        own = own.append_column(name, rows.tag(name))
    rows.tests = Tests.of(own, origins(rows.members))


def _surveyed(rows: RowSet) -> tuple[Tests, Ints]:
    assert rows.tests
    return rows.tests, rows.in_survey


def each(rows: RowSet, by: Sequence[str] = ()) -> list[Ints]:
    """Return each test of the rows, or of each of its groups. All are indices into its table."""
    tests, at = _surveyed(rows)
    parts = [at[group] for group in rows.places(by).values()] or [at]
    return [at.searchsorted(test) for part in parts for test in tests.each(part)]


def stated_load(rows: RowSet) -> Tags:
    """Return the tags that state these requests' load, of those in which the run's levels differ."""
    varying = _surveyed(rows)[0].requests.tags
    values = {name: pc.unique(rows.tag(name)).to_pylist() for name in LOAD_AMOUNTS if name in varying}
    return {name: own[0] for name, own in values.items() if len(own) == 1 and own[0] is not None}


def unpooled(rows: RowSet) -> Unpooled | None:
    tests, at = _surveyed(rows)
    return tests.unpooled(at, rows.settings["by"])


def is_sweep_of_inputs(rows: RowSet) -> bool:
    """Whether each level of a sweep comes from one input, so that no rate rests on two clocks."""
    tests, at = _surveyed(rows)
    tags, found = tests.requests.levels(at)
    return bool(tags) and all(tests.sources(level) == 1 for level in found)


def derive(rows: RowSet, names: Sequence[str]) -> None:
    """Give their values to the derived tags among `names`. Tests are numbered within each group of the others."""
    wanted = set(names) - rows.tag_names()
    tests, at = _surveyed(rows)
    if MEASURED in wanted:
        _set_tag(rows, MEASURED, tests.measured(at))
    if TEST_NUMBER in wanted:
        numbers = np.zeros(len(at))
        groups = rows.places([name for name in names if name != TEST_NUMBER])
        for part in [at[group] for group in groups.values()] or [at]:
            for number, test in enumerate(tests.in_turn(part), 1):
                numbers[at.searchsorted(test)] = number
        _set_tag(rows, TEST_NUMBER, numbers)


def _set_tag(rows: RowSet, name: str, values: Floats) -> None:
    found = np.full(rows.row_numbers.max(initial=0) + 1, np.nan)
    found[rows.row_numbers] = values
    rows.looked_up[name] = pa.chunked_array([as_column(found).cast(pa.string())])


def levels(rows: RowSet) -> list[str]:
    """Return the tags by which to show separate tests one by one, if there are some and they are few."""
    why = unpooled(rows)
    tests = each(rows) if why else []
    if not why or len(tests) > separation.FEW_LEVELS:
        return []
    by = why.by
    if TEST_NUMBER in by:  # the user's own names are better than a number, if they tell as much
        named = [name for name in sorted(rows.known_tags - {*LOAD_TAGS, "source"}) if _names_tests(rows, name, tests)]
        stated = [name for name in by if name not in DERIVED_TAGS]
        derive(rows, [MEASURED])
        for own in ([*named, *stated], [*named, *stated, MEASURED]):
            if named and len(rows.places(own)) == len(tests):
                return own
    derive(rows, by)
    return by


def _names_tests(rows: RowSet, tag: str, tests: list[Ints]) -> bool:
    """Tell whether a tag differs between tests, and never within one."""
    codes = coded(rows.tag(tag))
    return bool(np.ptp(codes)) and not any(np.ptp(codes[test]) for test in tests)
