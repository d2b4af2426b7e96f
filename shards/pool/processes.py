"""Pinned worker processes that run tasks named "module:function". The pool knows nothing of what they do.

    host (one thread calls all methods)                  shard (a plain subprocess)
      submit ─────────────── socket ───────────────▶       task(state, argument)
      poll ◀──────────────── socket ────────────────       results, log records
           ─────────────── lifeline, never written ▶       killed by the kernel when it closes

A shard that dies or hangs is replaced, and its task comes back as an Outcome with an error: the scheduler
retries it. If the host dies, so do its shards. Each is a process group, so Ctrl-C reaches the host alone.

`multiprocessing` is not used to start them: spawn reruns an unguarded script, a daemonic parent may have no
children, and fork is unsafe in a threaded runner. Nor is `subprocess`, which under gevent works in only one thread.
"""

import _socket
import logging
import math
import os
import select
import signal
import struct
import sys
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import psutil

from shards.errors import WorkerFailed, describe
from shards.pool.cores import Block
from shards.unpatched import original

log = logging.getLogger("tokenlane")

# A shard with work that uses no CPU for this long is stopped or deadlocked. Loading may wait on a slow disk.
STALL_S = 10.0
_LOADING_PATIENCE = 3
# Deaths in a row before any shard is ready. A kill may come from outside, so it weighs a tenth of a crash.
_FAILED_STARTS = 3.0
_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from shards.pool.worker import main; main(*map(int, sys.argv[1:4]))"
_WAY_OUT = "count in this process with --shards 0"
# The environment of a process that is Tokenlane's alone. Arrow's own allocator keeps about 70 MB that NumPy cannot use.
OWN_PROCESS = {"ARROW_DEFAULT_MEMORY_POOL": "system"}
_THREADS = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Outcome(msgspec.Struct):
    key: Any
    value: Any = None
    error: str | None = None


class _Shard:
    def __init__(self, block: Block, setup: str, argument: Any) -> None:
        self.block = block
        self.ready = False
        self.key: Any = None
        self.deadline = float("inf")
        self.cpu = -1.0
        self.moved = time.monotonic()
        try:
            with _starting:
                self._start()
        except OSError as error:
            raise WorkerFailed(f"a shard cannot start ({describe(error)}); {_WAY_OUT}") from None
        self.send((block.cpus, log.getEffectiveLevel(), setup, argument))

    def _start(self) -> None:
        ours, channel = _socket.socketpair()
        for end in (ours, channel):
            os.set_blocking(end.fileno(), True)  # under a default timeout, a socket is not
        # A shard that stops in the middle of a message must not stop the host too.
        for option in (_socket.SO_RCVTIMEO, _socket.SO_SNDTIMEO):
            ours.setsockopt(_socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(STALL_S), 0))
        lifeline = os.pipe()
        theirs = (channel.detach(), lifeline[0])
        self.channel = Connection(ours.detach())
        self.lifeline = Connection(lifeline[1], readable=False)
        _shards.add(self)
        places = [number for number in range(3, 7) if number not in theirs][:2]
        try:
            self.pid: int = original("os", "posix_spawn")(
                sys.executable,
                [sys.executable, "-c", _BOOT, *map(str, (*places, os.getpid())), *map(os.path.abspath, sys.path)],
                OWN_PROCESS | os.environ | dict.fromkeys(_THREADS, str(self.block.threads)),
                file_actions=[
                    *((os.POSIX_SPAWN_DUP2, *pair) for pair in zip(theirs, places, strict=True)),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, 2, 1),  # what model code prints must not mix with the host's results
                ],
                setpgroup=0,  # not setsid, which conda's builds of Python lack
                setsigmask=[signal.SIGTTOU],  # so that a write to the terminal never stops it
            )
        finally:
            for descriptor in theirs:
                original("os", "close")(descriptor)

    def send(self, message: Any) -> None:
        with suppress(OSError):  # a later poll finds it dead or hung
            self.channel.send(message)

    def hang(self, now: float) -> str | None:
        if self.ready and self.key is None:
            return None
        if now > self.deadline:
            return "ran past its time limit"
        with suppress(psutil.Error):
            cpu = sum(psutil.Process(self.pid).cpu_times()[:2])
            if cpu != self.cpu:
                self.cpu = cpu
                self.moved = now
        return "hung" if now - self.moved > STALL_S * (1 if self.ready else _LOADING_PATIENCE) else None

    def disown(self) -> None:
        self.channel.close()
        self.lifeline.close()

    def kill(self) -> None:
        if not self.channel.closed:  # as it is in a forked child
            # A host that reaps every child may have reaped it, and freed its number.
            with suppress(psutil.Error, OSError):
                if psutil.Process(self.pid).ppid() == os.getpid():
                    os.kill(self.pid, signal.SIGKILL)

    def stop(self) -> int:
        if self.channel.closed:
            return 0
        self.kill()
        self.disown()
        with suppress(ChildProcessError):
            return os.waitstatus_to_exitcode(original("os", "waitpid")(self.pid, 0)[1])
        return -signal.SIGKILL


