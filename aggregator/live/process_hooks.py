"""Living in another program's process, which may exit without a word, or be ended by a signal."""

import atexit
import ctypes
import importlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from aggregator.live import threads
from shards import unpatched

_ENDING = (signal.SIGTERM, signal.SIGHUP)
_MAIN_THREAD_S = 0.3  # how long it gets to run a handler

# `signal` does not know of a handler that was set from C, as gevent's are, and works only in the main thread.
_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
_signal = importlib.import_module("_signal")  # `signal` would turn a `_Handler` into SIG_DFL


class _Handler(int):
    """Runs a function, and then lets the signal end the process.

    It is the number 0, so that `signal` reports it as SIG_DFL. A runner that sets its own handler only in place of the
    default, or whose handler calls the one before it, therefore acts as it would without us.
    """

    function: Callable[[], None]
    action: int | None  # the C function through which Python calls it

    def __new__(cls, function: Callable[[], None]) -> Self:
        handler = super().__new__(cls, signal.SIG_DFL)
        handler.function = function
        handler.action = None
        return handler

    def __bool__(self) -> bool:
        return True

    def __call__(self, number: int, frame: object) -> None:
        _put_off.append(number)
        if _busy:
            return
        threads.ending = True
        try:
            self.function()
        finally:
            _set_action(number, None)
            os.kill(os.getpid(), number)


_busy: set[object] = set()
_put_off: list[int] = []


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off the function of `on_terminate` until this block has run."""
    block = object()
    _busy.add(block)
    try:
        yield
    finally:
        _busy.discard(block)
        if _put_off:
            os.kill(os.getpid(), _put_off.pop())


def _handler_of(number: int) -> _Handler | None:
    """Return our handler of a signal, unless another has replaced it."""
    handler = _signal.getsignal(number)
    return handler if isinstance(handler, _Handler) and handler.action == _action(number) else None


_pipe: list[int] = []  # its two ends; never closed, since an event loop may yet put it back as the wakeup descriptor
_forking = threading.local()


def _watch(heard: int) -> None:
    """Python runs a handler only between the main thread's bytecodes, so never during a long call into C.

    Nor does it if the signal lands just before a wait on a lock. This thread then runs the handler.
    """
    with suppress(OSError):
        while numbers := os.read(heard, 1):
            if handler := _handler_of(numbers[0]):
                unpatched.sleep(_MAIN_THREAD_S)
                handler(numbers[0], None)


def _swap_wakeup(old: int, new: int) -> None:
    """Leave alone a descriptor that an event loop has set."""
    taken = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
    if taken not in (old, new):
        signal.set_wakeup_fd(taken)


def on_terminate(function: Callable[[], None]) -> None:
    """Run a function before SIGTERM or SIGHUP ends this process, unless the program handles or ignores the signal."""
    if os.getpid() == 1:  # for a container's first process, the default action is to do nothing
        return
    with suppress(ValueError, OSError, RuntimeError):  # not the main thread; or no descriptor or thread to be had
        for number in _ENDING:
            if not _action(number):
                handler = _Handler(function)
                _signal.signal(number, handler)
                handler.action = _action(number)
        if not any(map(_handler_of, _ENDING)):
            return
        if not _pipe:
            _pipe[:] = heard, told = os.pipe()
            os.set_blocking(told, False)
            threads.Thread(lambda: _watch(heard))
        _swap_wakeup(-1, _pipe[1])


def restore_signals() -> None:
    """Undo `on_terminate`, if this is the main thread."""
    with suppress(ValueError, OSError):
        for number in filter(_handler_of, _ENDING):
            signal.signal(number, signal.SIG_DFL)
        if _pipe:
            _swap_wakeup(_pipe[1], -1)


def _before_fork() -> None:
    """A signal that reached the child before its hooks had run would be lost to it, and heard by the parent."""
    _forking.blocked = set(filter(_handler_of, _ENDING)) - signal.pthread_sigmask(signal.SIG_BLOCK, ())
    signal.pthread_sigmask(signal.SIG_BLOCK, _forking.blocked)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, vars(_forking).pop("blocked", ()))


def _in_child() -> None:
    threads.ending = False
    _busy.clear()
    _put_off.clear()
    restore_signals()
    _unblock()
    while _pipe:
        os.close(_pipe.pop())


os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)


def at_exit(function: Callable[[], object]) -> Callable[[], None]:
    """Run a function when the process ends, and return a way to call that off."""
    from multiprocessing import util

    atexit.register(function)
    finalizer = util.Finalize(None, function, exitpriority=0)  # multiprocessing's children skip atexit

    def forget() -> None:
        atexit.unregister(function)
        finalizer.cancel()

    return forget


def after_finalizers(function: Callable[[], None]) -> None:
    """Run a function last in a child of multiprocessing, whose finalizers a handler's `sys.exit` may cut short."""

    def run() -> None:
        from multiprocessing import util

        if util.is_exiting():
            function()

    with suppress(KeyError, RuntimeError):  # it is private to `threading`; or Python is exiting already
        vars(threading)["_register_atexit"](run)
