"""What the reference believes of each character. Libraries differ in their Unicode versions, so it is asked."""

import functools
import itertools
from typing import Any

import msgspec
import numpy as np

from shards import disk_cache
from shards.engines import reference
from shards.engines.native.grammars import DIGITS_STAGE

POINTS = 0x110000
# Unicode has characters only in these. The last code point stands for all others.
_ASKED = (range(0xD800), range(0xE000, 0x40000), range(0xE0000, 0xE1000), range(POINTS - 1, POINTS))


class Nfc(msgspec.Struct):
    decompositions: dict[str, str]
    pairs: dict[str, str]  # two characters, and what they compose to
    orders: dict[str, int]  # in the order of the combining classes, from 1
    unsettled: str


def points(text: str) -> Any:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


@functools.cache
def _everything() -> str:
    return (
        np.concatenate([np.arange(it.start, it.stop, dtype=np.uint32) for it in _ASKED]).tobytes().decode("utf-32-le")
    )


def _matching(regex: str, library: str) -> str:
    import tiktoken
    from tokenizers import pre_tokenizers

    if regex == DIGITS_STAGE:
        # It may know digits that are newer than the patterns' Unicode. Each is set between letters, to be cut out.
        candidates = reference.matching(r"[\p{N}\p{Cn}]", _everything()[:0x20000])
        pieces = pre_tokenizers.Digits(True).pre_tokenize_str(f"aa{'aa'.join(candidates)}aa")
        return "".join(piece for piece, _ in pieces if len(piece) == 1)
    if library.startswith("tiktoken"):  # it drops what its pattern does not match
        ranks = {bytes([byte]): byte for byte in range(256)}
        encoding = tiktoken.Encoding("", pat_str=regex, mergeable_ranks=ranks, special_tokens={})
        return bytes(encoding.encode_ordinary(_everything())).decode()
    return reference.matching(regex, _everything())


def members(regex: str, library: str) -> Any:
    """Return a truth value for each code point. `library` names the reference and its version."""

    def make() -> bytes:
        found = np.zeros(POINTS, bool)
        found[points(_matching(regex, library))] = True
        found[_ASKED[1].stop : _ASKED[2].start] = found[_ASKED[2].stop :] = found[-1]
        return np.packbits(found).tobytes()

    return np.unpackbits(np.frombuffer(disk_cache.remembered("class", f"{regex} {library}", make), np.uint8)).view(bool)


def nfc(library: str) -> Nfc:
    return msgspec.msgpack.decode(
        disk_cache.remembered("nfc", library, lambda: msgspec.msgpack.encode(_nfc())), type=Nfc
    )


def _nfc() -> Nfc:
    from tokenizers import normalizers

    def each(normalizer: Any, texts: list[str]) -> dict[str, str]:
        return dict(zip(texts, normalizer.normalize_str("\0".join(texts)).split("\0"), strict=True))

    apart = normalizers.NFD()
    together = normalizers.NFC()
    decompositions = {whole: parts for whole, parts in each(apart, [*_everything()[1:]]).items() if parts != whole}
    composed = each(together, [*decompositions])
    stable = {whole: parts for whole, parts in decompositions.items() if composed[whole] == whole}
    heads = each(together, list({parts[:-1] for parts in stable.values()}))
    pairs = {heads[parts[:-1]] + parts[-1]: whole for whole, parts in stable.items()}
    # U+0345 has the highest class, and U+0334 the lowest. They change places unless a starter is between them.
    candidates = [mark for mark in reference.matching(r"\p{M}", _everything()) if mark not in decompositions]
    tried = each(apart, [f"\u0345{mark}\u0334" for mark in candidates])
    marks = apart.normalize_str("".join(given[1] for given, found in tried.items() if found != given))
    swapped = each(apart, [later + earlier for earlier, later in itertools.pairwise(marks)])
    steps = (found != given for given, found in swapped.items())
    orders = dict(zip(marks, itertools.accumulate(steps, initial=1), strict=True))
    unsettled = {*orders, *(pair[1] for pair in pairs), *decompositions.keys() - stable.keys()}
    unsettled |= {whole for whole, parts in decompositions.items() if parts[0] in unsettled}
    return Nfc(decompositions, pairs, orders, "".join(sorted(unsettled)))
