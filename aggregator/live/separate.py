"""Notice, in bounded memory, when the rows so far are a sweep or separate tests, as in a reused run directory."""

import numpy as np
import pyarrow as pa

from aggregator.figures.separation import LOAD_TAGS, Tests, Traffic, Unpooled, load_tags
from aggregator.store.columns import whole
from aggregator.store.union import Origins

_KEPT = 2048  # rows
# The latest rows may lack requests that started among them, and are still in flight or not yet counted.
_UNSETTLED = 512


class Latest:
    """It applies the report's rule to the requests that ended last, and remembers what it found among earlier ones."""

    def __init__(self) -> None:
        self.origins: Origins = {}
        self._rows: pa.Table | None = None
        self._earlier: Unpooled | None = None

    def add(self, rows: pa.Table, evaluated: pa.Table) -> None:
        if self._earlier:
            return
        new = evaluated.select(["start_ns", "end_ns", "e2e_ms"]).append_column("writer", rows["writer"])
        for name, values in load_tags(rows["tags"]).items():
            new = new.append_column(name, values)
        known = new if self._rows is None else pa.concat_tables([self._rows, new], promote_options="default")
        self._rows = known.combine_chunks()
        if len(known) >= 2 * _KEPT:
            self._rows = self._rows.take(whole(known, "end_ns").argsort(kind="stable"))
            self._earlier = self._among(len(known) - _UNSETTLED)
            self._rows = self._rows.slice(len(known) - _KEPT)

    def _among(self, count: int) -> Unpooled | None:
        assert self._rows is not None
        tags = {name: self._rows[name] for name in LOAD_TAGS if name in self._rows.column_names}
        return Tests.of(Traffic.of(self._rows, self.origins, tags)).unpooled(np.arange(count), ())

    def unpooled(self) -> Unpooled | None:
        return self._earlier or (None if self._rows is None else self._among(len(self._rows)))
