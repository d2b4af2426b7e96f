"""The live lane: a thread that follows one writer's journal and counts it while the test runs.

    journal thread ──▶ segments ──▶ lane thread (pinned, on a budget) ──▶ rows ──▶ running figures
                                      └─ or, with live="shard", one shard that it feeds

The lane owns nothing that the runner needs. If it dies, its claim is freed and the drain counts what it left.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from aggregator.counting import units
from aggregator.counting.drain import Drain, Stop
from aggregator.counting.run_folder import RunFolder
from aggregator.counting.units import CacheUse
from aggregator.live import process_hooks
from aggregator.live.snapshot import Running
from shards import gil
from shards.errors import describe
from shards.pool import cores
from shards.pool.preloaded import Preloaded

log = logging.getLogger("tokenlane")

# CPython lets a busy thread keep the GIL for 5 ms. The lane gives it up far sooner.
_SLICE_S = 0.0002


class Pace:
    """Called between steps of work: gives up the GIL often, and sleeps so as to use `budget` of one core."""

    def __init__(self, budget: float, stop: Callable[[], bool], threads: int = 1) -> None:
        self.budget, self._stop, self._threads = budget, stop, threads
        self._since, self._cpu = time.perf_counter(), time.thread_time()
        self._debt = 0.0

    def __call__(self) -> None:
        if time.perf_counter() - self._since < _SLICE_S:
            return
        cpu = time.thread_time()
        # An engine's helper threads work only while this one does, so this bounds their time too.
        self._debt += (cpu - self._cpu) * self._threads / self.budget - (time.perf_counter() - self._since)
        self._debt, self._cpu = max(self._debt, 0), cpu
        while True:
            if self._stop():
                raise Stop
            before = time.perf_counter()
            time.sleep(min(self._debt, 0.01) if self.budget < 1 else 0)
            self._debt -= time.perf_counter() - before
            if self._debt <= 0 or self.budget == 1:
                break
        self._since, self._debt = time.perf_counter(), min(self._debt, 0)


def engine_threads() -> int:
    """Count the threads that a fastokens call uses. It sizes them once, by the first caller's affinity."""
    helpers = 0
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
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
        self._folder, self._writer, self._running, self._in_shard = folder, writer, running, in_shard
        self._cache = cache
        self._cpu = lane_cpu(folder.settings["cpus"])
        self._stopping, self.loaded = threading.Event(), threading.Event()
        self._pace: Pace | None = None
        self._thread = process_hooks.start_thread("tokenlane-lane", self._run)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def hurry(self, on: bool) -> None:
        """Lift the budget while a drain waits for the unit that the lane holds."""
        if self._pace:
            self._pace.budget = 1.0 if on else self._folder.settings["live_budget"]

    def _run(self) -> None:
        folder, stop, shard = self._folder, self._stopping.is_set, None
        try:
            if not self._in_shard:
                pin_thread(self._cpu)
            self._pace = Pace(folder.settings["live_budget"], stop, 1 if self._in_shard else engine_threads())
            gil.pause.set(self._breathe)
            while not stop():
                if self._in_shard and not (shard and shard.ready):
                    shard = Preloaded([cores.Block((self._cpu,), 1)], units.SETUP, folder.job, stop)
                self.loaded.set()
                drain = Drain(folder, [self._writer], self._pace, shard, not shard, self._cache)
                drain.run(stop, follow=True, watch=self._running.update)
                if not drain.trouble:
                    return
                self._stopping.wait(5)  # the disk may clear
        except BaseException as error:  # a Rust panic is no Exception
            if not stop():
                log.warning("the live lane has stopped (%s); the drain will count what it left", describe(error))
        finally:
            self.loaded.set()
            if shard:
                shard.dismiss()

    def _breathe(self) -> None:
        with suppress(Stop):
            if self._pace:
                self._pace()

    def disown(self) -> None:
        """In a forked child, where a green thread lives on."""
        self._stopping.set()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
