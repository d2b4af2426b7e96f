"""Start and stop a proxy's worker processes."""

import logging
import socket
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen

import msgspec

from aggregator.integrations.proxy.config import Config
from shards.errors import BadRun, WorkerFailed

log = logging.getLogger("tokenlane")


class Workers:
    """They have their own session, so Ctrl-C reaches this process alone. If it dies, they close their journals."""

    def __init__(self, config: Config, listeners: list[socket.socket]) -> None:
        self._running: list[Popen[bytes]] = []
        for listener in listeners:
            with listener:  # closed here, or the port would take connections for a worker that has died
                number = listener.fileno()
                command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(number)]
                process = Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, pass_fds=[number], start_new_session=True)
            assert process.stdin
            process.stdin.write(msgspec.json.encode(config) + b"\n")
            self._running.append(process)
        names = [process.stdout.readline().decode().strip() for process in self._running if process.stdout]
        if not all(names):
            self.close()
            raise WorkerFailed("a worker of the proxy cannot start; its error is above")
        self._run = Path(config.run)
        self.journals = [self._run / "writers" / name for name in names]
        self._warned = False

    def _is_in_place(self) -> bool:
        return all(journal.is_dir() for journal in self.journals)

    def check_run(self) -> None:
        """Without its workers' journals a run looks whole, and smaller than it was."""
        if not self._is_in_place():
            raise BadRun(
                f"{self._run} was moved or removed while the proxy wrote to it, so there is no report. "
                "If it was moved, run tokenlane drain on its new path"
            )

    def stop(self) -> None:
        """This may be called from a signal handler."""
        for process in self._running:
            with suppress(OSError):
                assert process.stdin
                process.stdin.close()

    def ended(self) -> bool:
        if not (self._warned or self._is_in_place()):
            self._warned = True
            log.warning("%s was moved or removed; requests are still relayed, but may be lost to the run", self._run)
        for process in self._running:
            if process.poll():
                log.warning("worker %d of the proxy has died, with its connections", process.pid)
        self._running = [process for process in self._running if process.returncode is None]
        return not self._running

    def close(self) -> None:
        self.stop()
        for process in self._running:
            process.wait()
