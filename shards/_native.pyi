"""The C extension, whose source is in native/. `count` and `scan` release the GIL."""

from collections.abc import Sequence
from typing import Any, NewType

Kernel = NewType("Kernel", object)

def open(compiled: Any, /) -> Kernel:
    """Keep hold of the buffer. Raises ValueError if it is damaged."""

def count(kernel: Kernel, texts: Sequence[str], special: bool, vectors: bool, /) -> list[int]:
    """`vectors` allows the vector instructions that this CPU has."""

def table(entries: Any, words: bool, /) -> bytes:
    """Hash an array of u64: one for each pair, or two for each word."""

def last_merges(merges: bytes, made: Any, symbols: Any, sizes: Any, /) -> bytes:
    """Merge each token's symbols. Return its last merge as three u32: the rank, or NONE unless one symbol was left,
    and the two symbols."""

def bridge(left: int, right: int, /) -> int: ...
def scan(
    data: Any, ends: Any, times: Any, start: int, stop: int, key: str, loose: str, /
) -> tuple[int, int, str, bytes, bytes] | None:
    """Read the events that follow and repeat the one from `start` to `stop`. See native/frames.h."""
