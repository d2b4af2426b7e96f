"""Compile a tokenizer into the flat tables that native/model.c opens. native/model.h says what each holds.

A tokenizer is recognized by its pipeline and never by its name, so that fine-tuned models are covered.
"""

import struct
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from shards import _native
from shards.engines.native import characters, merges
from shards.engines.native.characters import Nfc
from shards.engines.native.grammars import AT_SPACES, CLASSES, Grammar
from shards.engines.native.merges import NONE, Merges, pair_table
from shards.engines.unicode import POINTS, points
from shards.tokenizers.vocabulary import Pipeline, Ranks

_DECOMPOSITION, _COMBINING, _SYMBOL = range(POINTS, POINTS + 3)
_RAW_TOKENS, _NORMALIZED_TOKENS, _WHOLE_ONLY = range(3)
_ENDS_TOKEN = 1
_ENDS_SPECIAL_TOKEN = 3
_WORD_BYTES = 15
_BRIDGE_BITS = 1 << 20
_ANY_LENGTH = 1 << 24


def compile(vocabulary: Pipeline | Ranks, grammar: Grammar, library: str) -> bytes:
    """`library` names the reference."""
    by_characters = grammar.kind == AT_SPACES
    found = merges.of(vocabulary, by_characters)
    nfc = characters.nfc() if grammar.nfc else Nfc({}, {}, {}, "")
    settings = grammar.kind, grammar.digits, grammar.contractions, grammar.cut_digits, grammar.nfc
    classes = {name: characters.members(regex, library) for name, regex in grammar.classes.items()}
    classes |= {"unsettled": points(nfc.unsettled), "joins": points(_before_spaces(found) if by_characters else "")}
    sections = [
        *_classes(classes),
        array("I", found.byte_symbols).tobytes(),
        _byte_pairs(found),
        _bridges(found),
        "".join(nfc.decompositions.values()).encode("utf-32-le"),
        pair_table(found.steps),
        _words(found.spellings),
        pair_table(_unicode(nfc, found.characters)),
        pair_table(_trie(vocabulary, found.whole_only)),
    ]
    head = struct.pack("<18I", *settings, by_characters, bool(found.whole_only), 0, *map(len, sections))
    return b"".join([head, *(section + bytes(-len(section) % 8) for section in sections)])


def _before_spaces(found: Merges) -> str:
    """Return the characters that some token has before a space."""
    parts = (part for word in found.spellings if b" " in word[1:] for part in word.decode().split(" ")[:-1])
    return " ▁" + "".join(part[-1:] for part in parts)


def _classes(classes: dict[str, Any]) -> tuple[bytes, bytes]:
    """Each class is an index into an array of all code points."""
    bits = np.zeros(POINTS, np.uint16)
    for name, members in classes.items():
        bits[members] |= 1 << CLASSES.index(name)
    blocks: dict[bytes, int] = {}
    numbers = [blocks.setdefault(block.tobytes(), len(blocks)) for block in bits.reshape(-1, 256)]
    return array("H", numbers).tobytes(), b"".join(blocks)


def _byte_pairs(found: Merges) -> bytes:
    pairs = np.full(1 << 16, NONE, np.uint32)
    for _, _, symbol in found.steps:
        spelling = found.spellings[symbol]
        if len(spelling) == 2:
            pairs[int.from_bytes(spelling)] = symbol
    return pairs.tobytes()


def _bridges(found: Merges) -> bytes:
    bits = np.zeros(_BRIDGE_BITS, bool)
    for first, second, _ in found.steps:
        left = found.spellings[first]
        right = found.spellings[second]
        bits[_native.bridge(_ANY_LENGTH | left[-1], right[0])] = True
        if left[-1] & 0xC0 == 0x80 and right[0] & 0xF0 == 0xE0:
            end = int.from_bytes(left[-3:], "little") if len(left) > 2 else left[-1]
            start = int.from_bytes(right[:3], "little") if len(right) > 2 else right[0]
            bits[_native.bridge(end, start)] = True
    for byte, symbol in enumerate(found.byte_symbols):
        if symbol != NONE:
            continue
        # The reference drops it, so whatever stands on its two sides may merge.
        for other in range(256):
            bits[[_native.bridge(_ANY_LENGTH | byte, other), _native.bridge(_ANY_LENGTH | other, byte)]] = True
        if byte & 0xC0 == 0x80 or byte & 0xF0 == 0xE0:
            bits[:] = True
    return np.packbits(bits, bitorder="little").tobytes()


def _words(words: list[bytes]) -> bytes:
    short = [word.ljust(_WORD_BYTES, b"\0") + bytes([len(word)]) for word in words if 0 < len(word) <= _WORD_BYTES]
    return _native.table(b"".join(short), True)


def _unicode(nfc: Nfc, symbols: dict[str, int]) -> Iterable[tuple[int, int, int]]:
    at = 0
    for whole, parts in nfc.decompositions.items():
        yield _DECOMPOSITION, ord(whole), at << 3 | len(parts)
        at += len(parts)
    for pair, whole in nfc.pairs.items():
        yield ord(pair[0]), ord(pair[1]), ord(whole)
    for mark, order in nfc.orders.items():
        yield _COMBINING, ord(mark), order
    for character, symbol in symbols.items():
        yield _SYMBOL, ord(character), symbol


def _trie(vocabulary: Pipeline | Ranks, whole_only: list[bytes]) -> Iterable[tuple[int, int, int]]:
    entries = [(_WHOLE_ONLY, word, _ENDS_TOKEN) for word in whole_only]
    for name, token in vocabulary.added.items():
        root = _NORMALIZED_TOKENS if token.get("normalized") else _RAW_TOKENS
        if name:
            entries.append((root, name.encode(), _ENDS_SPECIAL_TOKEN if token["special"] else _ENDS_TOKEN))
    edges: dict[tuple[int, int], int] = {}  # each has the number of the node that it leads to, over two bits of flags
    for node, spelling, flags in entries:
        for byte in spelling:
            edge = node, byte
            node = edges.setdefault(edge, (len(edges) + 3) << 2) >> 2
        edges[edge] |= flags
    if (len(edges) + 3) << 2 >= NONE:
        raise ValueError("its added tokens are too many")
    return ((*edge, value) for edge, value in edges.items())
