"""Living in another program's process, which may fork, exit without a word, or have green threads."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable


def has_green_threads() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    owner = os.getpid()

    def run() -> None:
        work()
        # A green thread survives a fork, where `threading` forgets it and then fails when it ends.
        while os.getpid() != owner:
            time.sleep(3600)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def at_exit(function: Callable[[], None]) -> Callable[[], None]:
    """Run a function when the process ends, and return a way to call that off."""
    from multiprocessing import util

    atexit.register(function)
    finalizer = util.Finalize(None, function, exitpriority=0)  # multiprocessing's children skip atexit

    def forget() -> None:
        atexit.unregister(function)
        finalizer.cancel()

    return forget
