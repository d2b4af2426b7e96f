"""A run as a trace with no text, in the format of Mooncake's FAST '25 release."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import pyarrow as pa
from msgspec import Struct

from aggregator.report.row_set import batches
from aggregator.store import reuse
from aggregator.store.columns import present, shifts, whole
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
        marks, starts = reuse.words(rows["marks"])
        scopes = reuse.scopes(rows)
        prompts = whole(rows, "prompt_hash")
        is_known = present(rows, "prompt_hash")
        usable = present(rows, "start_ns") & present(rows, "isl")
        self.left_out += len(rows) - int(usable.sum())
        facts = np.column_stack([whole(rows, "start_ns") + shifts(rows), whole(rows, "isl"), whole(rows, "osl")])
        for at in np.flatnonzero(usable):
            start, isl, osl = facts[at].tolist()
            hashes = None
            if is_known[at]:
                # A block takes the first hash that covers all of it: a mark, or that of the whole prompt.
                covering = np.append(marks[starts[at] : starts[at] + isl // STEP], np.uint64(prompts[at]))
                ends = np.arange(self._block, isl + self._block, self._block).clip(max=isl)
                hashes = covering[(ends - 1) // STEP] ^ ends.astype(np.uint64) ^ scopes[at]
            self._requests.append(_Request(start, isl, osl, hashes))

    def lines(self) -> Iterator[Line]:
        """Ids are numbered as they first appear."""
        numbers = count()
        ids: dict[int, int] = {}
        for request in self._requests:
            if request.hashes is None:
                own = [next(numbers) for _ in range(0, request.isl, self._block)]
            else:
                own = [ids[it] if it in ids else ids.setdefault(it, next(numbers)) for it in request.hashes.tolist()]
            yield Line((request.start_ns - self._requests[0].start_ns) // 10**6, request.isl, request.osl, own)
