"""The prefix cache: a text that begins like an earlier one costs about what is new in it.

A text is cut at the first seam after each of some fixed offsets, so texts with one prefix share their first blocks.
The cache keeps each block's count under a 128-bit hash. It also keeps the latest prefixes whole, since
comparing one costs a tenth of hashing it.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable

from xxhash import xxh3_128_intdigest

from shards import gil
from shards.errors import TokenError
from shards.inputs import MAX_CHARS

Counts = list[int | TokenError]

# A third each for the young counts, the old counts and whole prefixes.
MAX_BYTES = 36 << 20
_ENTRY_BYTES = 128  # a key, a count and their place in a dict
# A block costs about 2 µs to look up, which is what 300 characters cost to encode. Longer texts take longer blocks.
_OFFSETS = [4096]
while _OFFSETS[-1] < MAX_CHARS:
    _OFFSETS.append(_OFFSETS[-1] + max(4096, _OFFSETS[-1] // 32))
_REACH = 256
# A text is cut only once these characters of it have been seen in another, so that new text pays for no more.
_SAMPLE = slice(1984, 2048)
# Past this length, an engine is no slower on blocks than on the whole.
_LONG = 1 << 16


def blocks(text: str, seams: re.Pattern[str] | None, start: int = 0) -> list[str]:
    """Cut a text from `start` on, which is 0 or where one of its blocks ends."""
    found = []
    for offset in _OFFSETS[bisect_left(_OFFSETS, start) : bisect_left(_OFFSETS, len(text))]:
        if seams and (seam := seams.search(text, offset, offset + _REACH)):
            found.append(text[start : (start := seam.end())])
    found.append(text[start:])
    return found


class Cache:
    """Forgets by halves: when the young counts fill their share, the old go, unless they have been used again."""

    def __init__(
        self, count: Callable[[list[str], bool], Counts], seams: re.Pattern[str] | None, max_bytes: int = MAX_BYTES
    ) -> None:
        self._count = count
        self._seams = seams
        self._share = max_bytes // 3
        self._young: dict[int, int] = {}
        self._old: dict[int, int] = {}
        # Each has one character past its last seam, which is what makes that a seam. The least recently used is first.
        self._prefixes: dict[tuple[str, bool], tuple[str, int]] = {}
        self._held = 0  # their bytes
        self.asked = self.spared = 0  # characters

    def count(self, texts: list[str], special: bool) -> Counts:
        self.asked += sum(map(len, texts))
        young = self._young
        old = self._old
        familiar = []
        for index, text in enumerate(texts):
            if len(text) >= _SAMPLE.stop:
                sample = hash(text[_SAMPLE])
                if sample in young or sample in old or len(text) >= _LONG:
                    familiar.append(index)
                young[sample] = 0
        counts = self._by_blocks(texts, familiar, special) if familiar else self._count(texts, special)
        if (size := len(young) * _ENTRY_BYTES) > self._share * 7 // 8:
            self._young = {}
            self._old = young if size <= self._share else {}
        return counts

    def _by_blocks(self, texts: list[str], familiar: list[int], special: bool) -> Counts:
        batch = texts[:]
        places: dict[int, int] = {}  # of the new blocks in the batch, by their keys
        plans = []
        for index in familiar:
            known, new = self._look_up(texts[index], special)
            batch[index] = ""
            for key, block in new:
                if places.setdefault(key, len(batch)) == len(batch):
                    batch.append(block)
            plans.append((index, known, [places[key] for key, _ in new]))
        counts = self._count(batch, special)
        self._young |= {key: count for key, place in places.items() if type(count := counts[place]) is int}
        self.spared += sum(map(len, texts)) - sum(map(len, batch))
        for index, total, parts in plans:
            for place in parts:
                if isinstance(count := counts[place], TokenError):
                    counts[index] = count
                    break
                total += count
            else:
                counts[index] = total
        return counts[: len(texts)]

    def _look_up(self, text: str, special: bool) -> tuple[int, list[tuple[int, str]]]:
        """Return the tokens of the text's known blocks, and its other blocks with their keys."""
        young = self._young
        old = self._old
        name = (text[_SAMPLE], special)
        start = total = 0
        if (prefix := self._prefixes.get(name)) and text.startswith(prefix[0]):
            start, total, self._prefixes[name] = len(prefix[0]) - 1, prefix[1], self._prefixes.pop(name)
        new: list[tuple[int, str]] = []
        end = start
        lead = (start, total)
        for block in gil.sharing(blocks(text, self._seams, start)):
            key = xxh3_128_intdigest(block.encode("utf-8", "surrogatepass"), special)
            if known := young.get(key) or old.get(key):
                young[key] = known
                total += known
                if not new and (end := end + len(block)) < len(text):
                    lead = end, total
            else:
                new.append((key, block))
        if lead[0] - start > start // 16:  # enough to pay for the copy
            self._keep(name, text[: lead[0] + 1], lead[1])
        return total, new

    def _keep(self, name: tuple[str, bool], prefix: str, tokens: int) -> None:
        def size(kept: tuple[str, int] | None) -> int:
            return 2 * _ENTRY_BYTES + sys.getsizeof(kept[0]) if kept else 0

        self._held += size((prefix, tokens)) - size(self._prefixes.pop(name, None))
        self._prefixes[name] = prefix, tokens
        while self._held > self._share and self._prefixes:
            self._held -= size(self._prefixes.pop(next(iter(self._prefixes))))
