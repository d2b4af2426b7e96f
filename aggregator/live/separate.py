"""Notice, in bounded memory, when the rows so far are a sweep or separate tests, as in a reused run directory."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.model import separation
from aggregator.model.columns import Ints, tag_values, timed, whole
from aggregator.model.separation import LOAD_TAGS, TEST_NUMBER, Unpooled
from shards import gil

_MOST_STRETCHES = 1024  # for each writer


class Tests:
    """It keeps the values of the load tags, and the stretches of time in which each writer had a request in flight."""

    def __init__(self) -> None:
        self._loads: dict[str, set[str]] = {}
        self._stretches: dict[str, tuple[Ints, Ints]] = {}
        self._requests = self._placed = 0

    def add(self, rows: pa.Table, evaluated: pa.Table) -> None:
        """`rows` are of one writer."""
        self._requests += len(rows)
        for tags in rows["tags"].chunks:
            for name in gil.sharing(set(pc.unique(tags.keys).to_pylist()).intersection(LOAD_TAGS)):
                if len(values := self._loads.setdefault(name, set())) <= separation.MOST_LEVELS:
                    values.update(pc.unique(tag_values(tags, name)).drop_null().to_pylist())
        if (placed := timed(evaluated)).any():
            self._placed += int(placed.sum())
            self._join(rows["writer"][0].as_py(), *(whole(evaluated, name)[placed] for name in ("start_ns", "end_ns")))

    def _join(self, writer: str, start: Ints, end: Ints) -> None:
        if known := self._stretches.get(writer):
            start, end = np.append(known[0], start), np.append(known[1], end)
        since, until = separation.pauses(start, end)
        longest = np.sort((until - since).argsort()[-_MOST_STRETCHES:])
        kept = longest[(until - since)[longest] >= separation.NEGLIGIBLE_NS]
        self._stretches[writer] = np.append(start.min(), until[kept]), np.append(since[kept], end.max())

    def unpooled(self) -> Unpooled | None:
        levels = {name: len(self._loads.get(name, ())) for name in LOAD_TAGS}
        if sweeps := [name for name, count in levels.items() if separation.is_sweep(count, self._requests)]:
            tag = max(sweeps, key=levels.__getitem__)
            return separation.sweep(levels[tag], [tag])
        if not self._stretches:
            return None
        starts, ends = zip(*self._stretches.values(), strict=True)
        writers = np.repeat(np.arange(len(starts)), list(map(len, starts)))
        found = separation.breaks(np.concatenate(starts), np.concatenate(ends), self._placed, lambda: writers)
        return separation.apart(len(found.until) + 1, found.idle_ns, [TEST_NUMBER]) if len(found.until) else None
