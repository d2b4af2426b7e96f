"""The prefix cache: a text that begins like an earlier one costs about what is new in it.

A text is cut at the first seam after each of some fixed offsets, so texts with one prefix share their first blocks.
The cache keeps the tokens up to each block's end, under a 128-bit hash of all the text up to there. It also keeps the
latest prefixes whole, since comparing one costs a tenth of hashing it.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import msgspec
from xxhash import xxh3_128_intdigest

from shards import gil
from shards.engines.prints import Link, chain
from shards.errors import Counts, TokenError
from shards.inputs import MAX_CHARS, in_groups

_SHARE = 24 << 20  # bytes each for the young blocks, the old blocks and whole prefixes
_ENTRY_BYTES = 256  # a key, a link without its marks, and their place in a dict
# A block costs about 2 µs to look up, which is what 300 characters cost to encode. Longer texts take longer blocks.
_OFFSETS = [4096]
while _OFFSETS[-1] < MAX_CHARS:
    _OFFSETS.append(_OFFSETS[-1] + max(4096, _OFFSETS[-1] // 32))
_REACH = 256
# A text is cut only once these characters of it have been seen in another, so that new text pays for no more.
_SAMPLE = slice(1984, 2048)
# Past this length, an engine is no slower on blocks than on the whole.
_LONG = 1 << 16
_KEYS = (1 << 128) - 1
_ODD = 0x9E3779B97F4A7C15F39CC0605CEDC835
_SEEN: Link = 0, 0, b""

Measure = Callable[[list[str], bool], Sequence[Any]]  # gives each text's count or prints, or its error
Piece = tuple[Any, bool | None]  # of a prompt: a segment, or the prints of some ids with None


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


def _joined(prints: list[Any]) -> bytes | TokenError:
    return next((it for it in prints if isinstance(it, TokenError)), None) or b"".join(prints)


class _Plan(msgspec.Struct, gc=False):
    """What is known of a prompt's start, and what is left to count."""

    key: int
    tokens: int = 0
    chain: int = 0
    marks: list[bytes] = []
    left: dict[int, Piece] = {}  # by key

    def add(self, link: Link) -> None:
        self.tokens, self.chain, marks = link
        self.marks.append(marks)

    def link(self, first: int = 0) -> Link:
        """It has the marks of the blocks from this one on."""
        return self.tokens, self.chain, b"".join(self.marks[first:])


