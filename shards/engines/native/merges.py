"""A vocabulary's merges, renumbered so that one number is both a symbol and the rank of the merge that makes it.

A token is made in a text by the same merges as when it stands alone. So of all the merges that spell it, only the last
of those can ever happen, and the rest are left out.
"""

from array import array
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from shards import _native
from shards.engines.native.grammars import Unsupported
from shards.engines.unicode import POINTS, points
from shards.tokenizers.vocabulary import BYTE_TOKEN, TO_LATIN_1, Pipeline, Ranks

NONE = 0xFFFFF


class Merges(msgspec.Struct):
    spellings: list[bytes]  # of each symbol, as a text has it; empty if no text can
    byte_symbols: list[int]
    characters: dict[str, int]  # where a text starts as characters, and not as bytes
    steps: list[tuple[int, int, int]]  # of each merge: its two symbols, and the one that it makes
    whole_only: list[bytes]  # the tokens that no merges make, and that count as one only as a whole piece


def pair_table(entries: Iterable[tuple[int, int, int]]) -> bytes:
    """Each entry is the two halves of a key, and its value."""
    return _native.table(array("Q", (first << 41 | second << 20 | value for first, second, value in entries)), False)


def _listed(vocabulary: Pipeline | Ranks) -> tuple[list[str], dict[tuple[int, int], int], list[int]]:
    """Return the tokens, each pair's rank, and the token that each rank makes. Tokens go by their place in the list."""
    if isinstance(vocabulary, Ranks):
        place = {token.decode("latin-1"): index for index, (_, token) in enumerate(sorted(vocabulary.tokens()))}
        ranks = {
            (place[token[:at]], place[token[at:]]): index
            for token, index in place.items()
            for at in range(1, len(token))
            if token[:at] in place and token[at:] in place
        }
        return list(place), ranks, list(place.values())
    vocab = vocabulary.model["vocab"]
    place = {token: index for index, token in enumerate(vocab)}
    if len(set(vocab.values())) < len(vocab):
        raise Unsupported("two of its tokens have one id")
    pairs = vocabulary.model["merges"]
    if pairs and isinstance(pairs[0], str):
        pairs = [line.split(" ") for line in pairs if not line.startswith("#version")]
    ranks = {(place[left], place[right]): rank for rank, (left, right) in enumerate(pairs)}
    return list(vocab), ranks, [place[left + right] for left, right in pairs]


def _spelled(tokens: list[str], vocabulary: Pipeline | Ranks, by_characters: bool) -> list[bytes]:
    """A token that no text can hold is spelled as nothing."""
    if by_characters:
        return [b"" if " " in token else token.replace("▁", " ").encode() for token in tokens]
    if isinstance(vocabulary, Pipeline):
        table = TO_LATIN_1 | dict.fromkeys(TO_LATIN_1.values(), 256)
        tokens = [token.translate(table) for token in tokens]
    return [token.encode("latin-1") if max(token, default="") <= "\xff" else b"" for token in tokens]


def _last_merges(tokens: list[str], starts: list[int], ranks: dict[tuple[int, int], int], made: list[int]) -> Any:
    """Return each token's last merge: its rank, which is NONE if merging does not lead to it, and its two parts."""
    alphabet = np.full(POINTS, NONE, np.uint32)
    alphabet[[ord(tokens[index]) for index in starts]] = starts
    table = pair_table((*pair, rank) for pair, rank in ranks.items())
    makes = array("I", made + [0] * (NONE - len(made)))
    sizes = array("I", map(len, tokens))
    found = _native.last_merges(table, makes, alphabet[points("".join(tokens))], sizes)
    return np.frombuffer(found, np.uint32).reshape(-1, 3)


def of(vocabulary: Pipeline | Ranks, by_characters: bool) -> Merges:
    tokens, ranks, made = _listed(vocabulary)
    if max(len(tokens) + 256, len(made)) >= NONE:
        raise Unsupported("it has over a million tokens or merges")
    spellings = _spelled(tokens, vocabulary, by_characters)
    starts = [index for index, token in enumerate(tokens) if len(token) == 1 and spellings[index]]
    last = _last_merges(tokens, starts, ranks, made)
    merged = np.argsort(last[:, 0])[: np.count_nonzero(last[:, 0] != NONE)]
    ordered = [spellings[index] for index in starts]
    settings = vocabulary.settings
    if by_characters:
        fallbacks = {index for index, token in enumerate(tokens) if BYTE_TOKEN.fullmatch(token)}
        if len(fallbacks) < 256 or not all(map(fallbacks.isdisjoint, ranks)) or "▁" not in tokens:
            raise Unsupported("it lacks a token for a byte or a space, or merges those for bytes")
        characters = {tokens[index]: symbol for symbol, index in enumerate(starts)}
        characters[" "] = characters["▁"]
        byte_symbols = [len(starts) + byte for byte in range(256)]
        ordered += [b""] * 256
    else:
        known = {spelling[0]: symbol for symbol, spelling in enumerate(ordered)}
        byte_symbols = [known.get(byte, NONE) for byte in range(256)]
        characters = {}
        if len(known) < 256 and (settings.get("unk_token") or settings.get("byte_fallback")):
            raise Unsupported("it lacks a token for some bytes")
    symbols = np.full(len(tokens), NONE)
    symbols[starts] = np.arange(len(starts))
    symbols[merged] = len(ordered) + np.arange(len(merged))
    ordered += [spellings[index] for index in merged]
    unreached = [spellings[index] for index in np.flatnonzero(symbols == NONE)] if settings.get("ignore_merges") else []
    steps = symbols[np.column_stack([last[merged, 1:], merged])].tolist()
    return Merges(ordered, byte_symbols, characters, steps, [*filter(None, unreached)])
