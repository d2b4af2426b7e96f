"""Real threads, even under gevent, and waits that a signal handler or a greenlet may safely make.

`threading`'s events and conditions are not used: a handler that interrupts one and then uses it never returns.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from shards import unpatched

T = TypeVar("T")

ending = False  # a signal is about to end the process, so the runner's code must not go on


def pause(seconds: float) -> None:
    """Sleep in the runner's thread. Under gevent its other greenlets go on, unless this is the hub itself."""
    try:
        (unpatched.sleep if ending else time.sleep)(seconds)
    except AssertionError:
        unpatched.sleep(seconds)


class Thread:
    def __init__(self, work: Callable[[], None], name: str | None = None) -> None:
        self._pid: int | None = os.getpid()
        self._running = unpatched.original("_thread", "allocate_lock")()
        self._running.acquire()

        def run() -> None:
            try:
                # So that they wake the main thread, which alone runs handlers.
                signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
                work()
            finally:
                self._pid = None
                self._running.release()

        if name and not unpatched.has_green_threads():
            threading.Thread(target=run, name=name, daemon=True).start()
        else:
            unpatched.original("_thread", "start_new_thread")(run, ())

    @property
    def alive(self) -> bool:
        return self._pid == os.getpid()  # no thread survives a fork

    def wait(self, seconds: float = math.inf) -> bool:
        """Tell whether it ended in time."""
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:
            if unpatched.has_green_threads():
                pause(0.002)
            elif self._running.acquire(timeout=0.05):
                self._running.release()
        return not self.alive


def sheltered(work: Callable[[Callable[[], bool]], T]) -> T:
    """Return `work(interrupted)`, run where no signal handler can break into it, and no greenlet waits for it."""
    if not (unpatched.has_green_threads() or threading.current_thread() is threading.main_thread()):
        return work(lambda: False)
    results: list[T] = []
    errors: list[BaseException] = []
    interrupted = False

    def run() -> None:
        try:
            results.append(work(lambda: interrupted))
        except BaseException as error:
            errors.append(error)

    thread = None
    try:
        with suppress(RuntimeError):  # no thread can start while Python exits
            thread = Thread(run)
        if thread:
            thread.wait()
        else:
            run()
    finally:
        interrupted = True
        if thread:
            thread.wait()
    if errors:
        raise errors.pop()
    return results.pop()


async def awaited(work: Callable[[Callable[[], bool]], T]) -> T:
    """Return `work(interrupted)`, run beside the event loop."""
    import asyncio

    cancelled = threading.Event()
    try:
        return await asyncio.to_thread(work, cancelled.is_set)
    finally:
        cancelled.set()
