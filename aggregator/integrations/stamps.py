"""When a connection was last read. One read may bring several HTTP chunks, which clients hand over one at a time."""

from collections.abc import Callable
from functools import cache
from inspect import iscoroutinefunction
from time import monotonic_ns
from typing import Any


def read_clock(source: Any, method: str) -> Callable[[], int]:
    """Return a clock that shows when `source`'s `method` last returned, or else the present.

    `source` has just read a reply's head.
    """
    if not (hasattr(source, "__dict__") and hasattr(source, method)):
        return monotonic_ns
    if "read_ns" not in vars(source):
        source.read_ns = monotonic_ns()
        source.__class__ = _stamping(source.__class__, method)
    return lambda: source.read_ns


@cache
def _stamping(base: Any, method: str) -> type:
    inner = getattr(base, method)

    def read(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = inner(self, *arguments, **keywords)
        self.read_ns = monotonic_ns()
        return result

    async def read_async(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = await inner(self, *arguments, **keywords)
        self.read_ns = monotonic_ns()
        return result

    return type(base.__name__, (base,), {method: read_async if iscoroutinefunction(inner) else read})
