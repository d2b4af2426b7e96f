"""Run units on Dask distributed workers that share the run's file system."""

import functools
import logging
import os
import pickle
import pkgutil
import threading
import time
from typing import Any

from aggregator.counting.units import Job, UnitCounter
from shards.errors import MissingPackage, SetupError, WorkerFailed, describe
from shards.pool.processes import Outcome

log = logging.getLogger("tokenlane")
_CONNECT_S = 15
_loading = threading.Lock()


@functools.lru_cache(maxsize=2)
def _counter(job: bytes) -> UnitCounter:
    return UnitCounter(pickle.loads(job))


def _call(task: str, job: Job, argument: Any) -> Any:
    if not os.path.isdir(job.rows):
        raise WorkerFailed(f"it does not see {job.rows}; mount the run at one path on all machines")
    with _loading:
        state = _counter(pickle.dumps(job))
    return pkgutil.resolve_name(task)(state, argument)


class Cluster:
    """Dask moves the tasks of a worker that dies. A task that kills several comes back as an error."""

    ready = True

    def __init__(self, address: str, job: Job) -> None:
        try:
            import distributed
        except ImportError:
            raise MissingPackage("--dask needs Dask distributed: install Tokenlane with its 'dask' extra") from None
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise WorkerFailed(f"no Dask scheduler answers at {address} ({describe(error)}); check it") from None
        self._job = job
        self._futures: dict[Any, Any] = {}
        self._threads = -1
        self._asked = 0.0

    @property
    def idle(self) -> int:
        if time.monotonic() - self._asked > 1:
            try:
                threads = sum(self._client.nthreads().values())
            except Exception as error:
                raise WorkerFailed(f"the Dask scheduler is gone ({describe(error)}); drain again to go on") from None
            if not threads and self._threads:
                log.warning("the Dask cluster has no workers; waiting for one")
            self._threads = threads
            self._asked = time.monotonic()
        # Two a thread, so that none waits for this process between units.
        return max(0, 2 * self._threads - len(self._futures))

    def submit(self, key: Any, task: str, argument: Any, limit_s: float) -> None:
        self._futures[self._client.submit(_call, task, self._job, argument, pure=False)] = key

    def poll(self, timeout: float) -> list[Outcome]:
        done = [future for future in self._futures if future.done()]
        if not done:
            time.sleep(timeout / 5)
        outcomes = []
        for future in done:
            key = self._futures.pop(future)
            try:
                outcomes.append(Outcome(key, future.result()))
            except (SetupError, ImportError) as error:
                raise WorkerFailed(f"a Dask worker cannot count: {describe(error)}") from None
            except Exception as error:
                if future.cancelled():
                    raise WorkerFailed("the Dask scheduler has dropped the work; drain again to go on") from None
                outcomes.append(Outcome(key, error=describe(error)))
        return outcomes

    def close(self) -> None:
        self._client.close()