class PrefixCache:
    """Forgets by halves: when the young blocks fill their share, the old go, unless they have been used again."""

    def __init__(self, count: Measure, prints: Measure, seams: re.Pattern[str] | None, is_on: bool = True) -> None:
        self._count = count
        self._prints = prints
        self._seams = seams
        self.is_on = is_on
        self._young: dict[int, Link] = {}
        self._old: dict[int, Link] = {}
        # Each has one character past its last seam, which is what makes that a seam.
        self._prefixes: dict[tuple[str, bool, int], tuple[str, int, Link]] = {}  # with its key and its link
        self._young_bytes = self._prefix_bytes = 0  # with those of any entries that were replaced
        self._encoded = self.spared = 0  # characters

    @property
    def asked(self) -> int:
        return self._encoded + self.spared

    def count(self, texts: list[str], special: bool) -> Counts:
        def count_alike(some: list[str], familiar: bool) -> Counts:
            if not familiar:
                return self._measure(self._count, some, special)
            links = (self._link([(text, special)], self._count) for text in some)
            return [link if isinstance(link, TokenError) else link[0] for link in links]

        return list(in_groups(count_alike, [(text, self._is_familiar(text)) for text in texts]))

    def links(self, prompts: list[Sequence[Piece]]) -> Iterator[Link | TokenError]:
        """Count each prompt, and hash its tokens."""

        def is_familiar(pieces: Sequence[Piece]) -> bool:
            texts = [text for text, special in pieces if special is not None]
            return self._is_familiar(texts[0]) if len(texts) == 1 else self.is_on and len(texts) > 1

        def link_alike(some: list[Sequence[Piece]], familiar: bool) -> list[Link | TokenError]:
            if familiar:
                return [self._link(pieces, self._prints) for pieces in some]
            return [it if isinstance(it, TokenError) else chain(it, 0, 0) for it in self.prints(some)]

        return in_groups(link_alike, [(pieces, is_familiar(pieces)) for pieces in prompts])

    def prints(self, prompts: list[Sequence[Piece]]) -> list[bytes | TokenError]:
        """Give the engine all the texts at once, and look none up."""
        found = in_groups(partial(self._measure, self._prints), [piece for pieces in prompts for piece in pieces])
        return [next(found) if len(pieces) == 1 else _joined(list(islice(found, len(pieces)))) for pieces in prompts]

    def _measure(self, measure: Measure, texts: list[Any], special: bool | None) -> Sequence[Any]:
        if special is None:
            return texts
        self._encoded += sum(map(len, texts))
        return measure(texts, special)

    def _is_familiar(self, text: str) -> bool:
        if len(text) < _SAMPLE.stop or not self.is_on:
            return False
        sample = hash(text[_SAMPLE])
        if self._find(sample):
            return True
        self._keep(sample, _SEEN)
        return len(text) >= _LONG

    def _find(self, key: int) -> Link | None:
        if link := self._young.get(key):
            return link
        if link := self._old.get(key):
            self._keep(key, link)
        return link

    def _keep(self, key: int, link: Link) -> None:
        self._young[key] = link
        self._young_bytes += _ENTRY_BYTES + len(link[2])
        if self._young_bytes > _SHARE:
            self._old = self._young
            self._young = {}
            self._young_bytes = 0

    def _link(self, pieces: Sequence[Piece], measure: Measure) -> Link | TokenError:
        """Look up the blocks of one prompt, and give the engine those from the first unknown one on."""
        plan = _Plan(measure is self._prints)  # counts and prints are kept under different keys
        for content, special in pieces:
            if special is None:
                self._look_up(plan, content, None)
            else:
                self._look_up_text(plan, content, special)
        measured = in_groups(partial(self._measure, measure), list(plan.left.values()))
        for key, found in zip(plan.left, measured, strict=True):
            if isinstance(found, TokenError):
                return found
            link = chain(found, plan.tokens, plan.chain) if isinstance(found, bytes) else (plan.tokens + found, 0, b"")
            plan.add(link)
            self._keep(key, link)
        return plan.link()

    def _look_up(self, plan: _Plan, content: Any, special: bool | None) -> None:
        if special is None:
            digest = xxh3_128_intdigest(content, 2)
        else:
            digest = xxh3_128_intdigest(content.encode("utf-8", "surrogatepass"), special)
        plan.key = (plan.key * _ODD + digest) & _KEYS
        if link := not plan.left and self._find(plan.key):
            plan.add(link)
            self.spared += 0 if special is None else len(content)
        else:
            plan.left[plan.key] = content, special

    def _look_up_text(self, plan: _Plan, text: str, special: bool) -> None:
        name = text[_SAMPLE], special, plan.key
        before = len(plan.marks)
        start = 0
        prefix, key, link = self._prefixes.get(name, ("", 0, _SEEN))
        if prefix and not plan.left and text.startswith(prefix):
            start = len(prefix) - 1
            self.spared += start
            plan.key = key
            plan.add(link)
        *whole, last = blocks(text, self._seams, start)
        end = start  # of the blocks that are known
        for block in gil.sharing(whole):
            self._look_up(plan, block, special)
            if not plan.left:
                end += len(block)
                key = plan.key
        if end - start > start // 16:  # enough to pay for the copy
            self._keep_prefix(name, text[: end + 1], key, plan.link(before))
        self._look_up(plan, last, special)

    def _keep_prefix(self, name: tuple[str, bool, int], prefix: str, key: int, link: Link) -> None:
        """When the prefixes fill their share they all go. One that is still in use is made again from its blocks."""
        self._prefixes[name] = prefix, key, link
        self._prefix_bytes += 2 * _ENTRY_BYTES + sys.getsizeof(prefix) + len(link[2])
        if self._prefix_bytes > _SHARE:
            self._prefixes = {}
            self._prefix_bytes = 0
