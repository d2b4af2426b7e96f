"""A stand-in for the `BatchTokenizer` of MLPerf endpoints. It gives the same counts, and never imports that project."""

import asyncio
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import chain, takewhile
from typing import Any, Unpack

from aggregator.integrations.mlperf.inputs import Item, as_item, characters, count
from shards import gil
from shards.counter import TokenCounter
from shards.errors import TokenError
from shards.inputs import Noted
from shards.options import CountOptions, StrPath
from shards.pool import cores, scheduler
from shards.pool.preloaded import Preloaded
from shards.pool.scheduler import Attempt, Work

log = logging.getLogger("tokenlane")

_TASK = "aggregator.integrations.mlperf.inputs:count"
_BATCH_CHARS = 1 << 19
# One thread hands out all the text, and cannot keep more shards busy.
_MOST_SHARDS = 16


class BatchTokenizer(AbstractContextManager["BatchTokenizer"]):
    """Counts MLPerf's inputs: live batches in one thread of this process, and others in pinned shards.

    As in MLPerf, the tokenizer loads through transformers and may run the model's own code; `options` can change
    both. `n_workers` is the most shards: -1 for as many as fit, and 0 for none. `live_workers` is accepted and not
    needed, since one thread keeps up. Raises `SetupError` if the tokenizer cannot be used.
    """

    def __init__(
        self,
        tokenizer_name: StrPath,
        *,
        live_workers: int,
        cores_per_worker: int = 1,
        n_workers: int = -1,
        **options: Unpack[CountOptions],
    ) -> None:
        as_mlperf: CountOptions = {"loader": "transformers", "trust_remote_code": True, "server": "none"}
        self._counter = TokenCounter(tokenizer_name, **(as_mlperf | options))
        self._closed = self._warned = False
        self._shards: Preloaded | None = None
        self._size = 0
        if n_workers and cores_per_worker > 0:
            # MLPerf pins its aggregator beside the load generator, and gives its drain the whole machine.
            blocks = cores.divide(cores.topology(cores.reachable()), cores_per_worker, cores.quota(), None)
            blocks = scheduler.affordable(blocks, _MOST_SHARDS if n_workers < 0 else n_workers)
            self._shards = Preloaded(blocks, "shards.counter:Recipe.load", self._counter.recipe)
            self._size = len(blocks)
        self._live = ThreadPoolExecutor(1, "tokenlane-live")
        self._drain = ThreadPoolExecutor(1, "tokenlane-drain")

    async def count_batch_async(
        self, inputs: Sequence[Any], loop: asyncio.AbstractEventLoop, /, *, live: bool = False
    ) -> list[int | Exception]:
        """Return a count or an error for each input, in order. One bad input costs only itself."""
        if self._closed:
            return [RuntimeError("the BatchTokenizer is closed")] * len(inputs)
        cancelled = threading.Event()
        thread = self._live if live else self._drain
        try:
            return await loop.run_in_executor(thread, self._count, list(inputs), live, cancelled)
        finally:
            cancelled.set()

    def _count(self, inputs: list[Any], live: bool, cancelled: threading.Event) -> list[int | Exception]:
        def stop() -> bool:
            return self._closed or cancelled.is_set()

        gil.pause.set(gil.give_way)
        works = takewhile(lambda _: not stop(), _works(inputs))
        batches: Iterable[list[int | Exception]]
        if live or not self._shards:
            batches = (count(self._counter, work.key) for work in works)
        else:
            batches = scheduler.in_order(self._shards, works, _TASK, _items, 4 * self._size, stop)
        outcomes = list(chain.from_iterable(batches))
        for outcome in outcomes:
            if isinstance(outcome, Noted) and not self._warned:
                self._warned = True
                log.warning("some counts are estimates: %s", outcome.notes[0].message)
        return outcomes + [RuntimeError("the BatchTokenizer is closed")] * (len(inputs) - len(outcomes))

    def close(self) -> None:
        """Stop the shards. A batch that is being counted gets errors for what is left of it."""
        self._closed = True
        self._live.shutdown()
        self._drain.shutdown()
        if self._shards:
            self._shards.dismiss()

    def __exit__(self, *_: object) -> None:
        self.close()


def _works(inputs: list[Any]) -> Iterator[Work[list[Item]]]:
    batch: list[Item] = []
    size = 0
    for number, item in enumerate(map(as_item, inputs), 1):
        batch.append(item)
        size += characters(item)
        if size >= _BATCH_CHARS or number == len(inputs):
            yield Work(batch, len(batch), size)
            batch = []
            size = 0


def _items(attempt: Attempt[list[Item]]) -> list[Item]:
    if attempt.cause:
        return [TokenError("engine_failed", attempt.cause)]
    return attempt.work.key[attempt.start : attempt.stop]
