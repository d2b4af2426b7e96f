"""Let a thread that shares the GIL with a runner give it up in the middle of long work."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from shards import unpatched

T = TypeVar("T")

# Such a thread sets this. It may sleep, and may not raise.
pause: ContextVar[Callable[[], None] | None] = ContextVar("pause", default=None)


def give_way() -> None:
    """The simplest `pause`."""
    unpatched.sleep(0)


def share() -> None:
    """Call this between small steps."""
    if between := pause.get():
        between()


def sharing(steps: Iterable[T]) -> Iterable[T]:
    return _pausing(steps) if pause.get() else steps


def _pausing(steps: Iterable[T]) -> Iterator[T]:
    for step in steps:
        yield step
        share()
