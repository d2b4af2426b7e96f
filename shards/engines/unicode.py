"""Classes of code points on which two versions of Unicode disagree, and a quick search for them."""

import functools
import unicodedata
from typing import Any

import numpy as np

POINTS = 0x110000
# Unicode has characters, other than private ones, only in the first four planes and at the start of the fourteenth.
_IN_USE = (range(0xD800), range(0xE000, 0x40000), range(0xE0000, 0xE1000))


@functools.cache
def everything() -> str:
    """Return each code point that is a character, or may become one."""
    return "".join(chr(point) for span in _IN_USE for point in span)


def points(text: str) -> Any:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def matching(regex: str, text: str) -> str:
    """Return the characters of `text` that match by the Unicode tables of the tokenizers library."""
    import tokenizers

    others = tokenizers.Regex(f"(?:(?!{regex})[\\s\\S]){{1,500}}")
    return str(tokenizers.normalizers.Replace(others, "").normalize_str(text))


class CodePoints:
    """A set of characters past ASCII. A table, since `re` tries a class's astral ranges one by one."""

    def __init__(self, members: str) -> None:
        self._table = np.zeros(POINTS, bool)
        self._table[points(members)] = True

    def occur_in(self, text: str) -> bool:
        return not text.isascii() and bool(self._table.take(points(text)).any())


@functools.cache
def unassigned() -> str:
    """Return the code points that the reference does not know, which a newer engine may take for letters."""
    return matching(r"\p{Cn}", everything())


@functools.cache
def recently_normalized() -> str:
    """Return the code points that a newer normalizer may reorder, compose or decompose, and an older one not.

    The reference's normalizer is far older than its patterns. Python can date a character only as in Unicode 3.2 or
    after it, and one that this Python does not know may be anything.
    """
    involved = "".join(
        character + unicodedata.normalize("NFD", character)
        for character in filter(_is_recent, everything())
        if unicodedata.category(character) == "Cn"
        or unicodedata.combining(character)
        or unicodedata.decomposition(character)
    )
    return "".join(filter(_is_recent, involved))


def _is_recent(character: str) -> bool:
    return unicodedata.ucd_3_2_0.category(character) == "Cn"
