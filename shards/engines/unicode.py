"""Classes of code points on which two versions of Unicode disagree."""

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
    recent = {character for character in everything() if unicodedata.ucd_3_2_0.category(character) == "Cn"}
    involved = "".join(
        character + unicodedata.normalize("NFD", character)
        for character in recent
        if unicodedata.category(character) == "Cn"
        or unicodedata.combining(character)
        or unicodedata.decomposition(character)
    )
    return "".join(recent.intersection(involved))
