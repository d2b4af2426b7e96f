"""The inside of a shard: pin, load, then run one task at a time. `processes.py` is the other end."""

import fcntl
import logging
import logging.handlers
import os
import pkgutil
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from shards.errors import describe, is_fault
from shards.pool import cores


class _Outbox(logging.handlers.QueueHandler):
    """Any thread may log, so sends take turns."""

    queue: Any  # the connection to the host
    lock: Any  # the handler's own, which a thread may take twice

    def send(self, kind: str, value: Any) -> None:
        with self.lock:
            self.queue.send((kind, value))

    def enqueue(self, record: logging.LogRecord) -> None:
        self.send("log", record)


def _die_with_host(lifeline: int) -> None:
    """Have the kernel kill this process when the host's end of the pipe closes, even in the middle of a task.

    PR_SET_PDEATHSIG would fire when the host's starting thread ends. Off Linux, the next receive ends the shard.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main(channel: int, lifeline: int, host: int) -> None:
    _die_with_host(lifeline)
    if os.getppid() != host:
        return
    os.set_inheritable(channel, False)  # a program that model code starts must not hide this one's death
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, channel, lifeline}:
        with suppress(OSError):
            if os.get_inheritable(descriptor):  # the host's, such as a socket whose closing someone waits for
                os.close(descriptor)
    inbox = Connection(channel)
    outbox = _Outbox(inbox)  # type: ignore[arg-type]
    try:
        cpus, level, setup, argument = inbox.recv()
        logging.basicConfig(level=level, handlers=[outbox], format="%(message)s")
        logging.captureWarnings(True)
        try:
            cores.pin(cpus)
            state = pkgutil.resolve_name(setup)(argument)
        except Exception as error:
            outbox.send("refused", describe(error))
            return
        logging.getLogger("tokenlane.shard").info("shard %d is ready on CPUs %s", os.getpid(), list(cpus))
        outbox.send("ready", None)
        while True:
            task, argument = inbox.recv()
            try:
                outbox.send("done", pkgutil.resolve_name(task)(state, argument))
            except BaseException as error:
                if not is_fault(error):
                    raise
                outbox.send("failed", describe(error))
    except (EOFError, ConnectionError):
        return
