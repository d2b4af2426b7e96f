"""Let a thread that shares the GIL with a runner give it up in the middle of one long input."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# Called between small steps. It may sleep, and may not raise.
pause: ContextVar[Callable[[], None] | None] = ContextVar("pause", default=None)


def taking(steps: Iterable[T]) -> Iterable[T]:
    return _pausing(steps, between) if (between := pause.get()) else steps


def _pausing(steps: Iterable[T], between: Callable[[], None]) -> Iterator[T]:
    for step in steps:
        yield step
        between()
