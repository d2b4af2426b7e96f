"""Notice, in bounded memory, when the rows so far are a sweep or separate tests, as in a reused run directory."""

import numpy as np
import pyarrow as pa

from aggregator.figures.separation import Tests, Unpooled, with_load_tags
from aggregator.store.columns import whole
from aggregator.store.union import Origins

_KEPT = 2048  # rows
# The latest rows may lack requests that started among them, and are still in flight or not yet counted.
_UNSETTLED = 512


class Latest:
    """It applies the report's rule to the requests that ended last, and remembers what it found among earlier ones."""

    def __init__(self) -> None:
        self.origins: Origins = {}
        self._rows = pa.table({})
        self._earlier: Unpooled | None = None

    def add(self, rows: pa.Table, evaluated: pa.Table) -> None:
        if self._earlier:
            return
        new = evaluated.select(["start_ns", "end_ns", "e2e_ms"]).append_column("writer", rows["writer"])
        known = pa.concat_tables([self._rows, with_load_tags(new, rows["tags"])], promote_options="default")
        self._rows = known.combine_chunks()
        if len(known) >= 2 * _KEPT:
            self._rows = self._rows.take(whole(known, "end_ns").argsort(kind="stable"))
            self._earlier = self._among(len(known) - _UNSETTLED)
            self._rows = self._rows.slice(len(known) - _KEPT)

    def _among(self, count: int) -> Unpooled | None:
        return Tests.of(self._rows, self.origins).unpooled(np.arange(count), ())

    def unpooled(self) -> Unpooled | None:
        """Call this after `add`, if only of an empty table."""
        return self._earlier or self._among(len(self._rows))
