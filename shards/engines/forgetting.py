"""Keep an engine from reusing the words of the text before.

Both fast engines remember, on each thread, how their regular expression split the last text. If the next one starts
with the same 4,096 bytes, they keep the words that end within the shared part. But where a word ends can depend on
what follows: "a  y" splits after the first space, and "a    y" does not. Neither engine has a switch for this, so a
short text goes first, and replaces what was remembered.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shards.engines import Engine
from shards.engines.unicode import POINTS, points

# A shorter text stays under 4,096 bytes, even if normalization makes three characters of each.
_SHORT = 256


class ForgettingEngine(Engine):
    """Encodes each text as if it were the first. Its `encoding` must work on the thread that calls it."""

    def __init__(self, doubted: str) -> None:
        """`doubted` has the characters, all past ASCII, on which it differs from the reference."""
        self._doubted = np.zeros(POINTS, bool)  # a table, since `re` tries a class's astral ranges one by one
        self._doubted[points(doubted)] = True

    def encodings(self, texts: list[str], special: bool) -> Iterator[Any]:
        for text in texts:
            if len(text) >= _SHORT:
                self.encoding("a", special)
            yield self.encoding(text, special)

    def doubts(self, text: str) -> bool:
        return not text.isascii() and bool(self._doubted.take(points(text)).any())
