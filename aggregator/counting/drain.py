"""Count a run's backlog: in this process, in shards, or on a cluster.

A drain claims a unit, has it counted, and lets the claim go once its rows are stored. If the drain dies, the kernel
frees its claims and another drain takes them. If a shard dies, the unit is tried again, and then by halves, until
the one record that kills shards is found and marked. A unit that raises in this process is searched likewise.
"""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, Protocol

import msgspec
import psutil
import pyarrow as pa

from aggregator.counting import units
from aggregator.counting.run_folder import Setup
from aggregator.counting.units import CacheUse, Piece, Stalled
from aggregator.store.files import Lock
from aggregator.store.journal import Unit
from aggregator.store.ledger import Ledger
from shards.errors import describe, is_fault
from shards.pool import cores
from shards.pool.processes import Outcome, Pool

log = logging.getLogger("tokenlane")

# A shard takes some seconds to load a tokenizer, so each must have about that much work.
_BYTES_A_SHARD = {"reference": 4 << 20, "fast": 96 << 20}
_MEMORY_A_SHARD = 1 << 30
# A kill from outside is no fault of a record's: one alone must fail this often before it is marked.
_STRIKES = 3
# Another drain that holds a claim for this long may be stopped. Counting its unit too does no harm.
_CLAIM_PATIENCE_S = 30.0
_TICK_S = 0.05


class Workers(Protocol):
    @property
    def ready(self) -> bool: ...

    @property
    def idle(self) -> int: ...

    def submit(self, key: Any, task: str, argument: Any, limit_s: float) -> None: ...

    def poll(self, timeout: float) -> list[Outcome]: ...

    def close(self) -> None: ...


class Stop(Exception):
    """Raised by a `pause` to leave a unit uncounted."""


class _Claimed(msgspec.Struct):
    claim: Lock | None
    tables: dict[int, pa.Table] = {}  # of its pieces, by their start
    done: int = 0


class _Attempt(msgspec.Struct, eq=False):
    piece: Piece
    claimed: _Claimed
    failures: int = 0


