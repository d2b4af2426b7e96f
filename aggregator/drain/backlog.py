"""Count a run's backlog: in this process, in shards, or on a cluster.

A drain claims a unit, has it counted, and lets the claim go once its rows are stored. If the drain dies, the kernel
frees its claims and another drain takes them. The scheduler retries a unit that fails, here or in a shard.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection

import pyarrow as pa

from aggregator.counting import units
from aggregator.counting.units import CacheUse, Piece, Stalled
from aggregator.drain.cluster import Cluster
from aggregator.drain.run_folder import RunFolder
from aggregator.model.options import shard_blocks
from aggregator.store import journal
from aggregator.store.files import Lock
from aggregator.store.journal import Unit
from aggregator.store.ledger import Ledger
from shards import unpatched
from shards.errors import describe, is_fault
from shards.pool import scheduler
from shards.pool.processes import Outcome, Pool
from shards.pool.scheduler import Attempt, Scheduler, Work, Workers

log = logging.getLogger("tokenlane")

# Another drain that holds a claim for this long may be stopped. Counting its unit too does no harm.
_CLAIM_PATIENCE_S = 30.0
_TICK_S = 0.05


class Stop(Exception):
    """Raised by a `pause` to leave a unit uncounted."""


def _piece(attempt: Attempt[Unit]) -> Piece:
    unit = attempt.work.key
    if attempt.cause:
        log.warning("record %d is marked as uncounted: %s", unit.first + attempt.start + 1, attempt.cause)
    return Piece(unit, attempt.start, attempt.stop, attempt.cause, attempt.failures >= 2 * scheduler.STRIKES)


class Drain:
    def __init__(
        self,
        folder: RunFolder,
        only: Collection[str] | None = None,
        pause: Callable[[], None] | None = None,
        workers: Workers | None = None,
        local: bool = False,
        cache: CacheUse | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        """`local` keeps all counting in this thread; `workers` keeps all of it out. `cache` is added to.

        `ledger` is that of an earlier drain, which saves reading the whole run again.
        """
        self._cache = cache or CacheUse()
        self.folder = folder
        self.ledger = ledger or Ledger(folder.part(only))
        self.trouble: str | None = None  # why rows cannot be stored
        self.shards = 0  # that it started
        self._pause = pause
        self._workers = workers
        settings = folder.settings
        self._local = local or (settings["shards"] == 0 and not settings["dask"] and not workers)
        # A runner's `cpus` place its lane too, and are no reason to wait for shards over a small backlog.
        pinned = settings["cpus"] and not folder.embedded
        self._helps = self._local or not (workers or settings["shards"] or settings["dask"] or pinned)
        self._queue: deque[Unit] = deque()
        self._scheduler = Scheduler(self._claim, units.TASK, _piece)
        self._claimed: dict[Unit, Lock | None] = {}
        self._refused: dict[Unit, float] = {}  # since when another drain has held each claim
        self._wanted: set[Unit] | None = None  # all that come, if it follows
        self._left = 0  # units, as of the last refresh
        self._sized = False  # whether shards have been weighed for the present queue
        self._wary = False  # a unit's last drain died, perhaps of that unit

    def run(
        self, stop: Callable[[], bool], follow: bool = False, watch: Callable[[Ledger], None] | None = None
    ) -> None:
        """Count what is there now or, with `follow`, until every writer has ended. Return early on `stop()`."""
        try:
            self._refresh(watch)
            if not follow:
                self._wanted = set(self.ledger.pending)
            while (self._left or (follow and not self.ledger.ended)) and not self.trouble and not stop():
                self._step()
                idle = not (self._queue or self._claimed)
                if idle or time.monotonic() - self._refreshed > 0.5:
                    self._refresh(watch)
        except Stop:
            pass
        except scheduler.Hopeless as error:
            self.trouble = str(error)
        finally:
            if self._workers:
                self._workers.close()
            for unit in list(self._claimed):
                self._release(unit)
        self._refresh(watch)

    def _refresh(self, watch: Callable[[Ledger], None] | None) -> None:
        self.ledger.refresh()
        for account in self.ledger.accounts.values():
            account.tidy(self.folder.manifest.keep_text)
        backlog = [unit for unit in self.ledger.pending if self._wanted is None or unit in self._wanted]
        self._queue = deque(unit for unit in backlog if unit not in self._claimed)
        self._refused = {unit: self._refused[unit] for unit in self._refused.keys() & backlog}
        self._left = len(backlog)
        self._sized = False
        self._refreshed = time.monotonic()
        if watch:
            watch(self.ledger)

    def _step(self) -> None:
        if not (self._workers or self._local or self._sized) and (self._queue or self._scheduler.retries):
            self._workers = self._start()
            self._sized = True
        workers = self._workers
        if workers:
            self._scheduler.feed(workers)
        # While shards load, this process counts, if it has the tokenizer or has no shards to wait for.
        free = not workers or (not workers.ready and self.folder.loaded and not self._claimed)
        attempt = self._scheduler.next() if free and self._helps else None
        if attempt:
            if self._wary:
                self._scheduler.retries.append(attempt)
                self._helps = self._sized = False
            else:
                self._settle(self._count_here(attempt))
        if workers:
            for outcome in workers.poll(0 if attempt else _TICK_S):
                self._settle(outcome)
        elif not attempt:
            unpatched.sleep(_TICK_S if not self._refused or self._wanted is None else 0.002)

    def _count_here(self, attempt: Attempt[Unit]) -> Outcome:
        counter = self.folder.counter()
        try:
            return Outcome(attempt, counter.run(_piece(attempt), self._pause))
        except BaseException as error:
            if isinstance(error, Stop) or not is_fault(error):
                raise
            return Outcome(attempt, error=describe(error))

    def _start(self) -> Workers | None:
        folder = self.folder
        settings = folder.settings
        if settings["dask"]:
            return Cluster(settings["dask"], folder.job)
        wanted = scheduler.worth(sum(unit.work for unit in self._queue), folder.slow)
        if self._helps and wanted < 2:
            return None
        blocks = shard_blocks(settings)
        if settings["shards"] is None:
            # A follower cannot know how much is to come.
            blocks = scheduler.affordable(blocks, len(blocks) if self._wanted is None else wanted)
        if self._helps and len(blocks) == 1 and blocks[0].threads == 1:
            return None
        self.shards = len(blocks)
        log.info("counting in %d shards", self.shards)
        return Pool(blocks, units.SETUP, folder.job)

    def _with_next(self, unit: Unit) -> Unit:
        """A drain that works alone and at full speed takes several as one, since each file of rows has a fixed cost."""
        most = 0 if self._workers or self._pause or self.folder.slow or self._refused else journal.LARGEST_UNIT
        while both := self._queue and journal.joined(unit, self._queue[0], most):
            unit = both
            self._queue.popleft()
        return unit

    def _claim(self) -> Work[Unit] | None:
        while self._queue:
            first = self._queue.popleft()
            unit = self._with_next(first)
            account = self.ledger.accounts[unit.writer]
            try:
                abandoned = account.rows.was_claimed(unit.first)
                claim = account.rows.claim(unit.first)
            except OSError as error:
                self.trouble = describe(error)
                return None
            now = time.monotonic()
            if claim or now - self._refused.setdefault(first, now) > _CLAIM_PATIENCE_S:
                self._claimed[unit] = claim
                if not self._counted(unit):
                    self._wary |= bool(abandoned and claim) and not self._local
                    return Work(unit, unit.count, unit.work)
                self._release(unit)
        return None

    def _counted(self, unit: Unit) -> bool:
        account = self.ledger.accounts[unit.writer]
        account.list_rows()
        return account.covers(unit)

    def _release(self, unit: Unit) -> None:
        if claim := self._claimed.pop(unit):
            self.ledger.accounts[unit.writer].rows.unclaim(unit.first, claim)

    def _settle(self, outcome: Outcome) -> None:
        work = self._scheduler.settle(outcome)
        if not work.finished:
            return
        unit = work.key
        values = work.results
        if stalled := [value for value in values if isinstance(value, Stalled)]:
            if not self._counted(unit):  # else another drain has counted it and deleted its text
                self.trouble = stalled[0].reason
        elif len(values) == 1:
            self._cache.add(values[0])
        else:
            try:
                units.store_rows(self.folder.job, unit, pa.concat_tables(values))
            except OSError as error:
                self.trouble = describe(error)
        self._release(unit)
