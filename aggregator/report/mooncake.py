"""A run as a trace with no text, in the format of Mooncake's FAST '25 release."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count

import numpy as np
import pyarrow as pa
from msgspec import Struct

from aggregator.report.row_set import batches
from aggregator.store import reuse
from aggregator.store.columns import shifts, whole
from aggregator.store.union import Member
from shards.engines.prints import STEP

_COLUMNS = ["isl", "osl", "start_ns", "clock_offset_ns", "marks", "prompt_hash", "cache_scope", "source"]


class Line(Struct):
    timestamp: int  # in milliseconds
    input_length: int
    output_length: int
    hash_ids: list[int]


class _Request(Struct, gc=False):
    start_ns: int
    isl: int
    osl: int
    hashes: reuse.Words | None  # one for each block; None if its tokens are not known


class Trace:
    def __init__(self, members: list[Member], block: int) -> None:
        self._block = block
        self._requests: list[_Request] = []
        self.left_out = 0  # for lack of a start or an ISL
        for rows in batches(members, _COLUMNS):
            self._add(rows)
        self._requests.sort(key=lambda request: request.start_ns)
        self.unshared = sum(request.hashes is None for request in self._requests)

    def _add(self, rows: pa.Table) -> None:
        starts = whole(rows, "start_ns") + shifts(rows)
        for row, start, scope in zip(rows.to_pylist(), starts.tolist(), reuse.scopes(rows), strict=True):
            isl = row["isl"]
            if row["start_ns"] is None or isl is None:
                self.left_out += 1
                continue
            hashes = None
            if row["prompt_hash"] is not None:
                # A block takes the first hash that covers all of it: a mark, or that of the whole prompt.
                covering = row["marks"][: isl // STEP * 8] + row["prompt_hash"].to_bytes(8, "little")
                ends = np.minimum(np.arange(self._block, isl + self._block, self._block, np.uint64), isl)
                hashes = np.frombuffer(covering, np.uint64)[(ends - 1) // STEP] ^ ends ^ scope
            self._requests.append(_Request(start, isl, row["osl"] or 0, hashes))

    def lines(self) -> Iterator[Line]:
        """Ids are numbered as they first appear."""
        numbers = count()
        ids: dict[int, int] = defaultdict(numbers.__next__)
        for request in self._requests:
            if request.hashes is None:
                own = [next(numbers) for _ in range(0, request.isl, self._block)]
            else:
                own = [ids[it] for it in request.hashes.tolist()]
            yield Line((request.start_ns - self._requests[0].start_ns) // 10**6, request.isl, request.osl, own)
