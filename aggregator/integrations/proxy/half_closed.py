"""A client that stops sending before its reply has ended may have hung up, or may still be listening.

Both send a FIN. Only a write tells them apart: a listener acknowledges it, and a closed socket answers with a reset.
So what the server sends after the FIN is held back from the record until the client has acknowledged something.
"""

from collections.abc import Callable
from time import monotonic_ns

from aggregator.integrations.exchange import Exchange

Ending = Callable[[Exchange], None]


class HalfClosed:
    def __init__(self, exchange: Exchange | None) -> None:
        self.seen_ns = monotonic_ns()  # when it hung up, if it has
        self.written = False  # whether anything has gone to it since the FIN
        self.listening = False
        self.ending: Ending | None = None
        self._exchange = exchange
        self._held: list[tuple[bytes, int]] = []

    def feed(self, data: bytes, t_ns: int) -> None:
        self.written = True
        self._held.append((data, t_ns))
        if self.listening:
            self.acknowledged()

    def acknowledged(self) -> None:
        """The client has taken all that was written."""
        self.listening = self.written
        held = self._held
        self._held = []
        if self._exchange and self.listening:
            for data, t_ns in held:
                self._exchange.feed_wire(data, t_ns)
                self.seen_ns = t_ns
            if self.ending:
                self.ending(self._exchange)