class Drain:
    def __init__(
        self,
        setup: Setup,
        only: Collection[str] | None = None,
        pause: Callable[[], None] | None = None,
        workers: Workers | None = None,
        local: bool = False,
        cache: CacheUse | None = None,
    ) -> None:
        """`local` keeps all counting in this thread; `workers` keeps all of it out. `cache` is added to."""
        self._cache = cache or CacheUse()
        self.setup, self.ledger = setup, Ledger(setup.part(only))
        self.trouble: str | None = None  # why rows cannot be stored
        self._pause, self._workers = pause, workers
        settings = setup.settings
        self._local = local or (settings.shards == 0 and not settings.dask and not workers)
        # A runner's `cpus` place its lane too, and are no reason to wait for shards over a small backlog.
        pinned = settings.cpus and not setup.embedded
        self._helps = self._local or not (workers or settings.shards or settings.dask or pinned)
        self._queue: deque[Unit] = deque()
        self._retries: deque[_Attempt] = deque()
        self._claimed: dict[Unit, _Claimed] = {}
        self._refused: dict[Unit, float] = {}
        self._limits: dict[str, int] | None = None
        self._left = 0  # units, as of the last refresh
        self._sized = False  # whether shards have been weighed for the present queue
        self._wary = False  # a unit's last drain died, perhaps of that unit
        self._refreshed = -math.inf

    def run(
        self, stop: Callable[[], bool], follow: bool = False, watch: Callable[[Ledger], None] | None = None
    ) -> None:
        """Count what is there now or, with `follow`, until every writer has ended. Return early on `stop()`."""
        try:
            self._refresh(watch)
            if not follow:
                self._limits = {name: account.writer.written for name, account in self.ledger.accounts.items()}
            while (self._left or (follow and not self.ledger.ended)) and not self.trouble and not stop():
                self._step()
                idle = not (self._queue or self._retries or self._claimed)
                if idle or time.monotonic() - self._refreshed > 0.5:
                    self._refresh(watch)
        except Stop:
            pass
        finally:
            if self._workers:
                self._workers.close()
            for unit in list(self._claimed):
                self._release(unit)
        self._refresh(watch)

    def _refresh(self, watch: Callable[[Ledger], None] | None) -> None:
        self.ledger.refresh()
        for account in self.ledger.accounts.values():
            account.tidy(self.setup.manifest.keep_text)
        limits = self._limits
        backlog = [unit for unit in self.ledger.pending if limits is None or unit.first < limits.get(unit.writer, 0)]
        self._queue = deque(unit for unit in backlog if unit not in self._claimed)
        self._refused = {unit: self._refused[unit] for unit in backlog if unit in self._refused}
        self._left, self._sized, self._refreshed = len(backlog), False, time.monotonic()
        if watch:
            watch(self.ledger)

    def _step(self) -> None:
        if not (self._workers or self._local or self._sized) and (self._queue or self._retries):
            self._workers, self._sized = self._start(), True
        workers, worked = self._workers, False
        while workers and workers.idle and (attempt := self._next()):
            limit = 60 + attempt.piece.unit.work / 1e5  # ten times what the slowest engine needs
            workers.submit(attempt, "aggregator.counting.units:run", attempt.piece, limit)
        # While shards load, this process counts, if it has the tokenizer or has no shards to wait for.
        free = not workers or (not workers.ready and self.setup.loaded and not self._claimed)
        if free and self._helps and (attempt := self._next()):
            worked = True
            if self._wary:
                self._retries.append(attempt)
                self._helps = self._sized = False
            else:
                self._settle(self._count_here(attempt))
        if workers:
            for outcome in workers.poll(0 if worked else _TICK_S):
                self._settle(outcome)
        elif not worked:
            time.sleep(_TICK_S)

    def _count_here(self, attempt: _Attempt) -> Outcome:
        counter = self.setup.counter()
        try:
            return Outcome(attempt, counter.run(attempt.piece, self._pause))
        except BaseException as error:
            if isinstance(error, Stop) or not is_fault(error):
                raise
            return Outcome(attempt, error=describe(error))

    def _start(self) -> Workers | None:
        setup, settings = self.setup, self.setup.settings
        if settings.dask:
            from aggregator.counting.cluster import Cluster

            return Cluster(settings.dask, setup.job)
        wanted = sum(unit.work for unit in self._queue) // _BYTES_A_SHARD["reference" if setup.slow else "fast"]
        if self._helps and wanted < 2:
            return None
        blocks = cores.blocks(settings.cpus, settings.cores_per_shard, settings.shards)
        if settings.shards is None:
            room = psutil.virtual_memory().available // _MEMORY_A_SHARD
            # A follower cannot know how much is to come.
            blocks = blocks[: max(1, room if self._limits is None else min(room, wanted))]
        if self._helps and len(blocks) == 1 and blocks[0].threads == 1:
            return None
        return Pool(blocks, "aggregator.counting.units:UnitCounter", setup.job)

    def _next(self) -> _Attempt | None:
        if self._retries:
            return self._retries.popleft()
        while self._queue:
            unit = self._queue.popleft()
            account = self.ledger.accounts[unit.writer]
            try:
                abandoned = account.rows.was_claimed(unit.first)
                claim = account.rows.claim(unit.first)
            except OSError as error:
                self.trouble = describe(error)
                return None
            now = time.monotonic()
            if claim or now - self._refused.setdefault(unit, now) > _CLAIM_PATIENCE_S:
                self._claimed[unit] = _Claimed(claim)
                if not self._counted(unit):
                    self._wary |= bool(abandoned and claim) and not self._local
                    return _Attempt(Piece(unit, 0, unit.count), self._claimed[unit])
                self._release(unit)
        return None

    def _counted(self, unit: Unit) -> bool:
        account = self.ledger.accounts[unit.writer]
        account.spans = account.rows.spans()
        return account.covers(unit)

    def _release(self, unit: Unit) -> None:
        self._retries = deque(attempt for attempt in self._retries if attempt.piece.unit != unit)
        if claim := self._claimed.pop(unit).claim:
            self.ledger.accounts[unit.writer].rows.unclaim(unit.first, claim)

    def _settle(self, outcome: Outcome) -> None:
        attempt: _Attempt = outcome.key
        piece, unit = attempt.piece, attempt.piece.unit
        if self._claimed.get(unit) is not attempt.claimed:
            return
        if outcome.error:
            self._retry(attempt, outcome.error)
            return
        if isinstance(outcome.value, Stalled):
            if not self._counted(unit):  # else another drain has counted it and deleted its text
                self.trouble = outcome.value.reason
                return
        elif piece.whole:
            self._cache.add(outcome.value)
        else:
            claimed = attempt.claimed
            claimed.tables[piece.start] = outcome.value
            claimed.done += piece.stop - piece.start
            if claimed.done < unit.count:
                return
            try:
                units.land(self.setup.job, unit, pa.concat_tables(t for _, t in sorted(claimed.tables.items())))
            except OSError as error:
                self.trouble = describe(error)
        self._release(unit)

    def _retry(self, attempt: _Attempt, cause: str) -> None:
        piece = attempt.piece
        attempt.failures += 1
        size = piece.stop - piece.start
        if size > 1 and (attempt.failures > 1 or not piece.whole):
            middle = piece.start + size // 2
            for ends in ((piece.start, middle), (middle, piece.stop)):
                self._retries.append(_Attempt(Piece(piece.unit, *ends), attempt.claimed))
            return
        if attempt.failures > 3 * _STRIKES:
            self.trouble = f"record {piece.unit.first + piece.start + 1} cannot even be marked: {cause}"
        elif attempt.failures >= _STRIKES:
            log.warning("record %d is marked as uncounted: %s", piece.unit.first + piece.start + 1, cause)
            piece.blame, piece.unread = cause, attempt.failures >= 2 * _STRIKES
        self._retries.append(attempt)
