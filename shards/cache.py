"""The prefix cache: a text that begins like an earlier one costs about what is new in it.

A text is cut at the first seam after each of some fixed offsets, so texts with one prefix share their first blocks.
The cache keeps each block's count under a 128-bit hash, and no text.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from xxhash import xxh3_128_intdigest

from shards.errors import TokenError

Counts = list[int | TokenError]

MAX_BYTES = 16 << 20
_ENTRY_BYTES = 128  # a key, a count and their place in a dict
# A block costs about 2 µs to look up, which is what 300 characters cost to encode. Longer texts take longer blocks.
_BLOCK, _GROWTH = 4096, 32
_REACH = 256
# A text is cut only once these characters of it have been seen in another, so that new text pays for no more.
_SAMPLE = slice(1984, 2048)
# Past this length, an engine is no slower on blocks than on the whole.
_ALWAYS = 1 << 16


def blocks(text: str, seams: re.Pattern[str] | None) -> list[str]:
    found, start, offset = [], 0, _BLOCK
    while seams and offset < len(text):
        if seam := seams.search(text, offset, offset + _REACH):
            found.append(text[start : (start := seam.end())])
        offset += _BLOCK if offset < _BLOCK * _GROWTH else offset // _GROWTH
    found.append(text[start:])
    return found


class Cache:
    """Forgets by halves: when the young entries fill their half, the old go, unless they have been used again."""

    def __init__(
        self, count: Callable[[list[str], bool], Counts], seams: re.Pattern[str] | None, max_bytes: int = MAX_BYTES
    ) -> None:
        self._count, self._seams = count, seams
        self._half = max_bytes // _ENTRY_BYTES // 2
        self._young: dict[int, int] = {}
        self._old: dict[int, int] = {}
        self.asked = self.spared = 0  # characters

    def count(self, texts: list[str], special: bool) -> Counts:
        self.asked += sum(map(len, texts))
        young, old, familiar = self._young, self._old, []
        for index, text in enumerate(texts):
            if len(text) >= _SAMPLE.stop:
                sample = hash(text[_SAMPLE])
                if sample in young or sample in old or len(text) >= _ALWAYS:
                    familiar.append(index)
                young[sample] = 0
        counts = self._by_blocks(texts, familiar, special) if familiar else self._count(texts, special)
        if len(young) > self._half:
            self._young, self._old = {}, young if len(young) < self._half * 9 // 8 else {}
        return counts

    def _by_blocks(self, texts: list[str], familiar: list[int], special: bool) -> Counts:
        young, old, batch = self._young, self._old, texts[:]
        places: dict[int, int] = {}  # of the new blocks in the batch, by their keys
        waiting: list[tuple[int, int]] = []  # a text's index, and a place
        totals: dict[int, int | TokenError] = {}
        spared = 0
        for index in familiar:
            total, batch[index] = 0, ""
            for block in blocks(texts[index], self._seams):
                key = xxh3_128_intdigest(block.encode("utf-8", "surrogatepass"), special)
                if known := young.get(key) or old.get(key):
                    young[key] = known
                    total, spared = total + known, spared + len(block)
                    continue
                if key in places:
                    spared += len(block)
                else:
                    places[key] = len(batch)
                    batch.append(block)
                waiting.append((index, places[key]))
            totals[index] = total
        counts = self._count(batch, special)
        young |= {key: count for key, place in places.items() if type(count := counts[place]) is int}
        for index, place in waiting:
            if type(before := totals[index]) is int:
                totals[index] = before + count if type(count := counts[place]) is int else count
        for index, outcome in totals.items():
            counts[index] = outcome
        self.spared += spared
        return counts[: len(texts)]
