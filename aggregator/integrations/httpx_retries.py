"""See the retries that an httpx transport makes by itself, through httpcore's `trace` extension."""

from time import monotonic_ns
from typing import Any, Self

from aggregator.integrations.watch import Call
from shards.errors import describe

_CONNECTS = ("connect_tcp", "connect_unix_socket")
_BEGINS = tuple(f"{step}.started" for step in (*_CONNECTS, "send_request_headers"))
_FAILS = tuple(f"{step}.failed" for step in (*_CONNECTS, "start_tls", "receive_response_headers"))


class Retries:
    """Surrounds one hop. An attempt's failure is recorded once another begins; the last one's is the hop's own."""

    def __init__(self, call: Call, request: Any, is_async: bool = False) -> None:
        self._call: Call | None = call
        self._request = request
        self._extensions = request.extensions
        self._own = request.extensions.get("trace")  # the user's
        self._failure: tuple[str, int | None, int] | None = None
        if call.is_recorded:
            request.extensions = {**request.extensions, "trace": self._trace_async if is_async else self._trace}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._request.extensions = self._extensions
        self._call = None  # the pool keeps the trace, and must not keep a dropped response's request open

    def _see(self, event: str, info: dict[str, Any]) -> None:
        if not self._call:
            return
        if event.endswith(_FAILS):
            self._failure = describe(info["exception"]), None, monotonic_ns()
        elif event.endswith("receive_response_headers.complete"):
            status = next((value for value in info.get("return_value") or () if isinstance(value, int)), 0)
            self._failure = (f"HTTP {status}", status, monotonic_ns()) if status >= 400 else None
        elif self._failure and event.endswith(_BEGINS):
            self._call.retried(*self._failure)
            self._failure = None

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        self._see(event, info)
        if self._own:
            self._own(event, info)

    async def _trace_async(self, event: str, info: dict[str, Any]) -> None:
        self._see(event, info)
        if self._own:
            await self._own(event, info)
