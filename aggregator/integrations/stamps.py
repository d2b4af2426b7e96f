"""When a connection was last read. One read may bring several HTTP chunks, which clients hand over one at a time."""

from functools import cache
from inspect import iscoroutinefunction
from time import monotonic_ns
from typing import Any, Protocol


class Stamped(Protocol):
    @property
    def read_ns(self) -> int | None: ...


class _Unknown:
    read_ns = None


def stamped(source: Any, method: str) -> Stamped:
    """Have `source` keep the time at which its `method` last returned, if it can. It has just read a reply's head."""
    if not (hasattr(source, "__dict__") and hasattr(source, method)):
        return _Unknown()
    if "read_ns" not in vars(source):
        source.read_ns = monotonic_ns()
        source.__class__ = _stamping(source.__class__, method)
    return source  # type: ignore[no-any-return]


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
