"""Living in another program's process, which may exit without a word, or be ended by its parent."""

import atexit
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aggregator.live import threads
from shards import unpatched

_MAIN_THREAD_S = 0.3  # how long it gets to run a handler


class _Terminate:
    """A handler of SIGTERM that runs a function before the process ends."""

    def __init__(self, function: Callable[[], None], theirs: Any) -> None:
        self.function, self.theirs = function, theirs
        self.pipe: tuple[int, ...] = ()

    def __call__(self, number: int, frame: object) -> None:
        if callable(self.theirs):
            try:
                self.theirs(number, frame)
            except SystemExit:  # it may break into the code that runs at exit
                self.function()
                raise
            return
        try:
            self.function()
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    def _is_set(self) -> bool:
        handler: object = signal.getsignal(signal.SIGTERM)
        return handler is self

    def watch(self) -> None:
        """Python runs a handler only between the main thread's bytecodes.

        So a signal that lands just before a wait on a lock, as a pool's workers make, is never handled. A thread that
        hears of it through the wakeup descriptor ends the process instead, unless an event loop has that descriptor.
        """
        self.pipe = heard, told = os.pipe()
        os.set_blocking(told, False)

        def wait() -> None:
            with suppress(OSError):
                while numbers := os.read(heard, 64):
                    if signal.SIGTERM in numbers and self._is_set():
                        unpatched.sleep(_MAIN_THREAD_S)
                        self.function()
                        os._exit(128 + signal.SIGTERM)

        threads.Thread(wait)
        if (taken := signal.set_wakeup_fd(told, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)

    def disown(self) -> None:
        """In a forked child, whose signals must not reach its parent."""
        if self.pipe and (taken := signal.set_wakeup_fd(-1)) != self.pipe[1]:
            signal.set_wakeup_fd(taken)
        for end in self.pipe:
            os.close(end)
        if self._is_set():
            signal.signal(signal.SIGTERM, self.theirs)


_installed: list[_Terminate] = []


def on_terminate(function: Callable[[], None]) -> None:
    """Run a function before SIGTERM, or the program's own handler of it, ends this process.

    `with multiprocessing.Pool()` ends its workers so, the moment that their work is done.
    """
    theirs = signal.getsignal(signal.SIGTERM)
    if _installed or not (theirs == signal.SIG_DFL or callable(theirs)):
        return
    with suppress(ValueError, OSError, RuntimeError):  # not the main thread; or no descriptor or thread to be had
        signal.signal(signal.SIGTERM, handler := _Terminate(function, theirs))
        _installed.append(handler)
        if not callable(theirs):
            handler.watch()


def _after_fork() -> None:
    with suppress(ValueError, OSError):
        while _installed:
            _installed.pop().disown()


os.register_at_fork(after_in_child=_after_fork)


def at_exit(function: Callable[[], None]) -> Callable[[], None]:
    """Run a function when the process ends, and return a way to call that off."""
    from multiprocessing import util

    atexit.register(function)
    finalizer = util.Finalize(None, function, exitpriority=0)  # multiprocessing's children skip atexit

    def forget() -> None:
        atexit.unregister(function)
        finalizer.cancel()

    return forget
