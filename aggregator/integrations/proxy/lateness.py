"""Notice when the proxy's own event loop is late, since every time that it takes meanwhile is late too."""

import asyncio
import logging
from time import monotonic_ns

from aggregator.integrations.exchange import Exchange

log = logging.getLogger("tokenlane")

_BEAT_NS = 10_000_000
# Timers are a millisecond or two late as a matter of course.
_LATE_NS = 5_000_000
# It warns of a tenth of a second that is lost within one.
_WARN_NS = 100_000_000
_WINDOW_NS = 1_000_000_000


class Lateness:
    def __init__(self) -> None:
        self.open: dict[Exchange, int] = {}  # each with its start
        self.overdue_ns = 0  # a reader that sees a later time calls `check`, since the timer may not have had its turn
        self._window_ns = self._lost_ns = 0
        self._warned = False
        self._beat()

    def _beat(self) -> None:
        self.check(monotonic_ns())
        asyncio.get_running_loop().call_later(_BEAT_NS / 1e9, self._beat)

    def check(self, now: int) -> None:
        due = self.overdue_ns - _LATE_NS
        self.overdue_ns = now + _BEAT_NS + _LATE_NS
        if now - due <= _LATE_NS or not self.open:
            return
        for exchange, start in self.open.items():
            exchange.delayed(now - max(due, start))
        if due - self._window_ns > _WINDOW_NS:
            self._window_ns = due
            self._lost_ns = 0
        self._lost_ns += now - due
        if self._lost_ns > _WARN_NS and not self._warned:
            self._warned = True
            log.warning(
                "the proxy is running late (by %d ms just now), which distorts TTFT and TPOT; "
                "add --workers, or give it CPUs of its own",
                (now - due) // 1_000_000,
            )
