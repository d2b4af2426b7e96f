"""The prefix cache: a text that begins like an earlier one costs about what is new in it.

A text is cut at the first seam after each of some fixed offsets, so texts with one prefix share their first blocks.
The cache keeps each block's count under a 128-bit hash. It also keeps the latest prefixes whole, since
comparing one costs a tenth of hashing it.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_128_intdigest

from shards import gil
from shards.errors import Counts, TokenError
from shards.inputs import MAX_CHARS

_SHARE = 12 << 20  # bytes each for the young counts, the old counts and whole prefixes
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
        seam = seams and seams.search(text, offset, offset + _REACH)
        if seam:
            found.append(text[start : seam.end()])
            start = seam.end()
    found.append(text[start:])
    return found


class PrefixCache:
    """Forgets by halves: when the young counts fill their share, the old go, unless they have been used again."""

    def __init__(self, count: Callable[[list[str], bool], Counts], seams: re.Pattern[str] | None) -> None:
        self._count = count
        self._seams = seams
        self._young: dict[int, int] = {}
        self._old: dict[int, int] = {}
        # Each has one character past its last seam, which is what makes that a seam.
        self._prefixes: dict[tuple[str, bool], tuple[str, int, int]] = {}  # with that seam, and the tokens before it
        self._held = 0  # their bytes, with those of any that were replaced
        self.asked = self.spared = 0  # characters

    def count(self, texts: list[str], special: bool) -> Counts:
        self.asked += sum(map(len, texts))
        young = self._young
        familiar = []
        for index, text in enumerate(texts):
            if len(text) >= _SAMPLE.stop:
                sample = hash(text[_SAMPLE])
                if sample in young or sample in self._old or len(text) >= _LONG:
                    familiar.append(index)
                young[sample] = 0
        counts = self._by_blocks(texts, familiar, special) if familiar else self._count(texts, special)
        size = len(young) * _ENTRY_BYTES
        if size > _SHARE * 7 // 8:
            self._young = {}
            self._old = young if size <= _SHARE else {}
        return counts

    def _by_blocks(self, texts: list[str], familiar: list[int], special: bool) -> Counts:
        batch = texts[:]
        new: dict[int, str] = {}  # the blocks to count, by their keys
        plans = []
        for index in familiar:
            known, unknown = self._look_up(texts[index], special)
            batch[index] = ""
            new.update(unknown)
            plans.append((index, known, unknown))
        batch += new.values()
        counts = list(self._count(batch, special))
        self.spared += sum(map(len, texts)) - sum(map(len, batch))
        found = dict(zip(new, counts[len(texts) :], strict=True))
        self._young |= {key: count for key, count in found.items() if isinstance(count, int)}
        for index, known, unknown in plans:
            parts: list[Any] = [found[key] for key, _ in unknown]
            errors = [part for part in parts if isinstance(part, TokenError)]
            counts[index] = errors[0] if errors else known + sum(parts)
        return counts[: len(texts)]

    def _look_up(self, text: str, special: bool) -> tuple[int, list[tuple[int, str]]]:
        """Return the tokens of the text's known blocks, and its other blocks with their keys."""
        name = (text[_SAMPLE], special)
        prefix, start, tokens = self._prefixes.get(name, ("", 0, 0))
        if not text.startswith(prefix):
            start = tokens = 0
        unknown: list[tuple[int, str]] = []
        end = start  # of the blocks that are known from the start on
        end_tokens = tokens
        for block in gil.sharing(blocks(text, self._seams, start)):
            key = xxh3_128_intdigest(block.encode("utf-8", "surrogatepass"), special)
            if known := self._young.get(key) or self._old.get(key):
                self._young[key] = known
                tokens += known
                if not unknown and end + len(block) < len(text):
                    end += len(block)
                    end_tokens = tokens
            else:
                unknown.append((key, block))
        if end - start > start // 16:  # enough to pay for the copy
            self._keep(name, text[: end + 1], end_tokens)
        return tokens, unknown

    def _keep(self, name: tuple[str, bool], prefix: str, tokens: int) -> None:
        """When the prefixes fill their share they all go. One that is still in use is made again from its blocks."""
        self._prefixes[name] = prefix, len(prefix) - 1, tokens
        self._held += 2 * _ENTRY_BYTES + sys.getsizeof(prefix)
        if self._held > _SHARE:
            self._prefixes = {}
            self._held = 0
