"""The C extension, whose source is in native/. `count` releases the GIL."""

from collections.abc import Sequence
from typing import Any, NewType

Kernel = NewType("Kernel", object)

def open(compiled: Any, /) -> Kernel:
    """Keep hold of the buffer. Raises ValueError if it is damaged."""

def count(kernel: Kernel, texts: Sequence[str], special: bool, vectors: bool, prints: bool, /) -> list[Any]:
    """Return each text's number of tokens, or their `prints`. `vectors` allows this CPU's vector instructions."""

def chain(prints: bytes, tokens: int, hash: int, /) -> tuple[int, int, bytes]:
    """As `shards.engines.prints.slow_chain`."""

def table(entries: Any, words: bool, /) -> bytes:
    """Hash an array of u64: one for each pair, or two for each word."""

def last_merges(merges: bytes, made: Any, symbols: Any, sizes: Any, /) -> bytes:
    """Merge each token's symbols. Return its last merge as three u32: the rank, or NONE unless one symbol was left,
    and the two symbols."""

def bridge(left: int, right: int, /) -> int: ...
def times_and_ends(reads: bytes, /) -> tuple[bytes, bytes]:
    """Return two int64 for each folded read: its time, and how many bytes had come with it."""

class Fold:
    """Takes a stream's reads, and keeps of each frame only what differs from the one before."""

    def feed(self, data: bytes | bytearray | memoryview | str, t_ns: int | None = None) -> None:
        """Record raw bytes of the reply, cut anywhere."""
        # Unless they are `bytes`, and it has a time that a record may have, it calls a subclass's `_feed_other`.
    def _feed_all(self, times: list[int], reads: list[bytes], /) -> None: ...
    def _folded(self) -> tuple[bytes, bytes, int]:
        """Return the fields of a `Folded`. Raises MemoryError if a read could not be kept."""

    def _close(self) -> None:
        """Let go of all reads, and keep no more."""

class Unfold:
    """Reads folded frames in order. Raises ValueError if they are damaged."""

    def __init__(self, frames: bytes, /) -> None: ...
    def read(self, least: int, /) -> bytes:
        """Return whole frames, until there are this many bytes or no more frames."""

    def last(self) -> bytes:
        """Return the last frame that was read, or taken in a run."""

    def stretches(self) -> list[bytes]:
        """Cut the last frame at the slots in which the next ones differ. Empty unless each is a whole JSON value."""

    def run(
        self, slot: int, fixed: bytes, spare: int, at: int, times: Any, ends: Any, /
    ) -> tuple[str, bytes, bytes, int]:
        """Take the frames that `stretches` was about. `Run` in native/fold.h explains the arguments and the result."""
