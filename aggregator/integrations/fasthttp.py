"""geventhttpclient, and so Locust's `FastHttpUser`. Bytes are stamped as they leave the socket."""

from functools import cache
from time import monotonic_ns
from typing import Any

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.watch import Call, calling, current_call


def adapt(agent: Any) -> None:
    hop_inner = agent._urlopen

    def hop(request: Any) -> Any:
        call = current_call.get() or Call(agent)
        url = request.url_split
        with call.hop(request.method, url.path, request.payload, request.headers.items(), url.query):
            response = hop_inner(request)
        raw = response.stream
        if exchange := call.answered(raw.status_code, ",".join(response.headers.getlist("content-encoding"))):
            exchange.feed_wire(bytes(raw._body_buffer))  # what came with the headers
            if raw.message_complete:
                exchange.finish()
            else:
                # Not attributes that refer back to it: a dropped response must free its socket at once.
                raw._tokenlane = exchange
                raw.__class__ = _tapped(raw.__class__)
        return response

    agent.urlopen = calling(agent)(agent.urlopen)
    agent._urlopen = hop


@cache
def _tapped(base: Any) -> Any:
    class Response(base):  # type: ignore[misc]
        _tokenlane: Exchange

        def feed(self, data: bytes) -> None:
            self._read_ns = monotonic_ns()  # one read of the socket may hold several HTTP chunks
            super().feed(data)

        def _on_body(self, data: bytearray) -> None:
            self._tokenlane.feed_wire(bytes(data), self._read_ns)
            super()._on_body(data)

        def _on_message_complete(self) -> None:
            self._tokenlane.finish()
            super()._on_message_complete()

        def read(self, *arguments: Any, **keywords: Any) -> Any:
            with self._tokenlane.reading():
                return super().read(*arguments, **keywords)

        def readline(self, *arguments: Any, **keywords: Any) -> Any:
            with self._tokenlane.reading():
                return super().readline(*arguments, **keywords)

        def release(self) -> None:
            self._tokenlane.closed()
            super().release()

    return Response
