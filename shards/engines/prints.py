"""Hashes of a prompt's tokens, by which two prompts show how far they agree.

A token's *print* is a u32 hash of its bytes, so that every engine gives the same. The *chain* hashes all prints so far,
and its value after every STEP tokens is a *mark*. Runs store marks, so none of this may change.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress

from shards.disk_cache import remembered
from shards.tokenizers.vocabulary import Vocabulary

STEP = 16
PRINT_BYTES = 4
_FIRST = 0x9E3779B97F4A7C15
_SECOND = 0xC2B2AE3D27D4EB4F
_ALL = (1 << 64) - 1
_KEYS = [_FIRST ** (place + 1) & _ALL for place in range(STEP)]
Link = tuple[int, int, bytes]  # the tokens so far, the chain's value after them, and marks as u64


def print_of(token: bytes) -> int:
    found = len(token)
    for at in range(0, len(token), 16):
        found = (found ^ int.from_bytes(token[at : at + 8], "little")) * _FIRST & _ALL
        found = (found ^ found >> 32 ^ int.from_bytes(token[at + 8 : at + 16], "little")) * _SECOND & _ALL
    return found >> 32


def slow_chain(prints: bytes, tokens: int, found: int) -> Link:
    """Go on from the value that was `found` after some tokens. The marks are only the new ones."""
    marks = array("Q")
    for each in array("I", prints):
        found = (found + (each + 1) * _KEYS[tokens % STEP]) & _ALL
        tokens += 1
        if not tokens % STEP:
            found = (found ^ found >> 32) * _SECOND & _ALL
            marks.append(found)
    return tokens, found, marks.tobytes()


chain: Callable[[bytes, int, int], Link] = slow_chain
with suppress(ImportError):
    from shards import _native

    chain = _native.chain


class Table:
    """The print of each id."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @functools.cached_property
    def _prints(self) -> memoryview:
        def make() -> bytes:
            tokens = dict(self._vocabulary.tokens())
            tokens |= {index: name.encode() for name, index in self._vocabulary.controls.items()}
            return array("I", [print_of(tokens.get(it) or b"%d" % it) for it in range(max(tokens) + 1)]).tobytes()

        return remembered("prints", self._vocabulary.fingerprint, make).cast("I")

    def of(self, ids: Sequence[int]) -> bytes:
        prints = self._prints
        try:
            return array("I", map(prints.__getitem__, ids)).tobytes()
        except IndexError:  # a prompt may have any ids
            return array("I", [prints[it] if it < len(prints) else print_of(b"%d" % it) for it in ids]).tobytes()
