"""Classes of code points on which two versions of Unicode disagree, and a quick search for them."""

import functools
import sys
import unicodedata
from collections.abc import Iterable

import numpy

from shards.engines import reference

# Unicode adds characters only to the first four planes and to the start of the fourteenth.
_GROWING = (range(0x80, 0xD800), range(0xF900, 0x40000), range(0xE0000, 0xE1000))


class CodePoints:
    """A set of code points past ASCII. A table, since `re` tries a class's astral ranges one by one."""

    def __init__(self, *classes: Iterable[int]) -> None:
        self._table = numpy.zeros(sys.maxunicode + 1, bool)
        for points in classes:
            self._table[list(points)] = True

    def occur_in(self, text: str) -> bool:
        if text.isascii():
            return False
        return bool(self._table.take(numpy.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")).any())


@functools.cache
def unassigned() -> list[int]:
    """Return the code points that the reference does not know, which a newer engine may take for letters."""
    everything = "".join(chr(point) for span in _GROWING for point in span)
    return list(map(ord, reference.matching(r"\p{Cn}", everything)))


@functools.cache
def recently_normalized() -> list[int]:
    """Return the code points that a newer normalizer may reorder, compose or decompose, and an older one not.

    The reference's normalizer is far older than its patterns. Python can date a character only as in Unicode 3.2 or
    after it, and one that this Python does not know may be anything.
    """
    points: set[int] = set()
    for character in (chr(point) for span in _GROWING for point in span):
        if _is_recent(character) and (
            unicodedata.category(character) == "Cn"
            or unicodedata.combining(character)
            or unicodedata.decomposition(character)
        ):
            points.update(map(ord, filter(_is_recent, character + unicodedata.normalize("NFD", character))))
    return sorted(points)


def _is_recent(character: str) -> bool:
    return unicodedata.ucd_3_2_0.category(character) == "Cn"
