"""Shards that load before a test begins, so that neither the test nor its drain feels a tokenizer load."""

from collections.abc import Callable
from typing import Any

from shards.pool.cores import Block
from shards.pool.processes import Pool


class Preloaded(Pool):
    """A pool that is ready once it is made, uses no CPU while it waits, and outlasts a drain that ends in order."""

    def __init__(
        self, blocks: list[Block], setup: str, argument: Any, stop: Callable[[], bool] = lambda: False
    ) -> None:
        self._size = len(blocks)
        super().__init__(blocks, setup, argument)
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
