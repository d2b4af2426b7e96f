"""How many shards a job gets, and what each does next.

Work that fails is tried again, and then by halves, until the one item that kills shards is found. That item is sent
once more with its `cause`, so that the task marks it and does not count it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import psutil

from shards.errors import WorkerFailed
from shards.pool.cores import Block
from shards.pool.processes import Outcome

K = TypeVar("K")

# A shard takes some seconds to load a tokenizer, so each must have about that much work.
_BYTES_A_SLOW_SHARD = 4 << 20
_BYTES_A_FAST_SHARD = 96 << 20
_MEMORY_A_SHARD = 1 << 30
# A kill from outside is no fault of an item's: one alone must fail this often before it is marked.
STRIKES = 3


class Workers(Protocol):
    @property
    def ready(self) -> bool: ...

    @property
    def idle(self) -> int: ...

    def submit(self, key: Any, task: str, argument: Any, limit_s: float) -> None: ...

    def poll(self, timeout: float) -> list[Outcome]: ...

    def close(self) -> None: ...


def worth(size: int, slow: bool) -> int:
    """Return how many shards would gain time on `size` bytes. `slow` says that the reference counts."""
    return size // (_BYTES_A_SLOW_SHARD if slow else _BYTES_A_FAST_SHARD)


def affordable(blocks: list[Block], wanted: int) -> list[Block]:
    """Keep as many of the wanted blocks as memory allows, and at least one."""
    return blocks[: max(1, min(wanted, psutil.virtual_memory().available // _MEMORY_A_SHARD))]


class Hopeless(WorkerFailed):
    """An item cannot even be marked."""


class Work(msgspec.Struct, Generic[K]):
    """`count` items that take `size` bytes, such as a unit's records or some lines of a file."""

    key: K
    count: int
    size: int
    done: int = 0
    values: dict[int, Any] = {}  # what the task returned for each range, by the range's start

    @property
    def finished(self) -> bool:
        return self.done == self.count

    @property
    def results(self) -> list[Any]:
        return [self.values[start] for start in sorted(self.values)]


class Attempt(msgspec.Struct, Generic[K]):
    work: Work[K]
    start: int
    stop: int
    failures: int = 0
    cause: str | None = None


class Scheduler(Generic[K]):
    def __init__(self, take: Callable[[], Work[K] | None], task: str, argument: Callable[[Attempt[K]], Any]) -> None:
        """`take` returns new work, if there is any now. `argument` makes what the task gets."""
        self._take = take
        self._task = task
        self._argument = argument
        self.retries: deque[Attempt[K]] = deque()

    def next(self) -> Attempt[K] | None:
        if self.retries:
            return self.retries.popleft()
        work = self._take()
        return Attempt(work, 0, work.count) if work else None

    def feed(self, workers: Workers) -> None:
        while workers.idle:
            attempt = self.next()
            if not attempt:
                return
            limit_s = 60 + attempt.work.size / 1e5  # ten times what the slowest engine needs
            workers.submit(attempt, self._task, self._argument(attempt), limit_s)

    def settle(self, outcome: Outcome) -> Work[K]:
        """Take in what became of an attempt, and return its work."""
        attempt: Attempt[K] = outcome.key
        work = attempt.work
        size = attempt.stop - attempt.start
        if not outcome.error:
            work.values[attempt.start] = outcome.value
            work.done += size
            return work
        attempt.failures += 1
        if size > 1 and (attempt.failures > 1 or size < work.count):
            middle = attempt.start + size // 2
            self.retries += Attempt(work, attempt.start, middle), Attempt(work, middle, attempt.stop)
        elif attempt.failures > 3 * STRIKES:
            raise Hopeless(f"an input cannot even be marked as uncounted: {outcome.error}")
        else:
            attempt.cause = outcome.error if attempt.failures >= STRIKES else None
            self.retries.append(attempt)
        return work


def in_order(
    workers: Workers,
    works: Iterator[Work[K]],
    task: str,
    argument: Callable[[Attempt[K]], Any],
    most: int,
    stop: Callable[[], bool] = lambda: False,
) -> Iterator[Any]:
    """Yield what the task returns, in the order of the items. At most `most` works wait for the earliest."""
    order: deque[Work[K]] = deque()

    def take() -> Work[K] | None:
        work = next(works, None) if len(order) < most else None
        if work:
            order.append(work)
        return work

    feeder = Scheduler(take, task, argument)
    while not stop():
        feeder.feed(workers)
        if workers.idle and not order:  # so there was no more to take
            return
        for outcome in workers.poll(0.05):
            feeder.settle(outcome)
        while order and order[0].finished:
            yield from order.popleft().results
