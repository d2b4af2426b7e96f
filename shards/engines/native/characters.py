"""What the reference believes of each character. Libraries differ in their Unicode versions, so it is asked."""

import functools
import itertools
from typing import Any

import msgspec
import numpy as np
from tokenizers import normalizers, pre_tokenizers

from shards.engines.native.grammars import DIGITS_STAGE
from shards.engines.unicode import POINTS, everything, matching, points
from shards.tokenizers.vocabulary import Ranks

_UNUSED = chr(POINTS - 1)  # stands for all the code points that `everything` leaves out


class Nfc(msgspec.Struct):
    decompositions: dict[str, str]
    pairs: dict[str, str]  # two characters, and what they compose to
    orders: dict[str, int]  # in the order of the combining classes, from 1
    unsettled: str


def _matching(regex: str, library: str) -> str:
    if regex == DIGITS_STAGE:
        # It may know digits that are newer than the patterns' Unicode. Each is set between letters, to be cut out.
        candidates = matching(r"[\p{N}\p{Cn}]", everything()[:0x20000])
        pieces = pre_tokenizers.Digits(True).pre_tokenize_str(f"aa{'aa'.join(candidates)}aa")
        return "".join(piece for piece, _ in pieces if len(piece) == 1)
    if library == "tiktoken":  # it drops what its pattern does not match
        encoding = Ranks({bytes([byte]): byte for byte in range(256)}, regex, {}).encoding()
        return bytes(encoding.encode_ordinary(everything() + _UNUSED)).decode()
    return matching(regex, everything() + _UNUSED)


@functools.cache
def members(regex: str, library: str) -> Any:
    """Return a truth value for each code point. `library` names the reference."""
    matched = _matching(regex, library)
    found = np.full(POINTS, _UNUSED in matched)
    found[points(everything())] = False
    found[points(matched)] = True
    return found


@functools.cache
def nfc() -> Nfc:
    def each(normalizer: Any, texts: list[str]) -> dict[str, str]:
        return dict(zip(texts, normalizer.normalize_str("\0".join(texts)).split("\0"), strict=True))

    apart = normalizers.NFD()
    together = normalizers.NFC()
    decompositions = {whole: parts for whole, parts in each(apart, [*everything()[1:]]).items() if parts != whole}
    composed = each(together, [*decompositions])
    stable = {whole: parts for whole, parts in decompositions.items() if composed[whole] == whole}
    heads = each(together, list({parts[:-1] for parts in stable.values()}))
    pairs = {heads[parts[:-1]] + parts[-1]: whole for whole, parts in stable.items()}
    # U+0345 has the highest class, and U+0334 the lowest. They change places unless a starter is between them.
    candidates = [mark for mark in matching(r"\p{M}", everything()) if mark not in decompositions]
    tried = each(apart, [f"\u0345{mark}\u0334" for mark in candidates])
    marks = apart.normalize_str("".join(given[1] for given, found in tried.items() if found != given))
    swapped = each(apart, [later + earlier for earlier, later in itertools.pairwise(marks)])
    steps = (found != given for given, found in swapped.items())
    orders = dict(zip(marks, itertools.accumulate(steps, initial=1), strict=True))
    unsettled = {*orders, *(pair[1] for pair in pairs), *decompositions.keys() - stable.keys()}
    unsettled |= {whole for whole, parts in decompositions.items() if parts[0] in unsettled}
    return Nfc(decompositions, pairs, orders, "".join(unsettled))
