"""The live lane: a thread that follows one writer's journal and counts it while the test runs.

    journal thread ──▶ segments ──▶ lane thread (pinned, on a budget) ──▶ rows ──▶ running figures
                                      └─ or, with live="shard", one shard that it feeds

The lane owns nothing that the runner needs. After a fault it starts again, and a drain counts whatever it has left.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from aggregator.counting import units
from aggregator.counting.units import CacheUse
from aggregator.drain.backlog import Drain, Stop
from aggregator.drain.run_folder import RunFolder
from aggregator.live import threads
from aggregator.live.recorder import PATIENCE_S
from aggregator.live.snapshot import Running
from shards import gil, unpatched
from shards.errors import describe
from shards.pool import cores
from shards.pool.preloaded import Preloaded

log = logging.getLogger("tokenlane")

# CPython lets a busy thread keep the GIL for 5 ms. The lane gives it up far sooner.
_SLICE_S = 0.0002
_LONGEST_REST_S = 2.0


class Throttle:
    """Called between steps of work: gives up the GIL often, and sleeps so as to use `budget` of one core."""

    def __init__(self, budget: float, stop: Callable[[], bool], threads: int = 1) -> None:
        self.budget = budget
        self._stop = stop
        self._threads = threads
        self._cpu = 0.0  # of the calling thread, as far as it is paid for
        self._woke = self._due = time.perf_counter()

    def __call__(self) -> None:
        now = time.perf_counter()
        if now - self._woke < _SLICE_S:
            return
        cpu = time.thread_time()
        # An engine's helper threads work only while this one does, so this bounds their time too.
        self._due = max(now, self._due + (cpu - self._cpu) * self._threads / self.budget)
        self._cpu = cpu
        while not self._stop():
            if self.budget == 1:
                self._due = now
            unpatched.sleep(min(self._due - now, 0.01))
            now = self._woke = time.perf_counter()
            if now >= self._due:
                return
        raise Stop


def engine_threads() -> int:
    """Count the threads that a fastokens call uses. It sizes them once, by the first caller's affinity."""
    helpers = 0
    with suppress(OSError):
        for name in Path("/proc/self/task").glob("*/comm"):
            helpers += name.read_text().startswith("fastokens-")
    return 1 + helpers


def pin_thread(cpu: int) -> None:
    try:
        cores.pin([cpu], threading.get_native_id())
    except (OSError, ValueError) as error:
        log.warning("the live lane cannot be pinned to CPU %d (%s); it runs unpinned", cpu, describe(error))


def lane_cpu(cpus: cores.Cpus) -> int:
    """The last CPU is the least likely to take interrupts, or to be the runner's."""
    return cores.usable(cpus)[-1]


def load_pinned(load: Callable[[], RunFolder], cpus: cores.Cpus) -> RunFolder:
    """Load on the lane's CPU, so that the engine starts no threads on the runner's."""
    with ThreadPoolExecutor(1, initializer=pin_thread, initargs=(lane_cpu(cpus),)) as thread:
        return thread.submit(load).result()


class Lane:
    def __init__(self, folder: RunFolder, writer: str, running: Running, cache: CacheUse, in_shard: bool) -> None:
        self._folder = folder
        self._writer = writer
        self._running = running
        self._in_shard = in_shard
        self._cache = cache
        self._cpu = lane_cpu(folder.settings["cpus"])
        self._stopping = self._loaded = self._warned = False
        self._throttle = Throttle(
            folder.settings["live_budget"], self._is_stopping, 1 if in_shard else engine_threads()
        )
        self._shard: Preloaded | None = None
        self._thread = threads.Thread(self._run, "tokenlane-lane")

    @property
    def alive(self) -> bool:
        return self._thread.alive

    def wait_until_loaded(self) -> None:
        while self.alive and not self._loaded:
            threads.pause(0.002)

    def hurry(self, on: bool) -> None:
        """Lift the budget while a drain waits for the unit that the lane holds."""
        self._throttle.budget = 1.0 if on else self._folder.settings["live_budget"]

    def _run(self) -> None:
        try:
            if not self._in_shard:
                pin_thread(self._cpu)
            gil.pause.set(self._breathe)
            rest = 0.1
            while not self._stopping:
                before = time.monotonic()
                self._follow()
                # Descriptors, memory or the disk may soon be free again. If not, it tries less and less often.
                self._loaded = True
                rest = 0.1 if time.monotonic() - before > 1 else min(2 * rest, _LONGEST_REST_S)
                until = time.monotonic() + rest
                while not self._stopping and time.monotonic() < until:
                    unpatched.sleep(0.02)
        except BaseException as error:  # a Rust panic is no Exception
            log.warning("the live lane has stopped (%s); the drain will count what it left", describe(error))
        finally:
            if self._shard:
                self._shard.dismiss()

    def _is_stopping(self) -> bool:
        return self._stopping

    def _follow(self) -> None:
        folder = self._folder
        try:
            if self._in_shard and not (self._shard and self._shard.ready):
                self._shard = Preloaded([cores.Block((self._cpu,), 1)], units.SETUP, folder.job, self._is_stopping)
            self._loaded = True
            drain = Drain(folder, [self._writer], self._throttle, self._shard, not self._shard, self._cache)
            drain.run(self._is_stopping, follow=True, watch=self._running.update)
            trouble = drain.trouble
        except Exception as error:
            trouble = describe(error)
        if trouble and not (self._warned or self._stopping):
            self._warned = True
            log.warning("the live lane cannot count for now (%s); it will try again", trouble)

    def _breathe(self) -> None:
        with suppress(Stop):
            self._throttle()

    def stop(self) -> None:
        self._stopping = True
        self._thread.wait(PATIENCE_S)
