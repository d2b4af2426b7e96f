"""Shards that load before a test begins, so that neither the test nor its drain feels a tokenizer load."""

from __future__ import annotations

from collections.abc import Callable

from aggregator.counting.units import Job
from shards.pool.cores import Block
from shards.pool.processes import Pool


class Standby(Pool):
    """A pool that is ready once it is made, uses no CPU while it waits, and outlasts a drain that ends in order."""

    def __init__(self, blocks: list[Block], job: Job, stop: Callable[[], bool] = lambda: False) -> None:
        self._size = len(blocks)
        super().__init__(blocks, "aggregator.counting.units:UnitCounter", job)
        try:
            while self.idle < self._size and not stop():
                self.poll(0.05)
        except BaseException:
            self.dismiss()
            raise

    def close(self) -> None:
        """A shard that is still at work would give its answer to the wrong drain."""
        if self.idle < self._size:
            self.dismiss()

    def dismiss(self) -> None:
        super().close()
