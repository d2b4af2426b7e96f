"""Do long work where the user can see how long it will take, and can stop it."""

from __future__ import annotations

import datetime
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from aggregator.cli.common import say

if TYPE_CHECKING:
    from aggregator.api.sources import Sources
    from aggregator.store.ledger import Ledger

QUIET_S = 2.0
LINE_EVERY_S = 10.0
_REDRAW_S = 0.25
# Time left goes by the latest pace, since shards start slowly and a follower may have been idle.
_PACE_S = 15.0


def _live(renderable: RenderableType = "", auto_refresh: bool = False) -> Live:
    console = Console(stderr=True, highlight=False)
    return Live(renderable, console=console, auto_refresh=auto_refresh, transient=True, redirect_stdout=False)


class Progress:
    """A bar on a terminal, and a line now and then in a log. Short work shows nothing."""

    def __init__(self) -> None:
        self.done = self.waiting = 0
        self._live = _live()
        self.on_terminal = self._live.console.is_interactive and self._live.console.file.isatty()
        self._due = time.monotonic() + QUIET_S
        self._ledger: Ledger | None = None
        self._history: deque[tuple[float, int]] = deque()

    def __call__(self, ledger: Ledger) -> None:
        now = time.monotonic()
        self.done = sum(account.counted for account in ledger.accounts.values())
        self.waiting = sum(account.waiting for account in ledger.accounts.values())
        if self._ledger is not ledger or not self.waiting:
            self._ledger = ledger
            self._history.clear()
        self._history.append((now, self.done))
        while len(self._history) > 2 and now - self._history[1][0] > _PACE_S:
            self._history.popleft()
        if now < self._due:
            return
        if not self.on_terminal:
            if line := self.line():
                say(line)
                self._due = now + LINE_EVERY_S
        elif picture := self.picture():
            self._live.update(picture)
            self._live.start()
            self._live.refresh()
            self._due = now + _REDRAW_S

    def time_left(self) -> str:
        """Return nothing until there is a pace to go by."""
        (then, before), (now, _) = self._history[0], self._history[-1]
        if self.done <= before:
            return ""
        return f", {datetime.timedelta(seconds=math.ceil(self.waiting * (now - then) / (self.done - before)))} left"

    def line(self) -> str | None:
        return f"counted {self.done:,} of {self.done + self.waiting:,}{self.time_left()}" if self.waiting else None

    def picture(self) -> RenderableType | None:
        text = self.line()
        if not text:
            return None
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(self.done + self.waiting, self.done, width=30), text)
        return line

    def close(self) -> None:
        self._live.stop()


def count(
    sources: Sources, stop: Callable[[], bool] = lambda: False, follow: bool = False, progress: Progress | None = None
) -> None:
    """Ctrl-C and SIGTERM end the counting, so that a report on what is counted can follow."""
    try:
        with closing(progress or Progress()) as watch:
            sources.count(stop, watch, follow)
    except KeyboardInterrupt:
        say("interrupted; reporting what is counted")
    rate = sources.cache.hit_rate or 0
    if rate >= 0.01:
        say(f"prefix cache: {rate:.0%} of the text had been seen before")


def follow(sources: Sources, ended: Callable[[], bool], progress: Progress) -> bool:
    """Count until `ended()`, though rows cannot be stored for a while. Return False if Ctrl-C came first."""
    try:
        while not ended():
            sources.count(ended, progress, True)
            time.sleep(1 if sources.trouble else 0.01)
    except KeyboardInterrupt:
        return False
    finally:
        progress.close()
    return True


@contextmanager
def working(what: str) -> Iterator[None]:
    """Show on a terminal that a step of unknown length is still at work."""
    live = _live(Spinner("dots", what), auto_refresh=True)
    timer = threading.Timer(QUIET_S, live.start if live.console.file.isatty() else lambda: None)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        live.stop()
