"""The prefix cache: a text that begins like an earlier one costs about what is new in it.

A text is cut at the first seam after each of some fixed offsets, so texts with one prefix share their first blocks.
The cache keeps the tokens up to each block's end, under a 128-bit hash of all the text up to there. It also keeps the
latest prefixes whole, since comparing one costs a tenth of hashing it.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_128_intdigest

from shards import gil
from shards.engines.prints import Link, chain
from shards.errors import Counts, TokenError
from shards.inputs import MAX_CHARS, Segment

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

Count = Callable[[list[str], bool], Counts]
Prints = Callable[[list[str], bool], Sequence[bytes | TokenError]]
Piece = Segment | bytes  # of a prompt: a text, or the prints of some ids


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


class _Plan(msgspec.Struct, gc=False):
    """What is known of a prompt's start, and what is left to count."""

    key: int
    tokens: int = 0
    chain: int = 0
    marks: list[bytes] = []
    left: list[tuple[int, Piece]] = []  # each with its key, or 0 if it is not to be kept

    def add(self, link: Link) -> None:
        self.tokens, self.chain, marks = link
        self.marks.append(marks)

    def link(self) -> Link:
        return self.tokens, self.chain, b"".join(self.marks)


class PrefixCache:
    """Forgets by halves: when the young blocks fill their share, the old go, unless they have been used again."""

    def __init__(self, count: Count, prints: Prints, seams: re.Pattern[str] | None, is_on: bool = True) -> None:
        self._count = count
        self._prints = prints
        self._seams = seams
        self.is_on = is_on
        self._young: dict[int, Link] = {}
        self._old: dict[int, Link] = {}
        # Each has one character past its last seam, which is what makes that a seam.
        self._prefixes: dict[tuple[str, bool, int], tuple[str, int, Link]] = {}  # with its key and its link
        self._young_bytes = self._prefix_bytes = 0  # with those of any entries that were replaced
        self.asked = self.spared = 0  # characters

    def count(self, texts: list[str], special: bool) -> Counts:
        familiar = [len(text) >= _SAMPLE.stop and self._is_familiar(text) for text in texts]
        if not any(familiar):
            self.asked += sum(map(len, texts))
            return self._count(texts, special)
        plans = [self._plan([(text, special)], known, False) for text, known in zip(texts, familiar, strict=True)]
        return [link if isinstance(link, TokenError) else link[0] for link in self._carry_out(plans, False)]

    def links(self, prompts: list[list[Piece]]) -> list[Link | TokenError]:
        """Count each prompt, and hash its tokens. One that is a single new text needs no plan."""
        new: list[str] = []
        plans = []
        is_new = []
        for pieces in prompts:
            texts = [piece for piece in pieces if not isinstance(piece, bytes)]
            familiar = self._is_familiar(texts[0][0]) if len(texts) == 1 else self.is_on and len(texts) > 1
            is_new.append(len(pieces) == len(texts) == 1 and texts[0][1] and not familiar)
            if is_new[-1]:
                new.append(texts[0][0])
            else:
                plans.append(self._plan(pieces, familiar, True))
        self.asked += sum(map(len, new))
        direct = (it if isinstance(it, TokenError) else chain(it, 0, 0) for it in self._prints(new, True))
        planned = iter(self._carry_out(plans, True))
        return [next(direct if each else planned) for each in is_new]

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

    def _plan(self, pieces: list[Piece], is_familiar: bool, with_marks: bool) -> _Plan:
        plan = _Plan(with_marks)
        for piece in pieces:
            if not isinstance(piece, bytes):
                self.asked += len(piece[0])
                self.spared += len(piece[0])
            if not is_familiar:
                plan.left.append((0, piece))
            elif isinstance(piece, bytes):
                self._look_up(plan, piece, xxh3_128_intdigest(piece, 2))
            else:
                self._look_up_text(plan, *piece)
        return plan

    def _look_up(self, plan: _Plan, piece: Piece, digest: int) -> None:
        plan.key = (plan.key * _ODD + digest) & _KEYS
        if link := not plan.left and self._find(plan.key):
            plan.add(link)
        else:
            plan.left.append((plan.key, piece))

    def _look_up_text(self, plan: _Plan, text: str, special: bool) -> None:
        name = text[_SAMPLE], special, plan.key
        before = len(plan.marks)
        start = 0
        prefix, key, link = self._prefixes.get(name, ("", 0, _SEEN))
        if prefix and not plan.left and text.startswith(prefix):
            start = len(prefix) - 1
            plan.key = key
            plan.add(link)
        *whole, last = blocks(text, self._seams, start)
        end = start  # of the blocks that are known
        for block in gil.sharing(whole):
            self._look_up(plan, (block, special), _digest(block, special))
            if not plan.left:
                end += len(block)
                key = plan.key
        if end - start > start // 16:  # enough to pay for the copy
            self._keep_prefix(name, text[: end + 1], key, (plan.tokens, plan.chain, b"".join(plan.marks[before:])))
        self._look_up(plan, (last, special), _digest(last, special))

    def _keep_prefix(self, name: tuple[str, bool, int], prefix: str, key: int, link: Link) -> None:
        """When the prefixes fill their share they all go. One that is still in use is made again from its blocks."""
        self._prefixes[name] = prefix, key, link
        self._prefix_bytes += 2 * _ENTRY_BYTES + sys.getsizeof(prefix) + len(link[2])
        if self._prefix_bytes > _SHARE:
            self._prefixes = {}
            self._prefix_bytes = 0

    def _carry_out(self, plans: list[_Plan], with_marks: bool) -> list[Link | TokenError]:
        """Give the engine all that is left at once. A block that several prompts share goes to it only once."""
        texts: tuple[list[str], list[str]] = ([], [])  # where special tokens are literal, and where they are recognized
        new: dict[int, Any] = {}
        for plan in plans:
            for key, piece in plan.left:
                if not (isinstance(piece, bytes) or (key and key in new)):
                    texts[piece[1]].append(piece[0])
                    new[key] = None
        self.spared -= sum(map(len, texts[0])) + sum(map(len, texts[1]))
        measure = self._prints if with_marks else self._count
        measured = [iter(measure(texts[special], special)) for special in (False, True)]
        return [self._finished(plan, measured, new) for plan in plans]

    def _finished(self, plan: _Plan, measured: list[Iterator[Any]], new: dict[int, Any]) -> Link | TokenError:
        error = None
        for key, piece in plan.left:
            link = key and new.get(key)
            if not link:
                found = piece if isinstance(piece, bytes) else next(measured[piece[1]])
                link = new[key] = error or _after(plan, found)
            if isinstance(link, TokenError):
                error = link
                continue
            plan.add(link)
            if key:
                self._keep(key, link)
        return error or plan.link()


def _digest(text: str, special: bool) -> int:
    return xxh3_128_intdigest(text.encode("utf-8", "surrogatepass"), special)


def _after(plan: _Plan, found: int | bytes | TokenError) -> Link | TokenError:
    """`found` is the count or the prints of what comes next."""
    if isinstance(found, bytes):
        return chain(found, plan.tokens, plan.chain)
    return found if isinstance(found, TokenError) else (plan.tokens + found, 0, b"")