_shards: weakref.WeakSet[_Shard] = weakref.WeakSet()
# A fork while a shard starts would take copies of descriptors whose closing both sides wait for.
_starting = original("_thread", "RLock")()


def _disown_all() -> None:
    """A forked child that kept a lifeline open would keep the shard alive after its host."""
    global _starting
    _starting = original("_thread", "RLock")()
    for shard in _shards:
        shard.disown()


os.register_at_fork(
    before=lambda: _starting.acquire(), after_in_parent=lambda: _starting.release(), after_in_child=_disown_all
)


class Pool:
    """Each shard first calls `setup(argument)`, and passes the result to every task."""

    def __init__(self, blocks: list[Block], setup: str, argument: Any) -> None:
        self._setup = setup, argument
        self._shards: list[_Shard] = []
        self._failed_starts = 0.0
        self._checked = time.monotonic()
        try:
            self._shards.extend(_Shard(block, *self._setup) for block in blocks)
        except BaseException:
            self.close()
            raise

    @property
    def ready(self) -> bool:
        return any(shard.ready for shard in self._shards)

    @property
    def idle(self) -> int:
        return sum(shard.ready and shard.key is None for shard in self._shards)

    def submit(self, key: Any, task: str, argument: Any, limit_s: float) -> None:
        """Give a task to an idle shard. `key`, which may not be None, comes back in its Outcome."""
        shard = next(shard for shard in self._shards if shard.ready and shard.key is None)
        shard.key = key
        shard.moved = time.monotonic()
        shard.deadline = shard.moved + limit_s
        shard.send((task, argument))

    def poll(self, timeout: float) -> list[Outcome]:
        """Wait for news. Raises SetupError if shards cannot start."""
        if any(shard.channel.closed for shard in self._shards):
            raise WorkerFailed("these shards are the parent process's")
        poller = original("select", "poll")()
        for shard in self._shards:
            poller.register(shard.channel, select.POLLIN)
        spoke = dict(poller.poll(timeout * 1000))
        now = time.monotonic()
        checks = now - self._checked > 0.5
        if checks:
            self._checked = now
        outcomes = []
        for shard in self._shards:
            if shard.channel.fileno() in spoke:
                outcomes.append(self._hear(shard))
            elif hang := checks and shard.hang(now):
                outcomes.append(self._replace(shard, hang))
        return list(filter(None, outcomes))

    def _hear(self, shard: _Shard) -> Outcome | None:
        try:
            kind, value = shard.channel.recv()
        except (EOFError, OSError) as error:
            return self._replace(shard, "hung" if isinstance(error, BlockingIOError) else None)
        match kind:
            case "log":
                logger = logging.getLogger(value.name)
                if logger.isEnabledFor(value.levelno):
                    logger.handle(value)
            case "refused":
                raise WorkerFailed(f"a shard cannot start: {value}")
            case "ready":
                shard.ready = True
                self._failed_starts = 0.0
            case _:
                key = shard.key
                shard.key = None
                return Outcome(key, value) if kind == "done" else Outcome(key, error=value)
        return None

    def _replace(self, shard: _Shard, hang: str | None) -> Outcome | None:
        code = shard.stop()
        cause = hang or (f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}")
        if not shard.ready:
            self._failed_starts += 0.1 if not hang and code in (-signal.SIGKILL, -signal.SIGTERM) else 1
            if self._failed_starts >= _FAILED_STARTS:
                raise WorkerFailed(f"shards cannot start: the last one {cause}; {_WAY_OUT}")
        log.warning("shard %d %s; starting another", shard.pid, cause)
        self._shards[self._shards.index(shard)] = _Shard(shard.block, *self._setup)
        return None if shard.key is None else Outcome(shard.key, error=f"its shard {cause}")

    def close(self) -> None:
        shards = self._shards
        self._shards = []
        for shard in shards:
            shard.kill()  # all first, since each takes a while to free its memory
        for shard in shards:
            shard.stop()
