"""Count a backlog where the user can see how long it will take, and can stop it."""

from __future__ import annotations

import datetime
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from aggregator.cli.common import say

if TYPE_CHECKING:
    from aggregator.sources import Sources
    from aggregator.store.ledger import Ledger

_QUIET_S = 2.0
_LINE_EVERY_S = 10.0


class Progress:
    """A bar on a terminal, and a line now and then in a log. Short work shows nothing."""

    def __init__(self) -> None:
        self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
        self._due = time.monotonic() + _QUIET_S
        self._since: tuple[Ledger, float, int] | None = None

    def __call__(self, ledger: Ledger) -> None:
        now = time.monotonic()
        done = sum(account.counted for account in ledger.accounts.values())
        waiting = sum(account.waiting for account in ledger.accounts.values())
        if not self._since or self._since[0] is not ledger:
            self._since = ledger, now, done
        _, then, before = self._since
        if now < self._due or not waiting or done == before:
            return
        left = datetime.timedelta(seconds=math.ceil(waiting * (now - then) / (done - before)))
        text = f"counted {done:,} of {done + waiting:,}, {left} left"
        if self._live.console.is_terminal:
            line = Table.grid(padding=(0, 1))
            line.add_row(ProgressBar(done + waiting, done, width=30), text)
            self._live.start()
            self._live.update(line, refresh=True)
        else:
            say(text)
            self._due = now + _LINE_EVERY_S

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()


def count(sources: Sources, stop: Callable[[], bool] = lambda: False, follow: bool = False) -> None:
    """Ctrl-C and SIGTERM end the counting, so that a report on what is counted can follow."""
    progress = Progress()
    try:
        sources.count(stop, progress, follow)
    except KeyboardInterrupt:
        say("interrupted; reporting what is counted")
    finally:
        progress.close()
