"""Living in another program's process, which may exit without a word, or be ended by its parent."""

import atexit
import os
import signal
from collections.abc import Callable
from contextlib import suppress


def on_terminate(function: Callable[[], None]) -> None:
    """Run a function before SIGTERM ends this process, unless the program handles that signal itself.

    `with multiprocessing.Pool()` ends its workers so, the moment that their work is done.
    """

    def handle(number: int, _: object) -> None:
        try:
            function()
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    with suppress(ValueError):  # not the main thread
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, handle)


def at_exit(function: Callable[[], None]) -> Callable[[], None]:
    """Run a function when the process ends, and return a way to call that off."""
    from multiprocessing import util

    atexit.register(function)
    finalizer = util.Finalize(None, function, exitpriority=0)  # multiprocessing's children skip atexit

    def forget() -> None:
        atexit.unregister(function)
        finalizer.cancel()

    return forget
