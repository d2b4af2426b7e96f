"""A client that stops sending before its reply has ended may have hung up, or may still be listening.

Both send a FIN. Only a write tells them apart: a listener acknowledges it, and a closed socket answers with a reset.
So what the server sends after the FIN is held back from the record until the client has acknowledged something.
"""

from collections.abc import Callable

import msgspec

from aggregator.integrations.exchange import Exchange


class HalfClosed(msgspec.Struct):
    _exchange: Exchange
    seen_ns: int  # when it hung up, if it has
    written: bool = False  # whether anything has gone to it since the FIN
    listening: bool = False
    ending: Callable[[], None] | None = None
    _held: list[tuple[bytes, int]] = []

    def feed(self, data: bytes, t_ns: int) -> None:
        self.written = True
        self._held.append((data, t_ns))
        if self.listening:
            self.acknowledged()

    def acknowledged(self) -> None:
        """The client has taken all that was written."""
        self.listening = self.written
        if self.listening:
            for data, t_ns in self._held:
                self._exchange.feed_wire(data, t_ns)
                self.seen_ns = t_ns
            self._held.clear()
            if self.ending:
                self.ending()
